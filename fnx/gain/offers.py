"""Rounds that verify only what the host has found to be worth it.

A drafter around the real one does that, so `Decoder.round` knows nothing of it.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fnx.model import Params, Trail
from fnx.speculative import Context, Cursor, Decoder, DraftRequest, Emitted, Proposal
from fnx.speculative.drafters import BLANK, NoDrafter

GRADES = 16  # of confidence, each with a chance of its own
COPIED = 64  # tokens that lookup gives ahead


class Offer(struct.PyTreeNode):
  """Data for a call's rounds. A draft *survives* if it and all before it are accepted."""

  limit: Any  # [B], the most drafts to take from the drafter
  chances: Any  # [GRADES], that a draft of each confidence holds if those before it do
  least_to_verify: Any  # the chance of surviving that repays a draft's column
  least_to_go_on: Any  # that which repays asking the drafter for another
  copied: Any  # [B, COPIED], lookup's guess of what comes next
  copied_at: Any  # [B], the position of its first token
  copied_limit: Any  # [B], the most of it to verify in a round

  @classmethod
  def of_nothing(cls, batch: int) -> Self:
    limit, copied_at, copied_limit = np.zeros((3, batch), np.int32)
    chances = np.zeros(GRADES, np.float32)
    copied = np.zeros((batch, COPIED), np.int32)
    return cls(limit, chances, np.float32(0), np.float32(0), copied, copied_at, copied_limit)

  def survivals(self, confidence: jax.Array) -> jax.Array:
    """Of the drafts with this confidence [B, depth]."""
    chances = jnp.where(confidence > 0, jnp.asarray(self.chances)[grade_of(confidence)], 0)
    return jnp.cumprod(chances, axis=1)

  def with_copies(
    self, position: jax.Array, drafts: jax.Array, drafted: jax.Array
  ) -> tuple[jax.Array, jax.Array]:
    """Puts lookup's in the place of some rows' drafts [B, depth], which begin at position [B]."""
    places = (position - self.copied_at)[:, None] + jnp.arange(drafts.shape[1])
    copies = jnp.take_along_axis(self.copied, places, axis=1, mode="clip")
    is_copying = self.copied_limit > 0
    drafts = jnp.where(is_copying[:, None], copies, drafts)
    return drafts, jnp.where(is_copying, self.copied_limit, drafted)

  def is_spent(self, count: jax.Array) -> jax.Array:
    """Whether a round that emitted count [B] tokens has parted from a copy."""
    return ((self.copied_limit > 0) & (count <= self.copied_limit)).any()


class Noted(Emitted):
  """With what the host learns from."""

  proposal: Proposal | None = None  # the drafter's, whether or not it was verified
  streams: jax.Array | None = None  # [B, T, S, D], the trunk's in a round that had no drafter


def offered_round(
  decoder: Decoder, params: Params, context: Context, cursor: Cursor, depth: int, offer: Any
) -> tuple[Context, Cursor, Noted]:
  """`Decoder.round`. Without an `Offer`, each row verifies the depth that its cursor names."""
  drafter: Any = _Offering(decoder.drafter or NoDrafter(), offer, context.state.length + 1)
  decoder = dataclasses.replace(decoder, drafter=drafter)
  context = context.replace(memory=_Notes(context.memory))
  before = cursor.replace(depth=depth) if offer else cursor
  context, after, emitted = decoder.round(params, context, before, depth)
  notes = context.memory
  noted = Noted(**vars(emitted), proposal=notes.proposal, streams=notes.streams)
  return context.replace(memory=notes.inner), after.replace(depth=cursor.depth), noted


class _Notes(NamedTuple):
  """The memory of an `_Offering`: the inner drafter's, and what goes into `Noted`."""

  inner: Any
  proposal: Proposal | None = None
  streams: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class _Offering:
  inner: Any
  offer: Offer | None
  position: jax.Array  # [B], of the first draft

  def propose(self, params: Params, memory: _Notes, request: DraftRequest) -> tuple[Proposal, Any]:
    if not (offer := self.offer):
      proposal, inner = self.inner.propose(params, memory.inner, request)
      return proposal, _Notes(inner)
    request = dataclasses.replace(request, limit=jnp.minimum(request.limit, offer.limit))
    request = ChoosyRequest(**vars(request), offer=offer)
    proposal, inner = self.inner.propose(params, memory.inner, request)
    drafted = request.usable(proposal.confidence)
    drafts, drafted = offer.with_copies(self.position, proposal.tokens, drafted)
    is_verified = jnp.arange(request.depth)[None] < drafted[:, None]
    offered = Proposal(jnp.where(is_verified, drafts, BLANK), is_verified)
    return offered, _Notes(inner, proposal.replace(probabilities=None))

  def observe(
    self, params: Params, memory: _Notes, tokens: jax.Array, trail: Trail, kept: jax.Array
  ) -> Any:
    inner = self.inner.observe(params, memory.inner, tokens, trail, kept)
    streams = trail.streams[-1] if isinstance(self.inner, NoDrafter) else None
    return memory._replace(inner=inner, streams=streams)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChoosyRequest(DraftRequest):
  """It can use only the drafts that are likely to pay."""

  offer: Offer

  def usable(self, confidence: jax.Array) -> jax.Array:
    return super().usable(self.offer.survivals(confidence) > self.offer.least_to_verify)

  def wants_more(self, confidence: jax.Array, made: jax.Array) -> jax.Array:
    leads_on = super().usable(self.offer.survivals(confidence) > self.offer.least_to_go_on)
    return ((leads_on == made) & (made < self.limit)).any()


def grade_of(confidence: Any) -> Any:
  return (confidence * GRADES).clip(0, GRADES - 1).astype(np.int32)
