"""The ops that run a caller's own function. No kernel has it, so they are always XLA's loops."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.attention import straight_through
from fnx.ops.gradients import closure_converted, with_gradient_of
from fnx.ops.xla import attention, selection
from fnx.ops.xla.loops import put_row, row, sealed_loop, with_spare

Step = Callable[[Any, Any], Any]  # of a state and a token


def recur(write: Step, read: Step, states: Any, tokens: Any) -> jax.Array:
  """The outputs [B, T, ...] of tokens [B, T, ...] from states [B, ...], which are only read."""
  return _each_sequence(_recur_plainly, _recur, (write, read), states, tokens)


def advance(write: Step, states: Any, tokens: Any, counts: jax.Array) -> Any:
  """The states after each row's first counts [B] tokens."""
  return _each_sequence(_advance_plainly, _advance, (write,), states, tokens, counts)


def _each_sequence(
  plain: Callable[..., Any], exact: Callable[..., Any], steps: tuple[Step, ...], *rows: Any
) -> Any:
  """`rows` begin with the states and the tokens. Each form takes the steps, and then one row."""
  state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows[0])
  token = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), rows[1])
  opened = [closure_converted(step, state, token) for step in steps]

  def run(form: Callable[..., Any], captured: Any, rows: Any) -> Any:
    bound = [functools.partial(step, own) for (step, _), own in zip(opened, captured, strict=True)]
    return lax.map(lambda each: form(*bound, *each), rows)

  forms = functools.partial(run, plain), functools.partial(run, exact)
  return with_gradient_of(*forms, [captured for _, captured in opened], rows)


def _recur(write: Step, read: Step, state: Any, tokens: Any) -> jax.Array:
  count = len(jax.tree.leaves(tokens)[0])
  tokens = jax.tree.map(with_spare, tokens)
  shape = jax.eval_shape(read, state, row(tokens, jnp.int32(0))).shape

  def step(t: jax.Array, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
    state = _written(write, carry[0], tokens, t, t + 1)
    return state, put_row(carry[1], t, read(state, row(tokens, t)).astype(jnp.float32))

  blank = jnp.zeros((max(count, 2), *shape), jnp.float32)
  return sealed_loop(0, count, step, (state, blank))[1][:count]


def _recur_plainly(write: Step, read: Step, state: Any, tokens: Any) -> jax.Array:
  def step(state: Any, token: Any) -> tuple[Any, jax.Array]:
    state = write(state, token)
    return state, read(state, token).astype(jnp.float32)

  return lax.scan(step, state, tokens)[1]


def _advance(write: Step, state: Any, tokens: Any, count: jax.Array) -> Any:
  return _written(write, state, jax.tree.map(with_spare, tokens), 0, count)


def _advance_plainly(write: Step, state: Any, tokens: Any, count: jax.Array) -> Any:
  def step(t: jax.Array, state: Any) -> Any:
    return lax.cond(t < count, write, lambda state, _: state, state, row(tokens, t))

  return lax.fori_loop(0, len(jax.tree.leaves(tokens)[0]), step, state)


def _written(write: Step, state: Any, tokens: Any, start: Any, stop: Any) -> Any:
  """The forward pass and the commit both run this very loop, so they round alike."""
  return sealed_loop(start, stop, lambda t, state: write(state, row(tokens, t)), state)


def select_blocks_by(
  rescore: Callable[..., jax.Array],
  queries: jax.Array,
  pooled: jax.Array,
  positions: jax.Array,
  block: int,
  budget: int,
) -> jax.Array:
  """`select_blocks`, by what rescore(scores [N], blocks [N], position) makes of the scores."""
  queries, pooled = lax.stop_gradient((queries, pooled))
  return selection.in_pages(queries, pooled, positions.astype(jnp.int32), block, budget, rescore)


def write_encoded(cache: Any, slots: jax.Array, encoded: Any) -> Any:
  """`write_cache` for a pytree of caches, which takes its values as they are."""
  rows = jnp.arange(len(slots))[:, None]
  return jax.tree.map(
    lambda held, new: held.at[rows, slots].set(new, mode="drop", unique_indices=True),
    cache,
    encoded,
  )


def attend_to_encoded(
  decode: Callable[[Any], jax.Array],
  queries: jax.Array,
  keys: Any,
  values: Any,
  blocks: jax.Array,
  positions: jax.Array,
  block: int,
  written: tuple[jax.Array, jax.Array],
) -> jax.Array:
  """`sparse_attention`. Only the keys and values that a token reads are decoded."""
  attend = functools.partial(attention.in_pages, block=block, decode=decode)
  arrays = queries, keys, values, blocks, positions
  return straight_through(attend, jax.vmap(jax.vmap(decode)), block, written, *arrays)
