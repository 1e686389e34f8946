"""Running the vision tower a stage at a time, and cutting its vectors to a prompt's chunks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from tqdm import tqdm

from fnx.engine.steps import tower_stage
from fnx.errors import FnxError
from fnx.images.processor import Resized
from fnx.images.prompts import Encoded, Placed
from fnx.memory.size_classes import image_width_for
from fnx.model import FlashNext, ImageTokens, Params, Patches, VisionTower
from fnx.model.vision import TRACED, VisionBlock
from fnx.programs.program import jit
from fnx.weights.tower import StoredTower, TowerSource, tower_name
from fnx.weights.tree import TOWER, Weights

# Runs a function as a program with that name. Returns the finished `StepResult`.
Run = Callable[..., Any]


class Tower:
  """An engine's. Its weights are read for the first image.

  All blocks share one program. So a new size compiles quickly, and a batch decodes in between.
  """

  def __init__(self, model: FlashNext, weights: Weights) -> None:
    self._model = model
    self._source = TowerSource.of(weights)
    self._mesh = weights.mesh

  @functools.cached_property
  def stored(self) -> StoredTower:
    return StoredTower(self._source)

  @property
  def module(self) -> VisionTower:
    model = self._model
    return VisionTower(self.stored.config, model.dtype, model.exact, model.backend)

  @functools.cached_property
  def params(self) -> Params:
    return self.stored.load(self._mesh)

  def patches(self, image: Resized) -> Patches:
    pixels = self.stored.processor.normalised(image)
    return Patches.of(self.stored.config, pixels, image_width_for(image.tokens) - image.tokens)

  def activations(self, image: Resized) -> dict[str, np.ndarray]:
    """By their names in a trace, with a row for each patch or token. It is a pass of its own."""
    found = jax.device_get(self._capture(self.params, self.patches(image)))
    padded = image_width_for(image.tokens)
    return {name: rows[: len(rows) // padded * image.tokens] for name, rows in found.items()}

  @property
  def activation_names(self) -> list[str]:
    before, in_block, after = TRACED
    blocks = (f"blocks.{i}.{x}" for i in range(self.stored.config.depth) for x in in_block)
    return [TOWER + name.rstrip(".") for name in (*before, *blocks, *after)]

  @functools.cached_property
  def _capture(self) -> Callable[..., Any]:
    module = self.module
    names = self.activation_names

    def capture(params: Params, patches: Patches) -> dict[str, Any]:
      _, sown = module.apply({"params": params}, patches, capture_intermediates=True)
      notes = traverse_util.flatten_dict(sown["intermediates"])
      found = {tower_name(path[:-1]): values[0][0] for path, values in notes.items() if path[:-1]}
      found[f"{TOWER}pixel_values"] = patches.values
      return {name: found[name] for name in names}

    return jit(capture)

  def no_images(self, width: int) -> ImageTokens:
    vectors = np.zeros((1, width, self.stored.config.out_hidden_size), np.float32)
    return ImageTokens(np.zeros((1, width), bool), vectors, np.zeros((1, width, 2), np.int32))

  def stages(self, image: Resized, run: Run) -> Iterator[Any]:
    """Each stage's step. The output of the last is the image's vectors, with their padding."""
    tower = self.module
    block = VisionBlock(tower.config, tower.dtype, tower.exact, tower.backend)
    params = self.params
    patches = self.patches(image)

    def stage(name: str, module: Any, method: str, params: Params, *arguments: Any) -> Any:
      return run(name, functools.partial(tower_stage, module, method), params, *arguments)

    yield (step := stage("the tower's embedding", tower, "embed", params, patches))
    for i in tqdm(range(tower.config.depth), "image", unit="block", delay=5, leave=False):
      arguments = params[f"blocks_{i}"], step.output, patches.cells, patches.count
      yield (step := stage("the tower's block", block, "__call__", *arguments))
    yield stage("the tower's merger", tower, "merge", params, step.output)


class ImageFeed:
  """One prompt's. An image passes the tower once, when a chunk first needs it."""

  def __init__(self, tower: Tower, run: Run, prompt: Encoded) -> None:
    self.tower = tower
    self._run = run
    self._images = prompt.images
    self._vectors: dict[str, np.ndarray] = {}  # by digest, for the images still to be fed
    self._stages: Iterator[Any] | None = None

  def between(self, start: int, stop: int) -> list[Placed]:
    """The images that have some of these tokens."""
    return [each for each in self._images if max(each.start, start) < min(each.stop, stop)]

  def advance(self, start: int, stop: int) -> Any:
    """Runs one stage that these tokens wait for, and returns its step. None if they are ready."""
    if self._stages is None:
      self._stages = self._all_stages(start, stop)
    if (step := next(self._stages, None)) is None:
      self._stages = None
    return step

  def take(self, start: int, stop: int, width: int) -> ImageTokens | None:
    """For a step [1, width] of these tokens. None if they are all text."""
    while self.advance(start, stop):
      pass
    if not (inside := self.between(start, stop)):
      return None
    taken: Any = self.tower.no_images(width)
    for first, image in inside:
      own = np.arange(max(start - first, 0), min(stop - first, image.tokens))
      slots = first + own - start
      taken.mask[0, slots] = True
      taken.vectors[0, slots] = self._vectors[image.digest][own]
      taken.cells[0, slots] = np.stack(np.divmod(own, image.grid[1]), axis=1)
    later = {each.image.digest for each in self._images if each.stop > stop}
    self._vectors = {key: x for key, x in self._vectors.items() if key in later}
    return taken

  def _all_stages(self, start: int, stop: int) -> Iterator[Any]:
    for placed in self.between(start, stop):
      if (image := placed.image).digest not in self._vectors:
        for step in self.tower.stages(image, self._run):
          yield step
        vectors = np.asarray(step.output)[: image.tokens]
        if not np.isfinite(vectors).all():
          number = 1 + sum(each.start < placed.start for each in self._images)
          raise FnxError(
            f"the vectors of image {number} are not finite; the tower may hold NaN or infinity"
          )
        self._vectors[image.digest] = vectors
