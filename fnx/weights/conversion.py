"""From any layout to the published one, to Orbax or to GGUF, a piece at a time."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from fnx.errors import FnxError, check_choice, check_integer
from fnx.ple import Table, TableOptions
from fnx.ple.formats.codecs import Affine, Floats, RowFormat
from fnx.storage import affine
from fnx.storage.lazy import Lazy, Tensor
from fnx.storage.paths import user_path
from fnx.storage.quantised import Quantised
from fnx.validation.arguments import checked
from fnx.weights import residence, sharding
from fnx.weights.adapter import merged
from fnx.weights.checkpoint import Checkpoint
from fnx.weights.formats.gguf.writing import files as gguf_files
from fnx.weights.formats.matrices import Matrix
from fnx.weights.pruning import pruned
from fnx.weights.save import LAYOUTS, write_checkpoint
from fnx.weights.tower import tensors_to_save
from fnx.weights.tree import (
  TreePath,
  is_matrix,
  nbytes,
  param_shapes,
  published_name,
  table_tensors,
)

# They decide which experts and blocks run, and they are small.
_UNQUANTISED = ("gate", "shared_expert_gate", "index_qk_proj", "block_inject_weight")
_SMALLEST_GROUP = 16
_UNQUANTISED_BITS = 16


@checked
def convert(
  checkpoint: Checkpoint,
  out: str | os.PathLike[str],
  *,
  layout: str = "safetensors",
  bits: int | None = None,
  group_size: int = 64,
  table_bits: int | None = None,
  types: Mapping[str, str] | None = None,
  experts: Any = None,
) -> None:
  """Writes a checkpoint in another layout, and can quantise it.

  Without `bits`, "orbax" keeps quantised weights as they are, and "safetensors" decodes them.

  With `bits`, matrices and table become affine codes, under MLX's tensor names in "safetensors".
  `table_bits` gives the table a width of its own, of which 16 is no quantising. "gguf" takes
  `types` instead, as `write_gguf` does, and `out` may then name its file.

  The checkpoint's adapter and overlay are merged in. `experts` [layers, N] are those to keep.
  """
  check_choice("layout", layout, LAYOUTS)
  check_choice("bits", bits, (None, 4, 8))
  check_choice("table_bits", table_bits, (None, *affine.WIDTHS, _UNQUANTISED_BITS))
  check_integer("group_size", group_size, _SMALLEST_GROUP)
  if (bits or table_bits) if layout == "gguf" else types:
    raise FnxError("types are for the gguf layout, and bits and table_bits for the others")
  if user_path(out).resolve() in (checkpoint.found.path, *checkpoint.found.bases):
    raise FnxError(f"{out} is the source; converting would replace it")
  config = checkpoint.config
  dtype = checkpoint.dtype
  matrices = checkpoint.matrices()
  if checkpoint.adapter:
    matrices = merged(checkpoint.adapter, matrices, dtype if layout == "gguf" else np.float32)
  if experts is not None:
    config, matrices = pruned(config, matrices, experts)
  table = checkpoint.table(TableOptions(cache_bytes=0, hotness=False))
  if layout == "gguf":
    target = gguf_files.model_path(user_path(out))
    return gguf_files.write(target, checkpoint, config, matrices, table, types or {})

  shapes = param_shapes(config)
  for path, matrix in matrices.items():
    group = math.gcd(matrix.columns, group_size)
    is_suited = (
      is_matrix(path, shapes[path]) and path[-2] not in _UNQUANTISED and not group % _SMALLEST_GROUP
    )
    if bits and is_suited:
      matrices[path] = matrix.floats().map(functools.partial(Quantised.of, bits=bits, group=group))
    elif layout == "safetensors":
      matrices[path] = matrix.floats()

  keeps_table = layout == "orbax" and not (bits or table_bits)
  if table_bits and not table.stored:
    raise FnxError("table_bits was given, but this model has no n-gram table")
  tensors = table_tensors(
    table, None if keeps_table else _table_codec(table, bits, table_bits, dtype)
  )

  pieces = residence.pieces(matrices, shapes)
  described = [sharding.described(piece.matrix, piece.shape, dtype) for piece in pieces]

  def read_params() -> Any:
    bar = tqdm(pieces, "reading", unit="tensor", delay=2, leave=False)
    pairs = zip(bar, described, strict=True)
    return residence.tree_of({x: sharding.read_share(x.matrix, whole, 0, 1) for x, whole in pairs})

  if layout == "safetensors":
    for path, shape in shapes.items():
      tensors.update(_as_tensors(path, matrices[path], shape, dtype))
  tensors.update(tensors_to_save(checkpoint))
  params = (nbytes(described), read_params) if layout == "orbax" else None
  write_checkpoint(out, config, dtype, checkpoint.files, tensors, params)


def _table_codec(
  table: Table, bits: int | None, own_bits: int | None, dtype: np.dtype
) -> RowFormat | None:
  if not table.stored:
    return None
  width = table.stored[0].codec.width
  chosen = own_bits or (None if width % 8 else bits)
  if chosen and chosen != _UNQUANTISED_BITS:
    return Affine(width, chosen, math.gcd(width, 32))
  return Floats(width, dtype.name)


def _as_tensors(
  path: TreePath, matrix: Matrix, shape: tuple[int, ...], dtype: np.dtype
) -> dict[str, Tensor]:
  """Tensors that are computed as their file is written. The parts of one share a single pass."""
  name = published_name(path)
  whole = sharding.described(matrix, shape, dtype)
  if not isinstance(whole, Quantised):
    return {name: Lazy(shape, dtype, lambda a, b: sharding.read_share(matrix, whole, 0, 1)[a:b])}
  held: dict[str, np.ndarray] = {}

  def part(leaf: str, as_dtype: Any) -> Callable[[int, int], np.ndarray]:
    def rows(first: int, stop: int) -> np.ndarray:
      if leaf not in held:
        held.update(sharding.read_share(matrix, whole, 0, 1).leaves)
      return held.pop(leaf)[first:stop].view(as_dtype)

    return rows

  module = name.removesuffix(".weight")
  words = (*shape[:-1], whole.codes.shape[-1] // 4)
  tensors: dict[str, Tensor] = {
    f"{module}.weight": Lazy(words, np.uint32, part("codes", np.uint32))
  }
  for leaf in ("scales", "biases"):
    tensors[f"{module}.{leaf}"] = Lazy(
      whole.scales.shape, whole.scales.dtype, part(leaf, whole.scales.dtype)
    )
  return tensors
