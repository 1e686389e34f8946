"""Log-probabilities with gradients, in memory that grows with neither depth nor vocabulary."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from fnx.errors import FnxError
from fnx.model import FlashNext, Gather, Params, Trail, forward, initial_state, taps
from fnx.model.step import NO_REPLY, facts_of, per_row
from fnx.speculative import Sampler
from fnx.train import sampled

_LOGITS_AT_ONCE = 2**25  # 135 tokens' at the published size


def token_logprobs(
  model: FlashNext,
  params: Params,
  tokens: ArrayLike,
  gather: Gather | None = None,
  *,
  reply_start: ArrayLike | None = None,
  replay: ArrayLike | None = None,
  **sampling: Any,
) -> jax.Array:
  """Log-probabilities with gradients, and with the bits of decoding.

  That of each of tokens [B, T] but the first, given those before it: [B, T - 1].

  They have the bits that the engine reports, under `jax.grad` too. Pad short rows at the end, with
  any id. Call it inside `jax.jit`, which drops the logits that are not needed.

  `reply_start` [B] is the index of each reply's first token, for parts and penalties. `replay`
  [B, T - 1, layers, K] has recorded `experts`, to run in place of the router's choice. With a
  result's `sampling` as keywords, they are its `sampled_logprobs`: -inf for an id filtered out.
  """
  tokens = jnp.asarray(tokens)
  if tokens.ndim != 2 or tokens.shape[1] < 2 or tokens.dtype.kind not in "iu":
    raise FnxError("tokens must be integer ids [batch, length], at least two in a row")
  starts = per_row("reply_start", NO_REPLY if reply_start is None else reply_start, len(tokens))
  sampler = sampled.sampler_for(model.config, sampling, knows_reply=reply_start is not None)
  fed = tokens[:, :-1]
  state = initial_state(model, *fed.shape)
  known: dict[str, Any] = {"reply_start": starts, "replay": replay}
  _, trail = forward(model, params, state, fed, gather, rematerialise=True, **known)
  chosen = chosen_logprobs(model, params, trail, tokens, sampler)
  is_known = (tokens[:, 1:] >= 0) & (tokens[:, 1:] < model.config.vocab_size)
  return jnp.where(trail.gathered[:, None] & is_known, chosen, jnp.nan)


def chosen_logprobs(
  model: FlashNext, params: Params, trail: Trail, tokens: jax.Array, sampler: Sampler | None = None
) -> jax.Array:
  """Of all tokens [B, T + 1] but the first, from the trail of all but the last."""

  def of_piece(streams: jax.Array, facts: Any, following: jax.Array, rows: jax.Array) -> jax.Array:
    logits = read_out(model, params, streams, facts)
    if sampler is None:
      return model.ops.log_probabilities(logits, following[..., None])[..., 0]
    texts = tokens[rows.ravel()], trail.reply_start[rows.ravel()], facts["position"].ravel()
    draws = sampled.draws(sampler, logits.reshape(rows.size, -1), *texts)
    return model.ops.sampled_log_probabilities(draws, following.reshape(-1, 1)).reshape(rows.shape)

  following = tokens[:, 1:]
  rows = lax.broadcasted_iota(jnp.int32, following.shape, 0)
  facts = facts_from_the_start(tokens[:, :-1], trail)
  return in_pieces(of_piece, model.config.vocab_size, trail.streams[-1], facts, following, rows)


def facts_from_the_start(tokens: jax.Array, trail: Trail) -> dict[str, jax.Array]:
  """What taps are told of sequences [B, T] that begin with this trail."""
  return facts_of(tokens, lax.broadcasted_iota(jnp.int32, tokens.shape, 1), trail.reply_start)


def read_out(model: FlashNext, params: Params, streams: jax.Array, facts: Any = None) -> jax.Array:
  """Only taps need the `facts`."""
  with taps.installed(model.parts, lambda _: facts):
    return model.bind({"params": params}).read_out(streams)


def in_pieces(per_token: Callable[..., jax.Array], vocabulary: int, *arrays: Any) -> jax.Array:
  """per_token(*arrays) [B, T], with only a piece of the logits held, in the backward pass too.

  A piece is some tokens' whole rows. A softmax needs all of its row at once.
  """
  batch, width = arrays[0].shape[:2]
  count = -(-batch * width * vocabulary // _LOGITS_AT_ONCE)
  if count == 1:
    return per_token(*arrays)
  size = -(-batch * width // count)

  def pieces(array: jax.Array) -> jax.Array:
    rows = array.reshape(batch * width, *array.shape[2:])
    rows = jnp.pad(rows, [(0, count * size - len(rows))] + [(0, 0)] * (rows.ndim - 1))
    return rows.reshape(count, 1, size, *array.shape[2:])

  results = lax.map(lambda each: jax.checkpoint(per_token)(*each), jax.tree.map(pieces, arrays))
  return results.ravel()[: batch * width].reshape(batch, width)
