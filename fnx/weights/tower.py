"""A checkpoint's vision tower, which is looked into only when an image or a save needs it."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from tqdm import tqdm

from fnx.config import Config
from fnx.errors import FnxError
from fnx.images.processor import Processor
from fnx.model import Params, Patches, VisionTower
from fnx.storage import digests
from fnx.storage.lazy import Lazy, Tensor
from fnx.validation.json_files import parse_object
from fnx.vision_config import VisionConfig, VisionTokens
from fnx.weights import sharding
from fnx.weights.formats import aliases, assembly, foreign
from fnx.weights.formats.matrices import FLOATS, Matrix, flat_shape
from fnx.weights.formats.safetensors import fp8
from fnx.weights.tree import TOWER, TreePath

_PREFIX = re.compile(r"^(model\.visual|vision_tower|visual)\.")
_PATCH_KERNEL = f"{TOWER}patch_embed.proj.weight"


def is_of_tower(name: str) -> bool:
  return bool(_PREFIX.match(name))


def tower_name(path: TreePath) -> str:
  return TOWER + re.sub(r"\bblocks_(\d+)", r"blocks.\1", ".".join(path))


@functools.cache
def tower_shapes(config: VisionConfig) -> dict[TreePath, tuple[int, ...]]:
  """The tower itself says which tensors it needs. One block is traced."""
  short = VisionTower(dataclasses.replace(config, depth=1), exact=False)
  patches = Patches.of(config, np.zeros((config.token_side, config.token_side, 3)))
  tree = dict(jax.eval_shape(short.init, jax.random.key(0), patches)["params"])
  tree |= dict.fromkeys((f"blocks_{i}" for i in range(config.depth)), tree.pop("blocks_0"))
  return {path: leaf.shape for path, leaf in traverse_util.flatten_dict(tree).items()}


def vision_tokens(files: Mapping[str, bytes]) -> VisionTokens:
  return VisionTokens.from_dict(_published_config(files))


class TowerSource(NamedTuple):
  """What a tower needs of a checkpoint. Holding this keeps none of the model's parameters alive."""

  config: Config
  dtype: np.dtype
  files: Mapping[str, bytes]
  vision: Mapping[str, Tensor]

  @classmethod
  def of(cls, source: Any) -> Self:
    return cls(source.config, source.dtype, source.files, source.vision)


class StoredTower:
  """A vision tower's tensors, as they are stored.

  `source` is a `Checkpoint` or its `Weights`. The tensors' shapes are checked, but none is read.

  `tensors` are in the published layout, whatever the source's. Quantised ones are decoded.
  """

  def __init__(self, source: Any) -> None:
    if not source.vision:
      raise FnxError(
        "this checkpoint has no vision tower, so it cannot take an image;"
        " --mmproj names one that is kept in a GGUF file of its own"
      )
    self._files = source.files
    self.dtype = np.dtype(source.dtype)
    self.config = VisionConfig.from_dict(_published_config(source.files))
    try:
      quantised = foreign.quantisation_in(source.files)
      self.tensors = _as_published(self.config, source.vision, self.dtype, quantised)
    except FnxError as error:
      raise FnxError(f"the vision tower cannot be used: {error}") from error
    if self.config.out_hidden_size != source.config.hidden_size:
      raise FnxError(
        f"the vision tower makes vectors of {self.config.out_hidden_size} values,"
        f" but the model takes {source.config.hidden_size}"
      )

  @functools.cached_property
  def processor(self) -> Processor:
    return Processor(self._files, self.config)

  @functools.cached_property
  def digest(self) -> str:
    """Of all that lies between a resized image and its vectors."""
    bar = tqdm(sorted(self.tensors), "hashing the tower", unit="tensor", delay=5, leave=False)
    arrays = (np.asarray(self.tensors[name], self.dtype) for name in bar)
    parts = [repr(self.config), digests.of_array(self.processor.levels)]
    return digests.of_parts(part.encode() for part in (*parts, *map(digests.of_array, arrays)))

  def load(self, mesh: Mesh | None = None) -> Params:
    """The parameters of a `VisionTower`. Each device of a mesh gets them all."""
    shapes = tower_shapes(self.config).items()
    params = {}
    for path, shape in tqdm(shapes, "loading the tower", unit="tensor", delay=2, leave=False):
      matrix = Matrix.of(self.tensors[tower_name(path)], *flat_shape(shape))
      params[path] = sharding.place(path, matrix, shape, self.dtype, mesh)
    return traverse_util.unflatten_dict(params)


def tensors_to_save(source: Any) -> Mapping[str, Tensor]:
  """A tower that fnx cannot make sense of is kept as it is, since a save must lose nothing."""
  try:
    return StoredTower(source).tensors
  except FnxError:
    return source.vision


def _published_config(files: Mapping[str, bytes]) -> dict[str, Any]:
  return parse_object(files.get("config.json", b"{}"), "config.json")


def _as_published(
  config: VisionConfig, stored: Mapping[str, Tensor], dtype: np.dtype, quantised: Mapping[str, Any]
) -> dict[str, Tensor]:
  left = aliases.renamed(stored, lambda name: _PREFIX.sub(TOWER, name))
  fp8.as_matrices(left, quantised)
  channels, *rest = config.patch_shape
  kernel = left.get(_PATCH_KERNEL)
  if kernel is not None and config.patch_shape != kernel.shape[1:] == (*rest, channels):  # MLX's
    shape = len(kernel), *config.patch_shape
    left[_PATCH_KERNEL] = Lazy(shape, kernel.dtype, lambda a, b: np.moveaxis(kernel[a:b], -1, 1))
  tensors = {}
  for path, shape in tower_shapes(config).items():
    name = tower_name(path)
    as_stored = left.get(name)
    matrix = assembly.take_matrix(left, name, shape)
    if as_stored is not None and getattr(as_stored, "dtype", None) in FLOATS:
      tensors[name] = as_stored
    else:
      tensors[name] = _decoded(matrix, dtype)
  if left:
    raise FnxError(f"tensor {min(left)} has no place in the tower that the config describes")
  return tensors


def _decoded(matrix: Matrix, dtype: np.dtype) -> Tensor:
  floats = matrix.floats()
  shape = matrix.rows, matrix.columns
  return Lazy(shape, dtype, lambda a, b: np.asarray(floats.read(a, b), dtype))
