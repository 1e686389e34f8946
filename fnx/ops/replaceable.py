"""The ops that take a part. A stock part runs in its kernel, and any other through `tokenwise`.

A part that computes what the stock one does therefore gives the stock bits.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from fnx.errors import FnxError
from fnx.ops import fallbacks
from fnx.ops.attention import sparse_attention, straight_through, visible
from fnx.ops.backend import Backend
from fnx.ops.cache import as_cached, cache_dtype, read_cache, write_cache
from fnx.ops.delta import advance_memory, delta_rule
from fnx.ops.parts import (
  Codec,
  DeltaRule,
  Mixer,
  Router,
  Selector,
  Site,
  Token,
  Unencoded,
  indexer_selector,
  shares_of,
  top_k_router,
)
from fnx.ops.selection import block_scores, select_blocks
from fnx.ops.skeletons import Skeleton, split
from fnx.ops.tokenwise import tokenwise
from fnx.ops.xla import selection
from fnx.ops.xla.loops import map_rows

Facts = Mapping[str, Any]  # arrays [B, T], by the fields of `Site` that tell of a token
Routing = tuple[Array, Array]  # the shares and the experts, both [B, T, K]
_MIXER = "a mixer or the state_codec"


def at_sites(
  part: Callable[..., Any], site: Site, facts: Facts, *arrays: Any, backend: Backend
) -> Any:
  """`tokenwise`, for a part whose last argument is its token's site."""

  def of_token(facts: Facts, *arrays: Any) -> Any:
    return part(*arrays, dataclasses.replace(site, **facts))

  return tokenwise(of_token, facts, *arrays, backend=backend)


def route(router: Router, site: Site, facts: Facts, logits: Array, *, backend: Backend) -> Routing:
  """From logits [B, T, E]."""

  def checked(logits: Array, site: Site) -> Routing:
    shares, experts = map(jnp.asarray, router(logits, site))
    if shares.shape != experts.shape or experts.ndim != 1 or experts.dtype.kind not in "iu":
      raise FnxError("a router must return shares [K], and then the experts' integer ids [K]")
    return _in_range(shares.astype(jnp.float32), experts.astype(jnp.int32), len(logits))

  with fallbacks.part("the router"):
    return at_sites(checked, site, {} if router is top_k_router else facts, logits, backend=backend)


def reroute(
  site: Site, logits: Array, routing: Routing, experts: Array, *, backend: Backend
) -> Routing:
  """A token whose `experts` differ from its routing's gets the stock router's shares for them."""

  def of_token(logits: Array, shares: Array, old: Array, new: Array) -> Routing:
    own = shares_of(logits[new], logits, logits.max(), site)
    return _in_range(jnp.where((new == old).all(), shares, own), new, len(logits))

  return tokenwise(of_token, logits, *routing, experts, backend=backend)


def _in_range(shares: Array, experts: Array, count: int) -> Routing:
  """The kernels would read past the experts, so any other id gives NaN."""
  inside = experts.clip(0, count - 1)
  return jnp.where(inside == experts, shares, jnp.nan), inside


