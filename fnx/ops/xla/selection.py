"""Block selection in XLA. The exact form computes scores in tiles of a fixed shape."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.cache import read_cache
from fnx.ops.selection import block_scores
from fnx.ops.xla.loops import map_rows, sealed_loop

_TILE, PAGE = 4, 256  # tokens and blocks per product
_PAGES_PER_MERGE = 32
_LOWEST = -1e38  # of a finished block
_UNFINISHED = -2e38
_UNSCORED = -3e38


def at_once(
  queries: jax.Array, pooled: jax.Array, positions: jax.Array, block: int, budget: int
) -> jax.Array:
  def best(scores: jax.Array, finished: jax.Array) -> jax.Array:
    scores = jnp.pad(scores, (0, max(0, budget - len(scores))))
    return jnp.sort(lax.top_k(_ranked(scores, jnp.arange(len(scores)) < finished), budget)[1])

  finished = jnp.minimum((positions + 1) // block, pooled.shape[1])
  return jax.vmap(jax.vmap(best))(block_scores(queries, read_cache(pooled)), finished)


def in_pages(
  queries: jax.Array,
  pooled: jax.Array,
  positions: jax.Array,
  block: int,
  budget: int,
  score: Callable[..., jax.Array] = lambda queries, keys, *_: block_scores(queries, keys),
) -> jax.Array:
  """score(queries [T, H, D], keys [N, D], blocks [N], positions [T]) gives a page's [T, N]."""
  batch, tokens = positions.shape
  finished = jnp.minimum((positions + 1) // block, pooled.shape[1])

  def tiled(x: jax.Array) -> jax.Array:
    padding = [(0, 0), (0, -tokens % _TILE)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, padding).reshape(-1, _TILE, *x.shape[2:])

  # The engine's capacities are whole pages, so its caches are not copied here.
  pooled = jnp.pad(pooled, [(0, 0), (0, -pooled.shape[1] % PAGE), (0, 0)])
  batch_rows = jnp.repeat(jnp.arange(batch), -(-tokens // _TILE))
  scan = functools.partial(_scan, pooled, budget, score)
  chosen = map_rows(scan, tiled(queries), tiled(finished), tiled(positions), batch_rows)
  return chosen.reshape(batch, -1, budget)[:, :tokens]


def _ranked(scores: jax.Array, is_finished: jax.Array) -> jax.Array:
  # top_k ranks -0.0 below 0.0, and only some machines tell a subnormal from those.
  scores = jnp.where(jnp.abs(scores) < jnp.finfo(jnp.float32).tiny, 0, scores)
  return jnp.where(is_finished, jnp.where(scores > _LOWEST, scores, _LOWEST), _UNFINISHED)


def _scan(
  pooled: jax.Array,
  budget: int,
  score: Callable[..., jax.Array],
  queries: jax.Array,
  finished: jax.Array,
  positions: jax.Array,
  batch_row: jax.Array,
) -> jax.Array:
  """One tile of tokens from one batch row."""
  stride = min(_PAGES_PER_MERGE, pooled.shape[1] // PAGE)
  pages = jnp.where(finished.max() > budget, -(-finished.max() // PAGE), 0)

  def merge(step: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    first = step * stride

    def score_page(page: jax.Array, scores: jax.Array) -> jax.Array:
      keys = lax.dynamic_slice(pooled, (batch_row, page * PAGE, 0), (1, PAGE, pooled.shape[2]))
      blocks = page * PAGE + jnp.arange(PAGE)
      own = score(queries, read_cache(keys[0]), blocks, positions)
      ranked = _ranked(own, blocks < finished[:, None])
      return lax.dynamic_update_slice(scores, ranked, (0, budget + (page - first) * PAGE))

    # The best so far come first, so that they win their ties.
    scores = jnp.pad(best[0], [(0, 0), (0, stride * PAGE)], constant_values=_UNSCORED)
    scores = sealed_loop(first, jnp.minimum(first + stride, pages), score_page, scores)
    scores, places = lax.top_k(scores, budget)
    kept = jnp.take_along_axis(best[1], places, axis=1, mode="clip")
    return scores, jnp.where(places < budget, kept, first * PAGE + places - budget)

  in_order = jnp.broadcast_to(jnp.arange(budget), (_TILE, budget))
  _, ids = sealed_loop(
    0, -(-pages // stride), merge, (jnp.full(in_order.shape, _UNSCORED), in_order)
  )
  return jnp.where(finished[:, None] > budget, jnp.sort(ids), in_order)
