"""One draw, with the noise given."""

from collections.abc import Collection

import numpy as np

from fnx.reference.maths import best, softmax


def reference_draw(
  logits: np.ndarray,
  noise: np.ndarray,
  *,
  temperature: float = 0.0,
  top_k: int = 0,
  top_p: float = 1.0,
  min_p: float = 0.0,
  presence_penalty: float = 0.0,
  seen: Collection[int] = (),
) -> int:
  """The token that Gumbel `noise` [V] picks from logits [V]. `seen` ids are penalised."""
  scores = np.array(logits, np.float64)
  scores[list(set(seen))] -= presence_penalty
  if temperature == 0:
    return int(np.argmax(scores))
  scores /= temperature
  ids, _ = best(scores, top_k or len(scores))
  chances = softmax(scores[ids])
  kept = []
  mass = 0.0
  for token, chance in zip(ids, chances, strict=True):
    if chance >= min_p * chances[0]:
      kept.append(token)
    mass += chance
    if mass >= top_p and top_p < 1:
      break
  return max(sorted(kept), key=lambda token: scores[token] + noise[token])
