"""The ops that run a caller's own function. They are loops around `tokenwise` and the other ops.

So a function that computes what the stock op does gives the stock bits. `how` is `exact` and
`backend`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnx.ops.attention import sparse_attention, straight_through, visible
from fnx.ops.selection import block_scores
from fnx.ops.tokenwise import tokenwise
from fnx.ops.xla import selection
from fnx.ops.xla.loops import map_rows

Step = Callable[[Any, Any], Any]  # of a state and a token


def recur(write: Step, read: Step, states: Any, tokens: Any, **how: Any) -> Array:
  """The outputs [B, T, ...] of tokens [B, T, ...] from states [B, ...], which are only read."""

  def step(states: Any, token: Any) -> tuple[Any, Array]:
    states = _of_rows(write, states, token, **how)
    return states, _of_rows(read, states, token, **how).astype(jnp.float32)

  return _swapped(lax.scan(step, states, _swapped(tokens))[1])


def advance(write: Step, states: Any, tokens: Any, counts: Array, **how: Any) -> Any:
  """The states after each row's first counts [B] tokens."""

  def step(states: Any, numbered: tuple[Array, Any]) -> tuple[Any, None]:
    number, token = numbered
    kept = functools.partial(jax.vmap(jnp.where), number < counts)
    return jax.tree.map(kept, _of_rows(write, states, token, **how), states), None

  numbers = jnp.arange(jax.tree.leaves(tokens)[0].shape[1])
  return lax.scan(step, states, (numbers, _swapped(tokens)))[0]


def select_blocks_by(
  rescore: Callable[..., Array],
  queries: Array,
  pooled: Array,
  positions: Array,
  block: int,
  budget: int,
  **how: Any,
) -> Array:
  """`select_blocks`, by what rescore(scores [N], blocks [N], position) makes of the scores."""

  def rescored(queries: Array, keys: Array, blocks: Array, positions: Array) -> Array:
    scores = _of_rows(block_scores, queries[None], keys[None], **how)[0]
    scores = jnp.where(blocks < (positions[:, None] + 1) // block, scores, 0)  # or they are stale
    blocks = jnp.broadcast_to(blocks, scores.shape)
    return lax.stop_gradient(_of_rows(rescore, scores, blocks, positions, **how))

  queries, pooled = lax.stop_gradient((queries, pooled))
  return selection.in_pages(queries, pooled, positions.astype(jnp.int32), block, budget, rescored)


def write_encoded(cache: Any, slots: Array, encoded: Any) -> Any:
  """`write_cache` for a pytree of caches, which takes its values as they are."""
  rows = jnp.arange(len(slots))[:, None]
  return jax.tree.map(
    lambda held, new: held.at[rows, slots].set(new, mode="drop", unique_indices=True),
    cache,
    encoded,
  )


def attend_to_encoded(
  decode: Callable[[Any], Array],
  queries: Array,
  keys: Any,
  values: Any,
  blocks: Array,
  positions: Array,
  block: int,
  written: tuple[Array, Array],
  **how: Any,
) -> Array:
  """`sparse_attention`. The keys and values that a token reads are decoded into a small cache."""
  budget = blocks.shape[-1]
  most = min((budget + 1) * block - 1, jax.tree.leaves(keys)[0].shape[1])

  def attend(caches: Any, query: Array, blocks: Array, position: Array, row: Array) -> Array:
    count, slots = visible(block, blocks, position)
    read = jax.tree.map(lambda x: x.at[row, slots(jnp.arange(most))].get(mode="clip"), caches)
    small = (_of_rows(decode, each, **how).astype(jnp.float32)[None] for each in read)
    places = jnp.arange(budget)[None, None], count[None, None] - 1
    return sparse_attention(query[None, None], *small, *places, block=block, **how)[0, 0]

  def attend_all(queries: Array, keys: Any, values: Any, blocks: Array, positions: Array) -> Array:
    rows = lax.broadcasted_iota(jnp.int32, positions.shape, 0)
    each = (x.reshape(-1, *x.shape[2:]) for x in (queries, blocks, positions, rows))
    return map_rows(functools.partial(attend, (keys, values)), *each).reshape(queries.shape)

  arrays = queries, keys, values, blocks, positions
  return straight_through(attend_all, jax.vmap(jax.vmap(decode)), block, written, *arrays)


def _of_rows(fn: Callable[..., Any], *args: Any, **how: Any) -> Any:
  """`tokenwise`, over one leading axis."""
  mapped = tokenwise(fn, *jax.tree.map(lambda x: x[None], args), **how)
  return jax.tree.map(lambda y: y[0], mapped)


def _swapped(tree: Any) -> Any:
  return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