def select(
  selector: Selector,
  site: Site,
  queries: Array,
  pooled: Array,
  positions: Array,
  *,
  backend: Backend,
) -> Array:
  """`select_blocks`, by what the selector makes of the indexer's scores."""
  block = site.config.indexer_compress_ratio
  budget = site.config.indexer_budget // block
  if selector is indexer_selector:
    return select_blocks(queries, pooled, positions, block=block, budget=budget, backend=backend)

  def of_token(scores: Array, blocks: Array, position: Array) -> Array:
    new = selector(scores, blocks, position, site)
    return jnp.broadcast_to(new, scores.shape).astype(jnp.float32)

  def rescored(queries: Array, keys: Array, blocks: Array, positions: Array) -> Array:
    scores = _of_rows(block_scores, backend, queries[None], keys[None])[0]
    scores = jnp.where(blocks < (positions[:, None] + 1) // block, scores, 0)  # or they are stale
    blocks = jnp.broadcast_to(blocks, scores.shape)
    return lax.stop_gradient(_of_rows(of_token, backend, scores, blocks, positions))

  queries, pooled = lax.stop_gradient((queries, pooled))
  with fallbacks.part("the selector"):
    return selection.in_pages(queries, pooled, positions.astype(jnp.int32), block, budget, rescored)


def empty_cache(codec: Codec, dtype: Any, *shape: int) -> Any:
  """For keys or values [B, C, heads, D]."""
  stored = cache_dtype(dtype) if codec == Unencoded() else jnp.float32
  held = jax.eval_shape(codec.encode, jax.ShapeDtypeStruct(shape[2:], stored))
  return jax.tree.map(lambda x: jnp.zeros((*shape[:2], *x.shape), x.dtype), held)


def attend(
  codec: Codec, site: Site, state: Any, tokens: Token, blocks: Array, *, backend: Backend
) -> tuple[Array, tuple[Any, Any]]:
  """Adds the tokens [B, T] to a state's keys and values, and attends to their `blocks`."""
  block = site.config.indexer_compress_ratio
  caches = state.keys, state.values
  written = tokens.key, tokens.value
  places = blocks, tokens.position
  if codec == Unencoded():
    write = functools.partial(write_cache, backend=backend)
    keys, values = map(write, caches, [tokens.position] * 2, written)
    attention = functools.partial(sparse_attention, block=block, written=written, backend=backend)
    return attention(tokens.query, keys, values, *places), (keys, values)

  def encoded(cache: Any, new: Array) -> Any:
    """The codec gets what the stock cache would hold."""
    rounded = read_cache(as_cached(lax.stop_gradient(new), state.pooled.dtype))
    slots = jnp.arange(len(new))[:, None], tokens.position
    return jax.tree.map(
      lambda held, codes: held.at[slots].set(codes, mode="drop", unique_indices=True),
      cache,
      tokenwise(codec.encode, rounded, backend=backend),
    )

  with fallbacks.part("the cache_codec"):
    keys, values = map(encoded, caches, written)
    attention = functools.partial(_attend_to_encoded, codec, block, backend)
    decode = jax.vmap(jax.vmap(codec.decode))
    outputs = straight_through(
      attention, decode, block, written, tokens.query, keys, values, *places
    )
  return outputs, (keys, values)


def _attend_to_encoded(
  codec: Codec, block: int, backend: Backend, queries: Array, *arrays: Any
) -> Array:
  """The keys and values that a token reads are decoded into a small cache."""
  *caches, blocks, positions = arrays
  budget = blocks.shape[-1]
  most = min((budget + 1) * block - 1, jax.tree.leaves(caches)[0].shape[1])

  def of_token(query: Array, blocks: Array, position: Array, row: Array) -> Array:
    count, slots = visible(block, blocks, position)
    read = jax.tree.map(lambda x: x.at[row, slots(jnp.arange(most))].get(mode="clip"), caches)
    small = (_of_rows(codec.decode, backend, each).astype(jnp.float32)[None] for each in read)
    places = jnp.arange(budget)[None, None], count[None, None] - 1
    return sparse_attention(query[None, None], *small, *places, block=block, backend=backend)[0, 0]

  rows = lax.broadcasted_iota(jnp.int32, positions.shape, 0)
  each = (x.reshape(-1, *x.shape[2:]) for x in (queries, blocks, positions, rows))
  return map_rows(of_token, *each).reshape(queries.shape)


class Writes(Protocol):
  """What tokens [B, T] would do to a mixer's memory. That is far less than a memory for each."""

  def applied(self, memory: Any, stop: Array, start: Array | int = 0) -> Any:
    """The memory after each row's tokens from start [B] up to stop [B]."""


class _DeltaWrites(struct.PyTreeNode):
  keys: Array
  deltas: Array
  log_decays: Array
  backend: Backend = struct.field(pytree_node=False)  # a commit must round as `recur` did

  def applied(self, memory: Array, stop: Array, start: Array | int = 0) -> Array:
    writes = self.keys, self.deltas, self.log_decays
    return advance_memory(memory, *writes, stop, start, backend=self.backend)


class _TokenWrites(struct.PyTreeNode):
  tokens: Token
  arrays: list[Array]  # the mixer's
  mixer: Skeleton = struct.field(pytree_node=False)
  backend: Backend = struct.field(pytree_node=False)

  def applied(self, memory: Any, stop: Array, start: Array | int = 0) -> Any:
    def step(memory: Any, numbered: tuple[Array, Token]) -> tuple[Any, None]:
      number, token = numbered
      kept = functools.partial(jax.vmap(jnp.where), (start <= number) & (number < stop))
      return jax.tree.map(kept, _of_rows(write, self.backend, memory, token), memory), None

    write = self.mixer.filled(self.arrays).write
    numbers = jnp.arange(self.tokens.key.shape[1])
    with fallbacks.part(_MIXER):
      return lax.scan(step, memory, (numbers, _swapped(self.tokens)))[0]


def empty_memory(mixer: Mixer, site: Site, batch: int, *, backend: Backend) -> Any:
  if mixer == DeltaRule():
    return jnp.zeros((batch, *jax.eval_shape(lambda: mixer.start(site)).shape))
  with fallbacks.part(_MIXER):  # a start may compute too, as when it encodes
    return _of_rows(lambda _: mixer.start(site), backend, jnp.zeros(batch))


def recur(mixer: Mixer, memory: Any, tokens: Token, *, backend: Backend) -> tuple[Array, Writes]:
  """The outputs of tokens [B, T] from a memory [B, ...], which is only read."""
  if mixer == DeltaRule():
    projected: Any = tokens.query, tokens.key, tokens.value, tokens.log_decay, tokens.beta
    outputs, deltas = delta_rule(memory, *projected, backend=backend)
    return outputs, _DeltaWrites(tokens.key, deltas, projected[3], backend)

  def step(memory: Any, token: Token) -> tuple[Any, Array]:
    memory = _of_rows(mixer.write, backend, memory, token)
    return memory, _of_rows(mixer.read, backend, memory, token).astype(jnp.float32)

  with fallbacks.part(_MIXER):
    outputs = _swapped(lax.scan(step, memory, _swapped(tokens))[1])
  return outputs, _TokenWrites(tokens, *split(mixer), backend)


def _of_rows(fn: Callable[..., Any], backend: Backend, *args: Any) -> Any:
  """`tokenwise`, over one leading axis."""
  mapped = tokenwise(fn, *jax.tree.map(lambda x: x[None], args), backend=backend)
  return jax.tree.map(lambda y: y[0], mapped)


def _swapped(tree: Any) -> Any:
  return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
