"""Choosing each token's best blocks of keys: the one op whose work grows with the context.

Every back end keeps the best so far as it scans. So the time follows the length, and the memory
follows neither the length nor the capacity.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.backend import Choice, find_backend
from fnx.ops.functions import inverse_root
from fnx.ops.shapes import check_shapes


def block_scores(queries: jax.Array, pooled: jax.Array) -> jax.Array:
  """Scores pooled keys [..., N, D] for index queries [..., T, H, D], giving [..., T, N].

  The kernels have their own form of this, so change the selection with `Parts.selector` instead.
  """
  matches = jnp.einsum("...THD,...ND->...THN", queries, pooled, precision="highest")
  matches = jnp.where(matches > 0, matches, 0)
  heads = (matches[..., head, :] for head in range(queries.shape[-2]))
  return functools.reduce(jnp.add, heads) * inverse_root(queries.shape[-1])


@functools.partial(jax.jit, static_argnames=("block", "budget", "backend"))
def select_blocks(
  queries: jax.Array,
  pooled: jax.Array,
  positions: jax.Array,
  *,
  block: int,
  budget: int,
  backend: Choice = "auto",
) -> jax.Array:
  """Each token's `budget` best finished blocks [B, T, budget], in position order.

  Ties go to the earlier block. A token that sees only n <= budget blocks gets 0, 1, 2, ...,
  of which the first n count.
  """
  batch, tokens, _, width = queries.shape
  check_shapes("selection", (pooled, (batch, pooled.shape[1], width)), (positions, (batch, tokens)))
  queries, pooled = lax.stop_gradient((queries, pooled))
  return find_backend(backend).select_blocks(
    queries, pooled, positions.astype(jnp.int32), block, budget
  )
