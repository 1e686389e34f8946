"""Which drafts to keep, and what to emit in place of the first that is not kept."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp

from fnx import ops


@dataclasses.dataclass(frozen=True)
class Verification:
  """A window of D drafts that the target has scored. Each array has a row for each request."""

  drafts: jax.Array  # [B, D]
  draws: jax.Array  # [B, D], what serial decoding would emit in each draft's place
  proposed: jax.Array  # [B, D, V], the distribution that each draft was drawn from
  target: Callable[[], jax.Array]  # [B, D, V], the target's, after penalties and filters
  positions: jax.Array  # [B, D]
  seeds: jax.Array  # [B, 2]


class Acceptance(Protocol):
  def __call__(self, verification: Verification) -> jax.Array:
    """The tokens [B, D] to emit. The window ends with the first that is not its draft."""


@dataclasses.dataclass(frozen=True)
class SameDraw:
  """The default: a draft is kept if it is the target's own draw. So the tokens are serial's."""

  def __call__(self, verification: Verification) -> jax.Array:
    return verification.draws


@dataclasses.dataclass(frozen=True)
class RejectionSampling:
  """Keeps a draft with the chance min(1, p / q), and else draws from what p has more than q.

  Tokens keep the target's distribution p, but they are no longer those of serial decoding, and
  they depend on the drafter and the depth. No rule keeps more drafts from one proposal q.
  """

  def __call__(self, verification: Verification) -> jax.Array:
    positions = verification.positions
    seeds = jnp.repeat(verification.seeds[:, None], positions.shape[1], axis=1)
    chances = verification.target(), verification.proposed
    return ops.tokenwise(_judge, verification.drafts, *chances, seeds, positions, backend="xla")


def _judge(
  draft: jax.Array, p: jax.Array, q: jax.Array, seed: jax.Array, position: jax.Array
) -> jax.Array:
  # Apart from the noise that drew the draft, which `sampling_noise` takes from the unsplit key.
  key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
  for_keeping, for_replacing = jax.random.split(jax.random.fold_in(key, 2**32 - 1))
  is_kept = jax.random.uniform(for_keeping) * q[draft] < p[draft]
  excess = jnp.maximum(p - q, 0)
  excess = jnp.where(excess.max() > 0, excess, p)  # p and q differ only by rounding
  replacement = jax.random.categorical(for_replacing, jnp.log(excess)).astype(jnp.int32)
  return jnp.where(is_kept, draft, replacement)
