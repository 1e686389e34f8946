"""Attention from every patch of an image to every other, in XLA. Arrays come as [H, N, D]."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.xla.loops import map_rows, sealed_loop

# Large, since a GPU waits for the host at each turn of a loop.
_QUERIES = 256
_KEYS = 512
_einsum = functools.partial(jnp.einsum, precision="highest")


def in_pages(queries: jax.Array, keys: jax.Array, values: jax.Array, count: jax.Array) -> jax.Array:
  heads, patches, width = queries.shape
  is_real = (jnp.arange(patches) < count)[:, None]
  # A NaN in the padding would survive a weight of zero.
  keys, values = (_padded(jnp.where(is_real, x, 0), _KEYS) for x in (keys, values))
  tiles = _padded(queries, _QUERIES).reshape(heads, -1, _QUERIES, width).swapaxes(0, 1)
  outputs = map_rows(functools.partial(_attend_by_pages, keys, values, count), tiles)
  return outputs.swapaxes(1, 2).reshape(-1, heads, width)[:patches]


def by_queries(
  queries: jax.Array, keys: jax.Array, values: jax.Array, count: jax.Array
) -> jax.Array:
  is_real = jnp.arange(keys.shape[1]) < count
  values = jnp.where(is_real[:, None], values, 0)

  @jax.checkpoint
  def attend(query: jax.Array) -> jax.Array:
    scores = _einsum("HD,HND->HN", query * query.shape[-1] ** -0.5, keys)
    return _einsum("HN,HND->HD", jax.nn.softmax(jnp.where(is_real, scores, -jnp.inf)), values)

  return lax.map(attend, queries.swapaxes(0, 1), batch_size=_QUERIES)


def _padded(x: jax.Array, step: int) -> jax.Array:
  """To two steps at least, or XLA would see that a loop always reads the same one."""
  return jnp.pad(x, [(0, 0), (0, max(-x.shape[1] % step, 2 * step - x.shape[1])), (0, 0)])


def _attend_by_pages(
  keys: jax.Array, values: jax.Array, count: jax.Array, queries: jax.Array
) -> jax.Array:
  """One tile's softmax, accumulated over the keys in order."""

  def attend_page(page: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    peak, mass, total = carry
    first = page * _KEYS
    own_keys, own_values = (lax.dynamic_slice_in_dim(x, first, _KEYS, 1) for x in (keys, values))
    scores = _einsum("HQD,HKD->HQK", queries, own_keys) * queries.shape[-1] ** -0.5
    scores = jnp.where(first + jnp.arange(_KEYS) < count, scores, -jnp.inf)
    new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - new_peak)
    fade = jnp.exp(peak - new_peak)
    mixed = _einsum("HQK,HKD->HQD", weights, own_values)
    return new_peak, fade * mass + weights.sum(-1, keepdims=True), fade * total + mixed

  zeros = jnp.zeros((*queries.shape[:2], 1), jnp.float32)
  start = zeros - jnp.inf, zeros, jnp.zeros_like(queries)
  _, mass, total = sealed_loop(0, -(-count // _KEYS), attend_page, start)
  return total / mass
