"""Sampling in XLA."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.sampling import sampling_noise
from fnx.ops.xla.loops import map_rows

# A top-k up to this size spares sorting the whole vocabulary.
_SHORTLIST = 64


def token_by_token(
  logits: jax.Array, positions: jax.Array, seen: jax.Array, sampling: Any
) -> tuple[jax.Array, jax.Array]:
  flat = (x.reshape(positions.size, *x.shape[2:]) for x in (logits, positions, seen))
  per_token = jax.tree.map(lambda x: jnp.repeat(x, logits.shape[1], axis=0), sampling)
  tokens, confidences = map_rows(_sample_one, *flat, per_token)
  return tokens.reshape(positions.shape), confidences.reshape(positions.shape)


def _sample_one(
  logits: jax.Array, position: jax.Array, seen: jax.Array, sampling: Any
) -> tuple[jax.Array, jax.Array]:
  logits = jnp.where(seen, logits - sampling.presence_penalty, logits)
  is_sampled = sampling.temperature > 0

  def add_noise() -> jax.Array:
    scores, allowed = _filtered(logits, sampling)
    return jnp.where(
      allowed, scores + sampling_noise(sampling.seed, position, len(logits)), -jnp.inf
    )

  scores = lax.cond(is_sampled, add_noise, lambda: logits)
  behind = (scores - scores.max()) * jnp.where(is_sampled, sampling.temperature, 1)
  return jnp.argmax(scores).astype(jnp.int32), 1 / jnp.exp(behind).sum()


def distributions(logits: jax.Array, seen: jax.Array, sampling: Any) -> jax.Array:
  """The probabilities [B, T, V] with which a draw picks each id."""

  def of_one(logits: jax.Array, seen: jax.Array, sampling: Any) -> jax.Array:
    logits = jnp.where(seen, logits - sampling.presence_penalty, logits)

    def sampled() -> jax.Array:
      scores, allowed = _filtered(logits, sampling)
      return jax.nn.softmax(jnp.where(allowed, scores, -jnp.inf))

    greedy = jax.nn.one_hot(jnp.argmax(logits), len(logits))
    return lax.cond(sampling.temperature > 0, sampled, lambda: greedy)

  flat = (x.reshape(-1, logits.shape[2]) for x in (logits, seen))
  per_token = jax.tree.map(lambda x: jnp.repeat(x, logits.shape[1], axis=0), sampling)
  return map_rows(of_one, *flat, per_token).reshape(logits.shape)


def _filtered(logits: jax.Array, sampling: Any) -> tuple[jax.Array, jax.Array]:
  """The scores at the temperature, and which ids pass the filters."""
  scores = (logits - logits.max()) / sampling.temperature
  return scores, _in_nucleus(scores, sampling) & (jnp.exp(scores) >= sampling.min_p)


def _in_nucleus(scores: jax.Array, sampling: Any) -> jax.Array:
  """Which ids pass top-k and then top-p. The best always does."""
  size = len(scores)
  top_k = jnp.where(sampling.top_k > 0, sampling.top_k, size)

  def among_best(count: int) -> jax.Array:
    best, ids = lax.top_k(scores, count)
    rank = jnp.arange(count)
    mass = jnp.cumsum(jnp.where(rank < top_k, jnp.exp(best), 0))
    ahead = jnp.concatenate([jnp.zeros(1, mass.dtype), mass[:-1]])
    needed = (rank == 0) | (ahead < sampling.top_p * mass[-1]) | (sampling.top_p >= 1)
    return jnp.zeros(size, bool).at[ids].set(needed & (rank < top_k))

  unfiltered = (top_k >= size) & (sampling.top_p >= 1)
  branches = (
    lambda: jnp.ones(size, bool),
    lambda: among_best(min(_SHORTLIST, size)),
    lambda: among_best(size),
  )
  return lax.switch(jnp.where(unfiltered, 0, jnp.where(top_k <= _SHORTLIST, 1, 2)), branches)
