"""Sampling in XLA."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.sampling import LARGEST_LOGIT, OF_EACH_TOKEN, Draws, gumbel, random_bits, steered
from fnx.ops.xla.loops import map_rows

# A top-k up to this size spares sorting the whole vocabulary.
_SHORTLIST = 64


def token_by_token(draws: Draws, with_probabilities: bool) -> Any:
  batch, tokens = draws.positions.shape

  def draw(row: jax.Array, *own: jax.Array) -> Any:
    one = Draws(*own, *(x[row] for x in draws[OF_EACH_TOKEN:]))
    logits = _steered(one)
    return *_sample(logits, one), _probabilities(logits, one) if with_probabilities else None

  flat = (x.reshape(batch * tokens, *x.shape[2:]) for x in draws[:OF_EACH_TOKEN])
  drawn = map_rows(draw, jnp.arange(batch).repeat(tokens), *flat)
  return jax.tree.map(lambda x: x.reshape(batch, tokens, *x.shape[1:]), drawn)


def _steered(one: Draws) -> jax.Array:
  ids = jnp.arange(len(one.logits))
  counts = one.counts + (one.drafts[:, None] == ids[None]).sum(0)
  logits = steered(one.logits, counts, one)
  return jnp.where(one.forced < 0, logits, jnp.where(ids == one.forced, 0, -LARGEST_LOGIT))


def _sample(logits: jax.Array, one: Draws) -> tuple[jax.Array, jax.Array]:
  is_sampled = one.temperature > 0

  def add_noise() -> jax.Array:
    scores, allowed = _filtered(logits, one)
    noise = gumbel(random_bits(one.seed, one.positions, len(logits)))
    return jnp.where(allowed, scores + noise, -jnp.inf)

  scores = lax.cond(is_sampled, add_noise, lambda: logits)
  behind = (scores - scores.max()) * jnp.where(is_sampled, one.temperature, 1)
  return jnp.argmax(scores).astype(jnp.int32), 1 / jnp.exp(behind).sum()


def _probabilities(logits: jax.Array, one: Draws) -> jax.Array:
  def sampled() -> jax.Array:
    scores, allowed = _filtered(logits, one)
    return jax.nn.softmax(jnp.where(allowed, scores, -jnp.inf))

  greedy = jax.nn.one_hot(jnp.argmax(logits), len(logits))
  return lax.cond(one.temperature > 0, sampled, lambda: greedy)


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
