"""The pure functions that an engine compiles. What is fixed in a program comes first."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax

from fnx.gain import Noted, Offer, offered_round
from fnx.gain.resting import Backlog
from fnx.model import Gather, ImageTokens, Params
from fnx.model.step import NO_REPLY
from fnx.ops import Backend
from fnx.ops.skeletons import split
from fnx.ple.callback import SourceGather
from fnx.speculative import Context, Cursor, Decoder, Emitted, Sampler
from fnx.speculative.sampler import Drawer

DRAFTER = "drafter"  # where a program finds the drafter's arrays among the parameters
MOST_ROUNDS = 16  # in a call


class Rows(NamedTuple):
  """All that the device holds for a batch, or for one of its rows."""

  context: Context
  cursor: Cursor
  sources: jax.Array  # [B], the number of each row's `RowSource`


class Fed(NamedTuple):
  """A prefill step's tokens [B, T], and what else `forward` is told of them."""

  tokens: Any
  counts: Any
  images: ImageTokens | None = None
  reply_start: Any = np.full(1, NO_REPLY, np.int32)
  replay: Any = None


class Scored(NamedTuple):
  logits: jax.Array  # [B, T, V]
  finite: jax.Array  # [B, T]
  experts: jax.Array | None  # [B, T, layers, K]


class Ran(NamedTuple):
  """The rounds of one call. On a card that is the `last` alone."""

  last: Noted
  each: Any = None  # the same without logits, and with a first axis of `MOST_ROUNDS`
  ran: Any = None  # how many of those


def start_step(decoder: Decoder, batch: int, capacity: int, params: Params) -> Context:
  return _given(decoder, params).start(batch, capacity)


def prefill_step(
  decoder: Decoder,
  gather: SourceGather,
  all_logits: bool,
  params: Params,
  context: Context,
  fed: Fed,
  sources: jax.Array,
) -> tuple[Context, Scored]:
  bound = _given(decoder, params, functools.partial(gather, sources))
  context, logits, trail = bound.prefill(params, context, last_only=not all_logits, **fed._asdict())
  experts = trail.experts if all_logits else None
  return context, Scored(logits, jnp.isfinite(logits).all(-1), experts)


def rounds_step(
  decoder: Decoder,
  gather: SourceGather,
  depth: int,
  params: Params,
  context: Context,
  cursor: Cursor,
  sources: jax.Array,
  offer: Offer | None = None,
  most: Any = 1,
) -> tuple[tuple[Context, Cursor], Ran]:
  """Up to `most` rounds. It stops early once a row ends or parts from lookup's copy."""
  backend = decoder.model.ops.backend

  @backend.joined
  def one_round(params: Params, state: tuple[Context, Cursor], sources: Any, offer: Any) -> Any:
    bound = _given(decoder, params, functools.partial(gather, sources))
    context, cursor, noted = offered_round(bound, params, *state, depth, offer)
    return (context, cursor), noted

  if backend.is_remote:  # where a loop would wait for the host
    state, last = one_round(params, (context, cursor), sources, offer)
    return state, Ran(last)
  traced_once = jax.jit(one_round)

  def goes_on(carry: tuple[Any, Ran]) -> jax.Array:
    (_, latest), (last, _, count) = carry
    is_over = ((cursor.remaining > 0) & (latest.remaining == 0)).any()
    is_over |= offer.is_spent(last.count) if offer else False
    return (count == 0) | ((count < most) & ~is_over)

  def another(carry: tuple[Any, Ran]) -> tuple[Any, Ran]:
    state, (_, each, count) = carry
    state, last = traced_once(params, state, sources, offer)
    each = jax.tree.map(lambda held, x: held.at[count].set(x), each, last.replace(logits=None))
    return state, Ran(last, each, count + 1)

  _, shapes = jax.eval_shape(traced_once, params, (context, cursor), sources, offer)
  each = jax.tree.map(lambda x: jnp.zeros((MOST_ROUNDS, *x.shape), x.dtype), shapes)
  start = Ran(jax.tree.map(jnp.zeros_like, shapes), each.replace(logits=None), jnp.int32(0))
  return lax.while_loop(goes_on, another, ((context, cursor), start))


def catch_up_step(decoder: Decoder, params: Params, memory: Any, backlog: Backlog) -> Any:
  return backlog.shown_to(_given(decoder, params).drafter, params, memory)


def sampled_step(backend: Backend, sampler: Sampler, length: jax.Array, emitted: Emitted) -> Any:
  """The log-probabilities [B, T] of a step's draws. The `sampler` is from before it."""
  drawer = Drawer(sampler, length + 1 - emitted.count, backend)
  logits: Any = emitted.logits
  return drawer.log_probabilities(logits, emitted.tokens)


def _given(decoder: Decoder, params: Params, gather: Gather | None = None) -> Decoder:
  """The arrays of its parts and its drafter become the program's arguments."""
  model = decoder.model.clone(parts=decoder.model.parts.given(params))
  drafter = split(decoder.drafter)[1].filled(params.get(DRAFTER, ()))
  return Decoder(model, gather, drafter, decoder.strategy)


def tower_stage(module: nn.Module, method: str, params: Params, *arguments: Any) -> Any:
  return module.apply({"params": params}, *arguments, method=method)


def write_row(rows: Rows, row: Rows, index: jax.Array) -> Rows:
  """Zeros fill up a row of a smaller capacity, so nothing of the last one stays."""

  def write(array: jax.Array, part: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(array, fitted(part, (1, *array.shape[1:])), index, 0)

  return jax.tree.map(write, rows, row)


def read_row(rows: Rows, index: jax.Array) -> Rows:
  return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, index, 1), rows)


def fitted(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
  """Cut, or padded with zeros, at the end of each axis."""
  padding = [(0, new - old, 0) for old, new in zip(array.shape, shape, strict=True)]
  return lax.pad(array, jnp.zeros((), array.dtype), padding)
