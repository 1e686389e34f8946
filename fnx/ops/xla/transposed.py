"""The products of the backward pass, in XLA. Only a piece of a matrix is ever held as floats."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.xla.loops import pad_rows, sealed_loop
from fnx.ops.xla.products import expert_by_expert, sorted_by_expert

_OUTPUTS = 1024  # rows of a matrix at a time
_TILE = 32  # tokens at a time
_einsum = functools.partial(jnp.einsum, precision="highest")


def to_inputs(gradients: jax.Array, weight: Any) -> jax.Array:
  """Maps gradients [N, out] back through weight [out, in]."""
  size = min(_OUTPUTS, len(weight))

  def add_piece(i: jax.Array, total: jax.Array) -> jax.Array:
    # The last piece overlaps the one before it, if the outputs do not divide.
    tied, first = lax.optimization_barrier((weight, jnp.minimum(i * size, len(weight) - size)))
    piece = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, size), tied)
    own = lax.dynamic_slice_in_dim(gradients, first, size, 1)
    return total + _back(jnp.where(first + jnp.arange(size) >= i * size, own, 0), piece)

  blank = jnp.zeros((len(gradients), weight.shape[1]), jnp.float32)
  return lax.fori_loop(0, -(-len(weight) // size), add_piece, blank)


def to_experts_inputs(gradients: jax.Array, ids: jax.Array, stack: Any) -> jax.Array:
  """Maps gradients [N * K, out] back through the matrices ids [N, K] of a stack."""
  ids = ids.reshape(-1, 1)
  return expert_by_expert(gradients, ids, stack, _back, tile=_TILE, width=stack.shape[2])


def to_matrix(gradients: jax.Array, x: jax.Array) -> jax.Array:
  return _einsum("NO,NI->OI", gradients, x.astype(jnp.float32))


def to_stack(gradients: jax.Array, x: jax.Array, ids: jax.Array, experts: int) -> jax.Array:
  """The gradient [E, out, in] of a stack. Only the experts in ids [N, K] are computed."""
  order, _, starts, sizes = sorted_by_expert(ids.ravel(), experts)
  used = jnp.nonzero(sizes, size=experts)[0]
  gradients = pad_rows(gradients[order], _TILE)
  x = pad_rows(x[order // ids.shape[1]], _TILE)

  def add_expert(i: jax.Array, total: jax.Array) -> jax.Array:
    expert = used[i]

    def add_tile(j: jax.Array, own: jax.Array) -> jax.Array:
      first = starts[expert] + j * _TILE
      is_own = (j * _TILE + jnp.arange(_TILE) < sizes[expert])[:, None]
      tiles = (lax.dynamic_slice_in_dim(each, first, _TILE) for each in (gradients, x))
      return own + to_matrix(*(jnp.where(is_own, tile, 0) for tile in tiles))

    own = sealed_loop(0, -(-sizes[expert] // _TILE), add_tile, jnp.zeros(total.shape[1:]))
    return lax.dynamic_update_index_in_dim(total, own, expert, 0)

  blank = jnp.zeros((experts, gradients.shape[1], x.shape[1]), jnp.float32)
  return sealed_loop(0, jnp.count_nonzero(sizes), add_expert, blank)


def _back(gradients: jax.Array, weight: Any) -> jax.Array:
  return _einsum("NO,OI->NI", gradients, weight.astype(jnp.float32).dense())
