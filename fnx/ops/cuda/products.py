"""Launching the products of `products.h`."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnx.ops.cuda.launches import MULTIPROCESSORS, SHARED_BYTES, Output, launch, pieces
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


def dense(library: Library, x: jax.Array, weights: Sequence[Any]) -> list[jax.Array]:
  """Weights share a launch if they have one dtype, and keep their columns in one order."""
  alike = collections.defaultdict(list)
  for place, weight in enumerate(weights):
    alike[weight.dtype, weight.runs].append(place)
  products: dict[int, jax.Array] = {}
  for places in alike.values():
    for first in range(0, len(places), _MOST_TARGETS):
      own = places[first : first + _MOST_TARGETS]
      products.update(zip(own, _at_once(library, x, [weights[i] for i in own]), strict=True))
  return [products[place] for place in range(len(weights))]


def _at_once(library: Library, x: jax.Array, weights: Sequence[Any]) -> list[jax.Array]:
  kernel = _NARROW if len(x) <= _NARROW_ROWS else _WIDE
  kernel = _FLOAT32 if weights[0].dtype == np.float32 else kernel
  splits = [1 if kernel is _FLOAT32 else _splits(*weight.shape) for weight in weights]
  routing = None, None, None, len(x), 1, pieces(len(x), kernel.rows)
  return _multiply(library, kernel, x, routing, list(zip(weights, splits, strict=True)))


def routed(library: Library, x: jax.Array, ids: jax.Array, stack: Any) -> jax.Array:
  rows = ids.size
  experts = (1, *stack.shape)[-3]
  kernel = _FLOAT32 if stack.dtype == np.float32 else _NARROW
  order = None
  tiles = None
  tile_count = rows
  if kernel is _NARROW and rows > _UNGROUPED_ROWS and experts <= _MOST_GROUPED_EXPERTS:
    kernel = _WIDE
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


def _multiply(
  library: Library,
  kernel: _Kernel,
  x: jax.Array,
  routing: tuple[Any, ...],
  targets: list[tuple[Any, int]],
) -> list[jax.Array]:
  *_, rows, _, tile_count = routing
  fields = [targets[0][0].in_stored_order(x).astype(np.float32), *routing]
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
