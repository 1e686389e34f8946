"""Which drafts to keep, and what to emit in place of the first that is not kept."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from fnx import ops
from fnx.ops.sampling import gumbel, random_bits, uniform
from fnx.speculative.drafters import Proposal
from fnx.speculative.sampler import Drawer

_OWN_STREAM = 2**32 - 1  # apart from the noise that drew the draft


@dataclasses.dataclass(frozen=True)
class Verification:
  """A window of D drafts that the target has scored. Each array has a row for each request."""

  drafts: jax.Array  # [B, D]
  draws: jax.Array  # [B, D], what serial decoding would emit in each draft's place
  proposed: jax.Array  # [B, D, V], the distribution that each draft was drawn from
  target: Callable[[], jax.Array]  # [B, D, V], the target's, after penalties and filters
  positions: jax.Array  # [B, D]
  seeds: jax.Array  # [B, 2]
  backend: ops.Choice = "auto"  # the model's, for `fnx.ops.tokenwise`


class Acceptance(Protocol):
  """A rule that decides which drafts to keep."""

  def __call__(self, verification: Verification) -> jax.Array:
    """The tokens [B, D] to emit. The window ends with the first that is not its draft."""


def accept(
  rule: Acceptance,
  proposal: Proposal,
  drafted: jax.Array,
  logits: jax.Array,
  draws: jax.Array,
  drawer: Drawer,
) -> jax.Array:
  """The draws [B, depth + 1], with the rule's tokens in the places of the `drafted` [B]."""
  drafts = proposal.tokens
  offsets = jnp.arange(drafts.shape[1])
  if not len(offsets):
    return draws

  def target() -> Any:
    return drawer.draw(logits[:, :-1], drafts, with_probabilities=True).probabilities

  proposed: Any = proposal.with_probabilities(logits.shape[2]).probabilities
  places = drawer.position[:, None] + offsets[None], drawer.sampler.seed
  with ops.fallbacks.part("the acceptance rule"):
    tokens = rule(Verification(drafts, draws[:, :-1], proposed, target, *places, drawer.backend))
  tokens = jnp.clip(tokens, 0, logits.shape[2] - 1).astype(jnp.int32)
  return draws.at[:, :-1].set(jnp.where(offsets < drafted[:, None], tokens, draws[:, :-1]))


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
    def bits_for(seed: jax.Array, position: jax.Array) -> jax.Array:
      return random_bits(seed, position, 1 + verification.proposed.shape[2], _OWN_STREAM)

    bits = jax.vmap(jax.vmap(bits_for, (None, 0)))(verification.seeds, verification.positions)
    chances = verification.target(), verification.proposed
    return ops.tokenwise(_judge, verification.drafts, *chances, bits, backend=verification.backend)


def _judge(draft: jax.Array, p: jax.Array, q: jax.Array, bits: jax.Array) -> jax.Array:
  is_kept = uniform(bits[0]) * q[draft] < p[draft]
  excess = jnp.maximum(p - q, 0)
  excess = jnp.where(excess.max() > 0, excess, p)  # p and q differ only by rounding
  return jnp.where(is_kept, draft, jnp.argmax(jnp.log(excess) + gumbel(bits[1:])))
