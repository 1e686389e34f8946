"""Dense and routed products in XLA."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.mapped import Mapped
from fnx.ops.weights import dense
from fnx.ops.xla.loops import map_rows, pad_rows, row, sealed_loop
from fnx.storage.quantised import Quantised

# Rows per exact product. XLA's one-row bfloat16 product is ten times slower than this, a wider
# tile makes decoding compute-bound, and four rows hold a verify window at the default depth.
_TILE = 4
_PLAIN_TILE = 128
_DECODED_OUTPUTS = 256  # rows of a quantised matrix that exist as floats at a time

Product = Callable[[jax.Array, Any], jax.Array]


def dot(x: jax.Array, weight: jax.Array) -> jax.Array:
  contraction = (((x.ndim - 1,), (1,)), ((), ()))
  return lax.dot_general(
    x.astype(weight.dtype), weight, contraction, "highest", preferred_element_type=jnp.float32
  )


def in_tiles(rows: jax.Array, weight: Any) -> jax.Array:
  if isinstance(weight, Quantised):
    return _a_block_at_a_time(rows, weight)
  return _tile_by_tile(rows, dense(weight))


def _tile_by_tile(rows: jax.Array, weight: jax.Array) -> jax.Array:
  tiles = pad_rows(rows, -len(rows) % _TILE).reshape(-1, _TILE, rows.shape[1])
  return map_rows(lambda tile: dot(tile, weight), tiles).reshape(-1, len(weight))[: len(rows)]


def _a_block_at_a_time(rows: jax.Array, weight: Quantised) -> jax.Array:
  """The last block overlaps the one before it, if the outputs do not divide."""
  size = min(_DECODED_OUTPUTS, len(weight))

  def run_block(i: jax.Array, out: jax.Array) -> jax.Array:
    tied, first = lax.optimization_barrier((weight, i * size))
    block = dense(tied.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, size)))
    return lax.dynamic_update_slice_in_dim(out, _tile_by_tile(rows, block), first, 1)

  blank = jnp.zeros((len(rows), len(weight)), jnp.float32)
  return sealed_loop(0, -(-len(weight) // size), run_block, blank)


def expert_by_expert(
  x: jax.Array, ids: jax.Array, stack: Any, kernel: Product | None = None
) -> jax.Array:
  """`kernel` multiplies a tile by one expert as it is stored, in XLA's place."""
  order, rank, starts, sizes = _sorted(ids.ravel(), len(stack))
  rows = jnp.repeat(x, ids.shape[1], axis=0)
  return _loop_over_experts(rows[order], starts, sizes, stack, kernel)[rank]


def in_a_batch_of_tiles(x: jax.Array, ids: jax.Array, stack: Any) -> jax.Array:
  rows = jnp.repeat(x, ids.shape[1], axis=0)
  ids = ids.ravel()
  _, rank, starts, sizes = _sorted(ids, len(stack))
  return _batch_of_tiles(rows, ids, rank - starts[ids], sizes, stack)


def _sorted(ids: jax.Array, experts: int) -> tuple[jax.Array, ...]:
  """The rows' order by expert and its inverse, and each expert's first place and row count."""
  order = jnp.argsort(ids, stable=True)
  rank = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
  sizes = jnp.bincount(ids, length=experts)
  return order, rank, jnp.cumsum(sizes) - sizes, sizes


def _loop_over_experts(
  rows: jax.Array, starts: jax.Array, sizes: jax.Array, stack: Any, kernel: Product | None
) -> jax.Array:
  """Rows are sorted by expert. A tile that overruns its expert is overwritten by the next."""
  used = jnp.nonzero(sizes, size=len(stack), fill_value=-1)[0]
  rows = pad_rows(rows, _TILE)

  def run_expert(i: jax.Array, out: jax.Array) -> jax.Array:
    # Tied to the index, or XLA hoists a float32 copy of the whole stack out of the loop.
    tied, expert = lax.optimization_barrier((stack, used[i]))
    stored, was_read = (
      stack.copied(used, i) if isinstance(stack, Mapped) else (row(tied, expert), True)
    )
    weight = stored if kernel else dense(stored)

    def run_tile(j: jax.Array, out: jax.Array) -> jax.Array:
      first = starts[expert] + j * _TILE
      tile = (kernel or dot)(lax.dynamic_slice_in_dim(rows, first, _TILE), weight)
      return lax.dynamic_update_slice_in_dim(out, jnp.where(was_read, tile, jnp.nan), first, 0)

    return sealed_loop(0, -(-sizes[expert] // _TILE), run_tile, out)

  blank = jnp.zeros((len(rows), stack.shape[1]), jnp.float32)
  return sealed_loop(0, jnp.count_nonzero(sizes), run_expert, blank)


def _batch_of_tiles(
  rows: jax.Array, ids: jax.Array, place: jax.Array, sizes: jax.Array, stack: Any
) -> jax.Array:
  """Pads each expert's rows to whole tiles. `place` is a row's index among its expert's."""
  width = min(_PLAIN_TILE, -(-len(rows) // len(stack)))
  count = min(len(rows), len(rows) // width + len(stack))
  tiles_each = -(-sizes // width)
  slots = (jnp.cumsum(tiles_each) - tiles_each)[ids] * width + place
  slots = jnp.where(ids < len(stack), slots, count * width + jnp.arange(len(ids)))
  owners = jnp.repeat(jnp.arange(len(stack)), tiles_each, total_repeat_length=count)
  tiles = jnp.zeros((count * width, rows.shape[1]), rows.dtype)
  tiles = tiles.at[slots].set(rows, unique_indices=True).reshape(count, width, -1)
  out = jax.vmap(dot)(tiles, dense(stack[owners])).reshape(count * width, -1)
  return out.at[slots].get(unique_indices=True)
