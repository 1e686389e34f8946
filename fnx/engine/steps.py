"""The pure functions that an engine compiles. What is fixed in a program comes first."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

from fnx.model import FlashNext, Gather, ImageTokens, Params, State, Trail, commit, forward
from fnx.ops import Backend
from fnx.ops.skeletons import split
from fnx.ple.callback import SourceGather
from fnx.speculative import Context, Cursor, Decoder, Emitted, Sampler
from fnx.speculative.offers import Offer
from fnx.speculative.sampler import Drawer

DRAFTER = "drafter"  # where a program finds the drafter's arrays among the parameters
MOST_ROUNDS = 16  # in a call


class Rows(NamedTuple):
  """All that the device holds for a batch, or for one of its rows."""

  context: Context
  cursor: Cursor
  sources: jax.Array  # [B], the number of each row's `RowSource`


class Ran(NamedTuple):
  """The rounds of one call. On a card that is the `last` alone."""

  last: Emitted
  each: Any  # the same without logits, and with a first axis of `MOST_ROUNDS`
  ran: Any  # how many of those


class Scored(NamedTuple):
  logits: jax.Array  # [B, T, V]
  finite: jax.Array  # [B, T]
  experts: jax.Array | None  # [B, T, layers, K]

  @classmethod
  def of(cls, logits: jax.Array, experts: jax.Array | None) -> "Scored":
    return cls(logits, jnp.isfinite(logits).all(-1), experts)


def start_step(decoder: Decoder, batch: int, capacity: int, params: Params) -> Context:
  return _given(decoder, params).start(batch, capacity)


def prefill_step(
  decoder: Decoder,
  gather: SourceGather,
  all_logits: bool,
  params: Params,
  context: Context,
  tokens: jax.Array,
  counts: jax.Array,
  sources: jax.Array,
  images: ImageTokens | None = None,
) -> tuple[Context, Scored]:
  bound = _given(decoder, params, functools.partial(gather, sources))
  context, logits, trail = bound.prefill(params, context, tokens, counts, images, not all_logits)
  return context, Scored.of(logits, trail.experts if all_logits else None)


def round_step(
  decoder: Decoder,
  gather: SourceGather,
  depth: int,
  params: Params,
  context: Context,
  cursor: Cursor,
  sources: jax.Array,
  offer: Offer | None = None,
) -> tuple[Context, Cursor, Emitted]:
  def run(params: Params, context: Context, cursor: Cursor, sources: jax.Array, offer: Any) -> Any:
    bound = _given(decoder, params, functools.partial(gather, sources))
    return bound.round(params, context, cursor, depth, offer)

  return decoder.model.ops.backend.joined(run)(params, context, cursor, sources, offer)


def rounds_step(
  decoder: Decoder,
  gather: SourceGather,
  depth: int,
  params: Params,
  context: Context,
  cursor: Cursor,
  sources: jax.Array,
  offer: Offer | None,
  most: jax.Array,
) -> tuple[Context, Cursor, Ran]:
  """Up to `most` rounds. It stops early once a row ends or parts from lookup's copy."""
  step = functools.partial(round_step, decoder, gather, depth)
  if decoder.model.ops.backend.is_remote:  # where a loop would wait for the host
    context, cursor, last = step(params, context, cursor, sources, offer)
    return context, cursor, Ran(last, None, None)
  traced_once = jax.jit(step)
  was_running = cursor.remaining > 0

  def goes_on(carry: tuple[Context, Cursor, Ran]) -> jax.Array:
    _, cursor, (last, _, count) = carry
    is_over = (was_running & (cursor.remaining == 0)).any()
    is_over |= offer.is_spent(last.count) if offer else False
    return (count == 0) | ((count < most) & ~is_over)

  def another(carry: tuple[Context, Cursor, Ran]) -> tuple[Context, Cursor, Ran]:
    context, cursor, (_, each, count) = carry
    context, cursor, last = traced_once(params, context, cursor, sources, offer)
    each = jax.tree.map(lambda held, x: held.at[count].set(x), each, last.replace(logits=None))
    return context, cursor, Ran(last, each, count + 1)

  shapes = jax.eval_shape(traced_once, params, context, cursor, sources, offer)[2]
  last = jax.tree.map(jnp.zeros_like, shapes)
  each = jax.tree.map(lambda x: jnp.zeros((MOST_ROUNDS, *x.shape), x.dtype), shapes)
  start = Ran(last, each.replace(logits=None), jnp.int32(0))
  return lax.while_loop(goes_on, another, (context, cursor, start))


def catch_up_step(
  decoder: Decoder, params: Params, memory: Any, tokens: Any, streams: Any, counts: Any
) -> Any:
  head: Any = _given(decoder, params).drafter
  unread: Any = None  # the head needs only the streams
  return head.observe(params, memory, tokens, Trail(unread, (), (streams,), unread, unread), counts)


def score_step(
  model: FlashNext,
  gather: SourceGather,
  params: Params,
  state: State,
  tokens: jax.Array,
  counts: jax.Array,
  sources: jax.Array,
  images: ImageTokens | None,
  reply_start: jax.Array,
  replay: jax.Array | None,
) -> tuple[State, Scored]:
  bound = functools.partial(gather, sources)
  known: dict[str, Any] = {"images": images, "reply_start": reply_start, "replay": replay}
  logits, trail = forward(model, params, state, tokens, bound, counts=counts, **known)
  return commit(state, trail, counts), Scored.of(logits, trail.experts)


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
