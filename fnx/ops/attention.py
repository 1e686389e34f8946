"""Block selection, and attention over the selected keys.

The exact forms read the cache in pages of a fixed size. How many pages a token reads depends on
its position alone, so neither the capacity nor what lies past the token can change a bit.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.cache import read_cache
from fnx.ops.loops import put_row, sealed_loop, tokenwise

_PAGE = 128
_einsum = functools.partial(jnp.einsum, precision="highest")


def block_scores(queries: jax.Array, pooled: jax.Array) -> jax.Array:
  """Scores pooled keys [..., N, D] for index queries [..., T, H, D], giving [..., T, N]."""
  matches = jax.nn.relu(_einsum("...THD,...ND->...THN", queries, pooled))
  return matches.sum(-2) * queries.shape[-1] ** -0.5


@functools.partial(jax.jit, static_argnames=("block", "budget", "exact"))
def select_blocks(
  queries: jax.Array,
  pooled: jax.Array,
  positions: jax.Array,
  *,
  block: int,
  budget: int,
  exact: bool = True,
) -> jax.Array:
  """Each token's `budget` best finished blocks [B, T, budget], in position order.

  Ties go to the earlier block. A token that sees only n < budget blocks gets 0, 1, 2, ...,
  of which the first n count.
  """
  finished = jnp.minimum((positions + 1) // block, pooled.shape[1])
  pages = -(-pooled.shape[1] // _PAGE)

  def best(scores: jax.Array, finished: jax.Array) -> jax.Array:
    scores = jnp.pad(scores, (0, max(0, budget - len(scores))))
    scores = jnp.where(scores > 0, scores, 0)  # top_k would rank -0.0 below 0.0
    scores = jnp.where(jnp.arange(len(scores)) < finished, scores, -1)
    return jnp.sort(lax.top_k(scores, budget)[1])

  if not exact:
    return tokenwise(best, block_scores(queries, read_cache(pooled)), finished, exact=False)

  def select(query: jax.Array, batch_row: jax.Array, finished: jax.Array) -> jax.Array:
    def score_page(page: jax.Array, scores: jax.Array) -> jax.Array:
      keys = _take(pooled, batch_row, page * _PAGE + jnp.arange(_PAGE))
      return put_row(scores, page, block_scores(query[None], keys)[0])

    blank = jnp.zeros((pages + 1, _PAGE), jnp.float32)
    return best(sealed_loop(0, -(-finished // _PAGE), score_page, blank).ravel(), finished)

  return tokenwise(select, queries, _batch_rows(positions), finished)


@functools.partial(jax.jit, static_argnames=("block", "exact"))
def sparse_attention(
  queries: jax.Array,
  keys: jax.Array,
  values: jax.Array,
  blocks: jax.Array,
  positions: jax.Array,
  *,
  block: int,
  exact: bool = True,
) -> jax.Array:
  """Attends from queries [B, T, H, D] to their `blocks` and to their own open block.

  `keys` and `values` are caches [B, C, key heads, D] that already hold the T tokens.
  """
  grouped = queries.reshape(*positions.shape, keys.shape[2], -1, queries.shape[-1])
  if exact:
    attend = functools.partial(_attend_by_pages, keys, values, block)
    outputs = tokenwise(attend, grouped, blocks, _batch_rows(positions), positions)
  else:
    outputs = _attend_through_mask(keys, values, block, grouped, blocks, positions)
  return outputs.reshape(queries.shape)


def _batch_rows(positions: jax.Array) -> jax.Array:
  return lax.broadcasted_iota(jnp.int32, positions.shape, 0)


def _take(cache: jax.Array, batch_row: jax.Array, slots: jax.Array) -> jax.Array:
  return read_cache(cache.at[batch_row, slots].get(mode="clip"))


def _attend_by_pages(
  keys: jax.Array,
  values: jax.Array,
  block: int,
  query: jax.Array,
  blocks: jax.Array,
  batch_row: jax.Array,
  position: jax.Array,
) -> jax.Array:
  """One token's softmax, accumulated over its selected keys in position order."""
  open_start = (position + 1) // block * block
  in_blocks = jnp.minimum(open_start, len(blocks) * block)
  count = in_blocks + position + 1 - open_start
  page_size = min(_PAGE, (len(blocks) + 1) * block)

  def attend_page(page: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    peak, mass, total = carry
    n = page * page_size + jnp.arange(page_size)
    slots = jnp.where(
      n < in_blocks, blocks[n // block] * block + n % block, open_start + n - in_blocks
    )
    slots = jnp.minimum(slots, position)  # a stale NaN would survive a weight of zero
    scores = _einsum("GHD,NGD->GHN", query, _take(keys, batch_row, slots))
    scores = jnp.where(n < count, scores * query.shape[-1] ** -0.5, -jnp.inf)
    new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
    weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
    mixed = _einsum("GHN,NGD->GHD", weights, _take(values, batch_row, slots))
    return new_peak, fade * mass + weights.sum(-1, keepdims=True), fade * total + mixed

  zeros = jnp.zeros((*query.shape[:2], 1), jnp.float32)
  start = (zeros - jnp.inf, zeros, jnp.zeros_like(query))
  _, mass, total = sealed_loop(0, -(-count // page_size), attend_page, start)
  return total / mass


def _attend_through_mask(
  keys: jax.Array,
  values: jax.Array,
  block: int,
  queries: jax.Array,
  blocks: jax.Array,
  positions: jax.Array,
) -> jax.Array:
  """Scores the whole cache. On short training windows that beats a gather and its gradient."""
  slots, position = jnp.arange(keys.shape[1]), positions[..., None]
  chosen = (blocks[..., None] == jnp.arange(-(-len(slots) // block))).any(-2)[..., slots // block]
  visible = (slots <= position) & (chosen | (slots >= (position + 1) // block * block))
  written = (slots <= positions[:, -1:])[..., None, None]
  scores = _einsum("BTGHD,BCGD->BGHTC", queries * queries.shape[-1] ** -0.5, read_cache(keys))
  weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
  return _einsum("BGHTC,BCGD->BTGHD", weights, jnp.where(written, read_cache(values), 0))
