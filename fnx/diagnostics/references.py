"""The reference decoder for a prompt that may have images."""

from fnx.images.prompts import Encoded
from fnx.reference import ReferenceDecoder, ReferenceTower
from fnx.weights import StoredTower, Weights


def reference_for(weights: Weights, prompt: Encoded) -> ReferenceDecoder:
  """The reference's own tower has made the images' vectors. No token has been fed yet."""
  vectors = {}
  if prompt.images:
    stored = StoredTower(weights)
    tower = ReferenceTower(stored.config, stored.tensors)  # type: ignore[arg-type]
    vectors = {at: tower.embed(stored.processor.normalised(image)) for at, image in prompt.images}
  return ReferenceDecoder(weights.config, weights.tensors(), vectors)
