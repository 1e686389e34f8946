"""Attention in XLA. The exact form reads the cache in pages of a fixed size."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.attention import visible
from fnx.ops.cache import read_cache
from fnx.ops.xla.loops import map_rows, sealed_loop

_PAGE = 128
_MASKED_CAPACITY = 512
_GATHERED_TOKENS = 8
_einsum = functools.partial(jnp.einsum, precision="highest")


def in_pages(
  queries: jax.Array,
  keys: jax.Array,
  values: jax.Array,
  blocks: jax.Array,
  positions: jax.Array,
  block: int,
) -> jax.Array:
  attend = functools.partial(_attend_by_pages, keys, values, block)
  tokens = _by_token(_by_key_head(queries, keys.shape[2]), blocks, positions)
  return map_rows(attend, *tokens).reshape(queries.shape)


def at_once(
  queries: jax.Array,
  keys: jax.Array,
  values: jax.Array,
  blocks: jax.Array,
  positions: jax.Array,
  block: int,
) -> jax.Array:
  grouped = _by_key_head(queries, keys.shape[2])
  if keys.shape[1] <= max(_MASKED_CAPACITY, blocks.shape[-1] * block):
    outputs = _attend_through_mask(keys, values, block, grouped, blocks, positions)
  else:
    # The backward pass gathers again, or it would keep every token's own copy of its keys.
    attend = jax.checkpoint(functools.partial(_attend_at_once, keys, values, block))
    tokens = _by_token(grouped, blocks, positions)
    outputs = lax.map(lambda token: attend(*token), tokens, batch_size=_GATHERED_TOKENS)
  return outputs.reshape(queries.shape)


def _by_key_head(queries: jax.Array, key_heads: int) -> jax.Array:
  return queries.reshape(*queries.shape[:2], key_heads, -1, queries.shape[-1])


def _by_token(queries: jax.Array, blocks: jax.Array, positions: jax.Array) -> list[jax.Array]:
  """Each token's query, blocks, batch row and position."""
  batch_rows = lax.broadcasted_iota(jnp.int32, positions.shape, 0)
  return [x.reshape(-1, *x.shape[2:]) for x in (queries, blocks, batch_rows, positions)]


def _take(cache: jax.Array, batch_row: jax.Array, slots: jax.Array) -> jax.Array:
  return read_cache(cache.at[batch_row, slots].get(mode="clip"))


def _attend_at_once(
  keys: jax.Array,
  values: jax.Array,
  block: int,
  query: jax.Array,
  *place: jax.Array,
) -> jax.Array:
  blocks, batch_row, position = place
  count, slots = visible(block, blocks, position)
  n = jnp.arange((len(blocks) + 1) * block - 1)
  scores = _einsum(
    "GHD,NGD->GHN", query * query.shape[-1] ** -0.5, _take(keys, batch_row, slots(n))
  )
  weights = jax.nn.softmax(jnp.where(n < count, scores, -jnp.inf))
  return _einsum("GHN,NGD->GHD", weights, _take(values, batch_row, slots(n)))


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
  count, slots_of = visible(block, blocks, position)
  page_size = min(_PAGE, (len(blocks) + 1) * block)

  def attend_page(page: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    peak, mass, total = carry
    n = page * page_size + jnp.arange(page_size)
    slots = slots_of(n)
    scores = _einsum("GHD,NGD->GHN", query, _take(keys, batch_row, slots))
    scores = jnp.where(n < count, scores * query.shape[-1] ** -0.5, -jnp.inf)
    new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - new_peak)
    fade = jnp.exp(peak - new_peak)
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
  slots = jnp.arange(keys.shape[1])
  position = positions[..., None]
  chosen = (blocks[..., None] == jnp.arange(-(-len(slots) // block))).any(-2)[..., slots // block]
  is_seen = (slots <= position) & (chosen | (slots >= (position + 1) // block * block))
  written = (slots <= positions[:, -1:])[..., None, None]
  keys, values = (jnp.where(written, read_cache(cache), 0) for cache in (keys, values))
  scores = _einsum("BTGHD,BCGD->BGHTC", queries * queries.shape[-1] ** -0.5, keys)
  weights = jax.nn.softmax(jnp.where(is_seen[:, None, None], scores, -jnp.inf))
  return _einsum("BGHTC,BCGD->BTGHD", weights, values)
