"""Dense and routed products. Inputs are rounded to the weights' dtype; sums are float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnx.errors import FnxError
from fnx.ops.backends import isa_for
from fnx.ops.cpu import calls
from fnx.ops.loops import map_rows, pad_rows, row, sealed_loop
from fnx.ops.mapped import Mapped
from fnx.ops.weights import Split, Weight, dense
from fnx.storage.concatenated import Concatenated
from fnx.storage.quantised import Quantised

# Rows per exact product. XLA's one-row bfloat16 product is ten times slower than this, a wider
# tile makes decoding compute-bound, and four rows hold a verify window at the default depth.
_TILE = 4
_PLAIN_TILE = 128
_DECODED_OUTPUTS = 256  # rows of a quantised matrix that exist as floats at a time

Product = Callable[[jax.Array, Any], jax.Array]


def _dot(x: jax.Array, weight: jax.Array) -> jax.Array:
  contraction = (((x.ndim - 1,), (1,)), ((), ()))
  return lax.dot_general(
    x.astype(weight.dtype), weight, contraction, "highest", preferred_element_type=jnp.float32
  )


@functools.partial(jax.jit, static_argnames=("exact", "backend"))
def matmul(x: jax.Array, weight: Weight, *, exact: bool = True, backend: str = "auto") -> jax.Array:
  """Maps x [..., in] through weight [out, in]."""
  if isinstance(weight, Split):

    def own_outputs(share: Any, _: jax.Array, axes: Any, x: jax.Array) -> jax.Array:
      return lax.all_gather(
        matmul(x, share, exact=exact, backend=backend), axes, axis=x.ndim - 1, tiled=True
      )

    return weight.on_each_device(own_outputs, x)
  rows = x.reshape(-1, x.shape[-1])
  if (isa := isa_for(backend, exact)) and calls.takes(weight):
    out = calls.matmul(isa, rows, weight)
  elif not exact:
    out = _dot(rows, dense(weight))
  elif isinstance(weight, Quantised):
    out = _a_block_at_a_time(rows, weight)
  else:
    out = _tile_by_tile(rows, dense(weight))
  return out.reshape(*x.shape[:-1], len(weight))


def _tile_by_tile(rows: jax.Array, weight: jax.Array) -> jax.Array:
  tiles = pad_rows(rows, -len(rows) % _TILE).reshape(-1, _TILE, rows.shape[1])
  return map_rows(lambda tile: _dot(tile, weight), tiles).reshape(-1, len(weight))[: len(rows)]


def _a_block_at_a_time(rows: jax.Array, weight: Quantised) -> jax.Array:
  """The last block overlaps the one before it, if the outputs do not divide."""
  size = min(_DECODED_OUTPUTS, len(weight))

  def run_block(i: jax.Array, out: jax.Array) -> jax.Array:
    tied, first = lax.optimization_barrier((weight, i * size))
    block = dense(tied.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, size)))
    return lax.dynamic_update_slice_in_dim(out, _tile_by_tile(rows, block), first, 1)

  blank = jnp.zeros((len(rows), len(weight)), jnp.float32)
  return sealed_loop(0, -(-len(weight) // size), run_block, blank)


def expert_matmul(
  x: jax.Array,
  experts: jax.Array,
  stack: Weight,
  *,
  exact: bool = True,
  backend: str = "auto",
  next_stack: Weight | None = None,
) -> jax.Array:
  """Maps each x [..., in] through the matrix of stack [E, out, in] that experts [...] names.

  x may be [..., 1, in] for experts [..., K]. `next_stack` is about to meet the same experts, so
  if it is mapped, their reads are queued too.
  """
  if isinstance(stack, Concatenated):
    product = functools.partial(expert_matmul, x, experts, exact=exact, backend=backend)
    successors = *stack.parts[1:], next_stack
    outputs = [product(a, next_stack=b) for a, b in zip(stack.parts, successors, strict=True)]
    return jnp.concatenate(outputs, axis=-1)
  if not isinstance(stack, Mapped):
    return _resident_experts(x, experts, stack, exact=exact, backend=backend)
  # Outside a jit of its own, whose cache would keep the files open for ever.
  if not exact:
    raise FnxError('exact=False needs resident experts; load them with weights="resident"')
  if (isa := isa_for(backend)) and stack.stored.experts:
    following = next_stack if isinstance(next_stack, Mapped) else None
    out = calls.mapped_matmul(isa, *_by_input(x, experts, stack), following)
    return out.reshape(*experts.shape, stack.shape[1])
  return _in_xla(x, experts, stack, True, functools.partial(calls.matmul, isa) if isa else None)


@functools.partial(jax.jit, static_argnames=("exact", "backend"))
def _resident_experts(
  x: jax.Array, experts: jax.Array, stack: Any, *, exact: bool, backend: str
) -> jax.Array:
  if isinstance(stack, Split):

    def own_experts(share: Any, first: jax.Array, axes: Any, x: jax.Array, ids: jax.Array) -> Any:
      is_own = (ids >= first) & (ids < first + len(share))
      # An id past the stack is another device's: it sorts last, and nothing is computed for it.
      own_ids = jnp.where(is_own, ids - first, len(share))
      out = expert_matmul(x, own_ids, share, exact=exact, backend=backend)
      return lax.psum(jnp.where(is_own[..., None], out, 0), axes)

    return stack.on_each_device(own_experts, x, experts)
  if (isa := isa_for(backend, exact)) and calls.takes(stack):
    return calls.matmul(isa, *_by_input(x, experts, stack)).reshape(*experts.shape, stack.shape[1])
  return _in_xla(x, experts, stack, exact)


def _by_input(x: jax.Array, experts: jax.Array, stack: Any) -> tuple[jax.Array, Any, jax.Array]:
  """The kernels' arguments: inputs [N, in], the stack, and each input's experts [N, K]."""
  uses = 1 if x.shape[:-1] == experts.shape else experts.shape[-1]
  return x.reshape(-1, x.shape[-1]), stack, experts.reshape(-1, uses)


def _in_xla(
  x: jax.Array, experts: jax.Array, stack: Any, exact: bool, kernel: Product | None = None
) -> jax.Array:
  ids = experts.reshape(-1)
  rows = jnp.broadcast_to(x, (*experts.shape, x.shape[-1])).reshape(-1, x.shape[-1])
  order = jnp.argsort(ids, stable=True)
  rank = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
  sizes = jnp.bincount(ids, length=len(stack))
  starts = jnp.cumsum(sizes) - sizes
  if exact:
    out = _loop_over_experts(rows[order], starts, sizes, stack, kernel)[rank]
  else:
    out = _batch_of_tiles(rows, ids, rank - starts[ids], sizes, stack)
  return out.reshape(*experts.shape, stack.shape[1])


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
      tile = (kernel or _dot)(lax.dynamic_slice_in_dim(rows, first, _TILE), weight)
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
  out = jax.vmap(_dot)(tiles, dense(stack[owners])).reshape(count * width, -1)
  return out.at[slots].get(unique_indices=True)
