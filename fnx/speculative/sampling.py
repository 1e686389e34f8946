"""Sampling whose noise is a function of (seed, position, token id), by the Gumbel-max trick.

A position's token therefore does not depend on how the position was reached, and a drafter that
uses the same noise agrees with the target as often as their distributions allow.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from fnx import ops
from fnx.errors import check_integer, check_number

# A top-k up to this size spares sorting the whole vocabulary.
_SHORTLIST = 64
_LARGEST_FLOAT = 1e30


class Sampling(struct.PyTreeNode):
  """Settings for each batch row. They are data, so changing them compiles nothing."""

  temperature: Any  # [B]; 0 is greedy
  top_k: Any  # [B]; 0 is off
  top_p: Any  # [B]; 1 is off
  min_p: Any  # [B]; 0 is off
  presence_penalty: Any  # [B]
  seed: Any  # [B, 2], the high and low words

  @classmethod
  def of(
    cls,
    *,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    presence_penalty: float = 0.0,
    seed: int = 0,
  ) -> Self:
    """Checked settings for one row."""
    check_number("temperature", temperature, 0, _LARGEST_FLOAT)
    check_integer("top_k", top_k, 0, 2**31 - 1)
    check_number("top_p", top_p, 0, 1)
    check_number("min_p", min_p, 0, 1)
    check_number("presence_penalty", presence_penalty, -_LARGEST_FLOAT, _LARGEST_FLOAT)
    check_integer("seed", seed, 0, 2**64 - 1)
    return cls(
      temperature=np.array([temperature], np.float32),
      top_k=np.array([top_k], np.int32),
      top_p=np.array([top_p], np.float32),
      min_p=np.array([min_p], np.float32),
      presence_penalty=np.array([presence_penalty], np.float32),
      seed=np.array([divmod(int(seed), 2**32)], np.uint32),
    )


def sampling_noise(seed: jax.Array, position: jax.Array | int, vocab_size: int) -> jax.Array:
  """Gumbel noise [V] for the token at `position`. `seed` is one row of `Sampling.seed`."""
  key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
  with jax.threefry_partitionable(True):  # an id's noise is then the same at any vocabulary size
    return jax.random.gumbel(key, (vocab_size,), jnp.float32, mode="low")


@jax.jit
def sample(
  logits: jax.Array, positions: jax.Array, seen: jax.Array, sampling: Sampling
) -> jax.Array:
  """Draws the tokens [B, T] at `positions` from logits [B, T, V]. `seen` ids are penalised.

  The order is penalty, temperature, top-k, top-p, min-p. Ties go to the lower id.
  """
  return sample_with_confidence(logits, positions, seen, sampling)[0]


@jax.jit
def sample_with_confidence(
  logits: jax.Array, positions: jax.Array, seen: jax.Array, sampling: Sampling
) -> tuple[jax.Array, jax.Array]:
  """Also says how clearly each token won, from 0 to 1: its probability once the noise is added.

  The target adds the same noise, so this predicts agreement better than a plain probability.
  """
  per_token = jax.tree.map(lambda x: jnp.repeat(x[:, None], logits.shape[1], axis=1), sampling)
  return ops.tokenwise(_sample_one, logits, positions, seen, per_token)


def _sample_one(
  logits: jax.Array, position: jax.Array, seen: jax.Array, sampling: Sampling
) -> tuple[jax.Array, jax.Array]:
  logits, is_sampled = (
    jnp.where(seen, logits - sampling.presence_penalty, logits),
    sampling.temperature > 0,
  )

  def add_noise() -> jax.Array:
    scores = (logits - logits.max()) / sampling.temperature
    allowed = _in_nucleus(scores, sampling) & (jnp.exp(scores) >= sampling.min_p)
    return jnp.where(
      allowed, scores + sampling_noise(sampling.seed, position, len(logits)), -jnp.inf
    )

  scores = lax.cond(is_sampled, add_noise, lambda: logits)
  behind = (scores - scores.max()) * jnp.where(is_sampled, sampling.temperature, 1)
  return jnp.argmax(scores).astype(jnp.int32), 1 / jnp.exp(behind).sum()


def _in_nucleus(scores: jax.Array, sampling: Sampling) -> jax.Array:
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
