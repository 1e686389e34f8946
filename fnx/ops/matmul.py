"""Dense and routed products. Inputs are rounded to the weights' dtype; sums are float32."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.loops import map_rows, pad_rows, row, sealed_loop

# Rows per exact product. XLA's one-row bfloat16 product is ten times slower than this, a wider
# tile makes decoding compute-bound, and four rows hold a verify window at the default depth.
_TILE = 4
_PLAIN_TILE = 128


def _dot(x: jax.Array, weight: jax.Array) -> jax.Array:
  contraction = (((x.ndim - 1,), (1,)), ((), ()))
  return lax.dot_general(
    x.astype(weight.dtype), weight, contraction, "highest", preferred_element_type=jnp.float32
  )


@functools.partial(jax.jit, static_argnames="exact")
def matmul(x: jax.Array, weight: jax.Array, *, exact: bool = True) -> jax.Array:
  """Maps x [..., in] through weight [out, in]."""
  rows = x.reshape(-1, x.shape[-1])
  if exact:
    tiles = pad_rows(rows, -len(rows) % _TILE).reshape(-1, _TILE, x.shape[-1])
    out = map_rows(lambda tile: _dot(tile, weight), tiles).reshape(-1, len(weight))[: len(rows)]
  else:
    out = _dot(rows, weight)
  return out.reshape(*x.shape[:-1], len(weight))


@functools.partial(jax.jit, static_argnames="exact")
def expert_matmul(
  x: jax.Array, experts: jax.Array, stack: jax.Array, *, exact: bool = True
) -> jax.Array:
  """Maps each x [..., in] through the matrix of stack [E, out, in] that experts [...] names."""
  rows, ids = x.reshape(-1, x.shape[-1]), experts.reshape(-1)
  order = jnp.argsort(ids, stable=True)
  rank = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
  sizes = jnp.bincount(ids, length=len(stack))
  starts = jnp.cumsum(sizes) - sizes
  if exact:
    out = _loop_over_experts(rows[order], starts, sizes, stack)[rank]
  else:
    out = _batch_of_tiles(rows, ids, rank - starts[ids], sizes, stack)
  return out.reshape(*experts.shape, stack.shape[1])


def _loop_over_experts(
  rows: jax.Array, starts: jax.Array, sizes: jax.Array, stack: jax.Array
) -> jax.Array:
  """Rows are sorted by expert. A tile that overruns its expert is overwritten by the next."""
  used = jnp.nonzero(sizes, size=len(stack))[0]
  rows = pad_rows(rows, _TILE)

  def run_expert(i: jax.Array, out: jax.Array) -> jax.Array:
    # Tied to the index, or XLA hoists a float32 copy of the whole stack out of the loop.
    tied, expert = lax.optimization_barrier((stack, used[i]))
    weight = row(tied, expert)

    def run_tile(j: jax.Array, out: jax.Array) -> jax.Array:
      first = starts[expert] + j * _TILE
      tile = lax.dynamic_slice_in_dim(rows, first, _TILE)
      return lax.dynamic_update_slice_in_dim(out, _dot(tile, weight), first, 0)

    return sealed_loop(0, -(-sizes[expert] // _TILE), run_tile, out)

  blank = jnp.zeros((len(rows), stack.shape[1]), jnp.float32)
  return sealed_loop(0, jnp.count_nonzero(sizes), run_expert, blank)


def _batch_of_tiles(
  rows: jax.Array, ids: jax.Array, place: jax.Array, sizes: jax.Array, stack: jax.Array
) -> jax.Array:
  """Pads each expert's rows to whole tiles. `place` is a row's index among its expert's."""
  width = min(_PLAIN_TILE, -(-len(rows) // len(stack)))
  count = min(len(rows), len(rows) // width + len(stack))
  tiles_each = -(-sizes // width)
  slots = (jnp.cumsum(tiles_each) - tiles_each)[ids] * width + place
  owners = jnp.repeat(jnp.arange(len(stack)), tiles_each, total_repeat_length=count)
  tiles = jnp.zeros((count * width, rows.shape[1]), rows.dtype)
  tiles = tiles.at[slots].set(rows, unique_indices=True).reshape(count, width, -1)
  out = jax.vmap(_dot)(tiles, stack[owners]).reshape(count * width, -1)
  return out.at[slots].get(unique_indices=True)
