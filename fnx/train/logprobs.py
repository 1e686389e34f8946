"""Log-probabilities with gradients, in memory that grows with neither depth nor vocabulary."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from fnx.errors import FnxError
from fnx.model import FlashNext, Gather, Params, forward, initial_state, taps

_LOGITS_AT_ONCE = 2**25  # 135 tokens' at the published size


def token_logprobs(
  model: FlashNext, params: Params, tokens: ArrayLike, gather: Gather | None = None
) -> jax.Array:
  """Log-probabilities with gradients, and with the bits of decoding.

  That of each of tokens [B, T] but the first, given those before it: [B, T - 1].

  They have the bits that the engine reports, under `jax.grad` too. Pad short rows at the end, with
  any id. Call it inside `jax.jit`, which drops the logits that are not needed.
  """
  tokens = jnp.asarray(tokens)
  if tokens.ndim != 2 or tokens.shape[1] < 2 or tokens.dtype.kind not in "iu":
    raise FnxError("tokens must be integer ids [batch, length], at least two in a row")
  fed = tokens[:, :-1]
  state = initial_state(model, *fed.shape)
  _, trail = forward(model, params, state, fed, gather, rematerialise=True)
  chosen = chosen_logprobs(model, params, trail.streams[-1], tokens)
  is_known = (tokens[:, 1:] >= 0) & (tokens[:, 1:] < model.config.vocab_size)
  return jnp.where(trail.gathered[:, None] & is_known, chosen, jnp.nan)


def chosen_logprobs(
  model: FlashNext, params: Params, streams: jax.Array, tokens: jax.Array
) -> jax.Array:
  """Of all tokens [B, T + 1] but the first, from the last layer's streams [B, T, S, D]."""

  def of_piece(streams: jax.Array, facts: Any, following: jax.Array) -> jax.Array:
    logits = read_out(model, params, streams, facts)
    return model.ops.log_probabilities(logits, following[..., None])[..., 0]

  return in_pieces(
    of_piece, model.config.vocab_size, streams, facts_of(tokens[:, :-1]), tokens[:, 1:]
  )


def facts_of(tokens: jax.Array) -> dict[str, jax.Array]:
  """What taps are told of sequences [B, T] that begin here."""
  return {"position": lax.broadcasted_iota(jnp.int32, tokens.shape, 1), "token": tokens}


def read_out(model: FlashNext, params: Params, streams: jax.Array, facts: Any) -> jax.Array:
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
