"""Dense and routed products in XLA."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.xla.loops import map_rows, pad_rows, sealed_loop

# Rows per exact product. XLA's one-row bfloat16 product is ten times slower than this, a wider
# tile makes decoding compute-bound, and four rows hold a verify window at the default depth.
_TILE = 4
_MOST_COPIED = 2**28  # values of experts
_PLAIN_TILE = 128
_DECODED_OUTPUTS = 256  # rows of a quantised matrix that exist as floats at a time

Product = Callable[[jax.Array, Any], jax.Array]


def dot(x: jax.Array, weight: jax.Array) -> jax.Array:
  contraction = (((x.ndim - 1,), (1,)), ((), ()))
  return lax.dot_general(
    x.astype(weight.dtype), weight, contraction, "highest", preferred_element_type=jnp.float32
  )


def in_tiles(rows: jax.Array, weight: Any) -> jax.Array:
  if weight.is_quantised:
    return _a_block_at_a_time(rows, weight)
  return _tile_by_tile(rows, weight.dense())


def _tile_by_tile(rows: jax.Array, weight: jax.Array) -> jax.Array:
  tiles = pad_rows(rows, -len(rows) % _TILE).reshape(-1, _TILE, rows.shape[1])
  return map_rows(lambda tile: dot(tile, weight), tiles).reshape(-1, len(weight))[: len(rows)]


def _a_block_at_a_time(rows: jax.Array, weight: Any) -> jax.Array:
  """The last block overlaps the one before it, if the outputs do not divide."""
  size = min(_DECODED_OUTPUTS, len(weight))

  def run_block(i: jax.Array, out: jax.Array) -> jax.Array:
    tied, first = lax.optimization_barrier((weight, i * size))
    block = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, size), tied).dense()
    return lax.dynamic_update_slice_in_dim(out, _tile_by_tile(rows, block), first, 1)

  blank = jnp.zeros((len(rows), len(weight)), jnp.float32)
  return sealed_loop(0, -(-len(weight) // size), run_block, blank)


def expert_by_expert(
  x: jax.Array,
  ids: jax.Array,
  stack: Any,
  kernel: Product | None = None,
  tile: int = _TILE,
  width: int | None = None,
) -> jax.Array:
  """`kernel` multiplies a tile by one expert as it is stored, in XLA's place.

  `width` is that of its results, if they are not the expert's outputs.
  """
  order, rank, starts, sizes = sorted_by_expert(ids.ravel(), len(stack))
  used = jnp.nonzero(sizes, size=len(stack), fill_value=-1)[0]
  rows = pad_rows(jnp.repeat(x, ids.shape[1], axis=0)[order], tile)

  def run_expert(i: jax.Array, out: jax.Array) -> jax.Array:
    expert = used[i]
    stored, was_read = stack.expert(used, i)
    weight = stored if kernel else stored.dense()

    def run_tile(j: jax.Array, out: jax.Array) -> jax.Array:
      """A tile that overruns its expert is overwritten by the next."""
      first = starts[expert] + j * tile
      own = (kernel or dot)(lax.dynamic_slice_in_dim(rows, first, tile), weight)
      return lax.dynamic_update_slice_in_dim(out, jnp.where(was_read, own, jnp.nan), first, 0)

    return sealed_loop(0, -(-sizes[expert] // tile), run_tile, out)

  blank = jnp.zeros((len(rows), width or stack.shape[1]), jnp.float32)
  out = sealed_loop(0, jnp.count_nonzero(sizes), run_expert, blank)
  return out[rank]


def may_copy(ids: jax.Array, stack: Any) -> bool:
  """Whether `in_a_batch_of_tiles` is affordable. At the published size it takes 13 GB a layer."""
  return _tiling(ids.size, len(stack))[0] * math.prod(stack.shape[1:]) <= _MOST_COPIED


def _tiling(rows: int, experts: int) -> tuple[int, int]:
  """The number of tiles in which `in_a_batch_of_tiles` puts that many rows, and their size."""
  size = min(_PLAIN_TILE, -(-rows // experts))
  return min(rows, rows // size + experts), size


def in_a_batch_of_tiles(x: jax.Array, ids: jax.Array, stack: Any) -> jax.Array:
  """Each tile gets a copy of its expert."""
  rows = jnp.repeat(x, ids.shape[1], axis=0)
  ids = ids.ravel()
  _, rank, starts, sizes = sorted_by_expert(ids, len(stack))
  return _batch_of_tiles(rows, ids, rank - starts[ids], sizes, stack)


def sorted_by_expert(ids: jax.Array, experts: int) -> tuple[jax.Array, ...]:
  """The rows' order by expert and its inverse, and each expert's first place and row count."""
  order = jnp.argsort(ids, stable=True)
  rank = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
  sizes = jnp.bincount(ids, length=experts)
  return order, rank, jnp.cumsum(sizes) - sizes, sizes


def _batch_of_tiles(
  rows: jax.Array, ids: jax.Array, place: jax.Array, sizes: jax.Array, stack: Any
) -> jax.Array:
  """Pads each expert's rows to whole tiles. `place` is a row's index among its expert's."""
  count, width = _tiling(len(rows), len(stack))
  tiles_each = -(-sizes // width)
  slots = (jnp.cumsum(tiles_each) - tiles_each)[ids] * width + place
  slots = jnp.where(ids < len(stack), slots, count * width + jnp.arange(len(ids)))
  owners = jnp.repeat(jnp.arange(len(stack)), tiles_each, total_repeat_length=count)
  tiles = jnp.zeros((count * width, rows.shape[1]), rows.dtype)
  tiles = tiles.at[slots].set(rows, unique_indices=True).reshape(count, width, -1)
  copies = jax.tree.map(lambda leaf: leaf[owners], stack).dense()
  out = jax.vmap(dot)(tiles, copies).reshape(count * width, -1)
  return out.at[slots].get(unique_indices=True)
