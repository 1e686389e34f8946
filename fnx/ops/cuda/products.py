"""Launching the products of `kernels/cuda/products.h` and `integer_products.h`."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnx.kernels.formats.gguf_types import TYPES
from fnx.ops.cuda.launches import MULTIPROCESSORS, SHARED_BYTES, THREADS, Output, launch, pieces
from fnx.ops.cuda.library import Library

_MOST_TARGETS = 4
_SEGMENT_COLUMNS = 8 * 64  # a chunk for each segment of a split
# Up to these numbers of rows, a product is bound by reading weights and wants many small blocks.
_NARROW_ROWS = 32
_UNGROUPED_ROWS = 320
_MOST_GROUPED_EXPERTS = SHARED_BYTES // 4 - 16


class _Kernel(NamedTuple):
  name: str
  rows: int  # of a block's tile
  outputs: int


_NARROW = _Kernel("NarrowProducts", 16, 16)
_WIDE = _Kernel("WideProducts", 64, 128)
_FLOAT32 = _Kernel("Float32Products", 8, 8)
_INTEGER = _Kernel("IntegerProducts", 64, 8)
_MOST_INTEGER_BITS = 4.25  # of a GGUF type, for each weight
_STEP = 32
_ROUNDED_WORDS = 12  # of a step


def has_integer_product(weight: Any) -> bool:
  form = weight.for_kernels()[1]
  is_small = 8 * form.row_bytes <= _MOST_INTEGER_BITS * weight.shape[-1]
  return form.encoding in TYPES and is_small and weight.dtype != np.float32


def _own_kernel(weight: Any) -> _Kernel | None:
  """None for those of the tensor cores, which the number of rows chooses."""
  if has_integer_product(weight):
    return _INTEGER
  return _FLOAT32 if weight.dtype == np.float32 else None


def dense(library: Library, x: jax.Array, weights: Sequence[Any]) -> list[jax.Array]:
  """Weights share a launch if they have one kernel, and keep their columns in one order."""
  alike = collections.defaultdict(list)
  for place, weight in enumerate(weights):
    alike[_own_kernel(weight), weight.runs].append(place)
  products: dict[int, jax.Array] = {}
  for places in alike.values():
    for first in range(0, len(places), _MOST_TARGETS):
      own = places[first : first + _MOST_TARGETS]
      products.update(zip(own, _at_once(library, x, [weights[i] for i in own]), strict=True))
  return [products[place] for place in range(len(weights))]


def _at_once(library: Library, x: jax.Array, weights: Sequence[Any]) -> list[jax.Array]:
  own = _own_kernel(weights[0])
  kernel = own or (_NARROW if len(x) <= _NARROW_ROWS else _WIDE)
  splits = [1 if own else _splits(*weight.shape) for weight in weights]
  routing = None, None, None, len(x), 1, pieces(len(x), kernel.rows)
  return _multiply(library, kernel, x, routing, list(zip(weights, splits, strict=True)))


def routed(library: Library, x: jax.Array, ids: jax.Array, stack: Any) -> jax.Array:
  rows = ids.size
  experts = (1, *stack.shape)[-3]
  kernel = _own_kernel(stack) or _NARROW
  order = None
  tiles = None
  tile_count = rows
  if kernel is not _FLOAT32 and rows > _UNGROUPED_ROWS and experts <= _MOST_GROUPED_EXPERTS:
    kernel = _WIDE if kernel is _NARROW else kernel
    tile_count = min(rows, rows // kernel.rows + experts)
    outputs = Output((rows,), np.int32), Output((tile_count, 3), np.int32)
    order, tiles = launch(library, "Group", 1, [ids, *outputs, rows, experts, tile_count])
  routing = ids, order, tiles, rows, ids.shape[1], tile_count
  return _multiply(library, kernel, x, routing, [(stack, 1)])[0]


def matrix_fields(weight: Any) -> list[Any]:
  parts, form = weight.for_kernels()
  return [*parts, *form.fields]


def _splits(outputs: int, inputs: int) -> int:
  """Enough that one row gives every multiprocessor a block, if the columns go that far."""
  wanted = pieces(MULTIPROCESSORS, pieces(outputs, _NARROW.outputs))
  return max(1, min(wanted, inputs // _SEGMENT_COLUMNS))


def _rounded(library: Library, x: jax.Array) -> jax.Array:
  steps = x.size // _STEP
  fields = x, Output((steps, _ROUNDED_WORDS), np.int32), steps
  return launch(library, "RoundInputs", pieces(steps, THREADS), fields)[0]


def _multiply(
  library: Library,
  kernel: _Kernel,
  x: jax.Array,
  routing: tuple[Any, ...],
  targets: list[tuple[Any, int]],
) -> list[jax.Array]:
  *_, rows, _, tile_count = routing
  x = targets[0][0].in_stored_order(x).astype(np.float32)
  fields = [_rounded(library, x) if kernel is _INTEGER else x, *routing]
  blocks = 0
  for weight, splits in targets:
    outputs = weight.shape[-2]
    blocks += pieces(outputs, kernel.outputs) * tile_count * splits
    partials = Output((splits, rows, outputs)) if splits > 1 else None
    target = [*matrix_fields(weight), Output((rows, outputs)), partials, splits, blocks]
    fields += target
  unused = [None] * (len(target) - 1)  # its last two fields share a word
  results = launch(library, kernel.name, blocks, fields + unused * (_MOST_TARGETS - len(targets)))
  return [result for result in results if result.ndim == 2]
