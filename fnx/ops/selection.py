"""Choosing each token's best blocks of keys: the one op whose work grows with the context.

Scores are computed in tiles of a fixed shape, and the best so far are kept as the scan goes. So
its time follows the length, and its memory follows neither the length nor the capacity.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.backends import isa_for
from fnx.ops.cache import read_cache
from fnx.ops.cpu import calls
from fnx.ops.loops import map_rows, sealed_loop, tokenwise

_TILE, _PAGE = 4, 256  # tokens and blocks per product
_PAGES_PER_MERGE = 32


def block_scores(queries: jax.Array, pooled: jax.Array) -> jax.Array:
  """Scores pooled keys [..., N, D] for index queries [..., T, H, D], giving [..., T, N]."""
  matches = jax.nn.relu(jnp.einsum("...THD,...ND->...THN", queries, pooled, precision="highest"))
  heads = (matches[..., head, :] for head in range(queries.shape[-2]))
  return functools.reduce(jnp.add, heads) * queries.shape[-1] ** -0.5


@functools.partial(jax.jit, static_argnames=("block", "budget", "exact", "backend"))
def select_blocks(
  queries: jax.Array,
  pooled: jax.Array,
  positions: jax.Array,
  *,
  block: int,
  budget: int,
  exact: bool = True,
  backend: str = "auto",
) -> jax.Array:
  """Each token's `budget` best finished blocks [B, T, budget], in position order.

  Ties go to the earlier block. A token that sees only n <= budget blocks gets 0, 1, 2, ...,
  of which the first n count.
  """
  if isa := isa_for(backend, exact):
    return calls.select_blocks(isa, block, budget, queries, pooled, positions)
  queries, pooled = lax.stop_gradient((queries, pooled))
  (batch, tokens), finished = (
    positions.shape,
    jnp.minimum((positions + 1) // block, pooled.shape[1]),
  )
  if not exact and pooled.shape[1] <= _PAGE:

    def best(scores: jax.Array, finished: jax.Array) -> jax.Array:
      scores = jnp.pad(scores, (0, max(0, budget - len(scores))))
      return jnp.sort(lax.top_k(_ranked(scores, jnp.arange(len(scores)) < finished), budget)[1])

    return tokenwise(best, block_scores(queries, read_cache(pooled)), finished, exact=False)

  def tiled(x: jax.Array) -> jax.Array:
    padding = [(0, 0), (0, -tokens % _TILE)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, padding).reshape(-1, _TILE, *x.shape[2:])

  # The engine's capacities are whole pages, so its caches are not copied here.
  pooled = jnp.pad(pooled, [(0, 0), (0, -pooled.shape[1] % _PAGE), (0, 0)])
  batch_rows = jnp.repeat(jnp.arange(batch), -(-tokens // _TILE))
  scan = functools.partial(_scan, pooled, budget)
  return map_rows(scan, tiled(queries), tiled(finished), batch_rows).reshape(batch, -1, budget)[
    :, :tokens
  ]


def _ranked(scores: jax.Array, is_finished: jax.Array) -> jax.Array:
  return jnp.where(is_finished, jnp.where(scores > 0, scores, 0), -1)  # top_k ranks -0.0 below 0.0


def _scan(
  pooled: jax.Array, budget: int, queries: jax.Array, finished: jax.Array, batch_row: jax.Array
) -> jax.Array:
  """One tile of tokens from one batch row."""
  stride = min(_PAGES_PER_MERGE, pooled.shape[1] // _PAGE)
  pages = jnp.where(finished.max() > budget, -(-finished.max() // _PAGE), 0)

  def merge(step: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    first = step * stride

    def score_page(page: jax.Array, scores: jax.Array) -> jax.Array:
      keys = lax.dynamic_slice(pooled, (batch_row, page * _PAGE, 0), (1, _PAGE, pooled.shape[2]))
      is_finished = page * _PAGE + jnp.arange(_PAGE) < finished[:, None]
      ranked = _ranked(block_scores(queries, read_cache(keys[0])), is_finished)
      return lax.dynamic_update_slice(scores, ranked, (0, budget + (page - first) * _PAGE))

    # The best so far come first, so that they win their ties.
    scores = jnp.pad(best[0], [(0, 0), (0, stride * _PAGE)], constant_values=-2)
    scores = sealed_loop(first, jnp.minimum(first + stride, pages), score_page, scores)
    scores, places = lax.top_k(scores, budget)
    kept = jnp.take_along_axis(best[1], places, axis=1, mode="clip")
    return scores, jnp.where(places < budget, kept, first * _PAGE + places - budget)

  in_order = jnp.broadcast_to(jnp.arange(budget), (_TILE, budget))
  _, ids = sealed_loop(0, -(-pages // stride), merge, (jnp.full(in_order.shape, -2.0), in_order))
  return jnp.where(finished[:, None] > budget, jnp.sort(ids), in_order)
