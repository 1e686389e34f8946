"""Decoding as pure steps: feed a prompt, then draft, verify and accept in rounds."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fnx import ops
from fnx.model import (
  FlashNext,
  Gather,
  ImageTokens,
  Params,
  State,
  Trail,
  commit,
  forward,
  initial_state,
)
from fnx.ops.sampling import Drawn
from fnx.speculative.acceptance import Acceptance, Verification
from fnx.speculative.drafters import Drafter, DraftRequest, Proposal
from fnx.speculative.sampling import Sampling
from fnx.speculative.steering import Steering
from fnx.speculative.strategies import Strategy, TrailCommit, Verified


class Context(struct.PyTreeNode):
  """All that follows from the tokens so far, and so all that a prefix checkpoint must hold."""

  state: State
  memory: Any  # the drafter's
  logits: jax.Array  # [B, V], after the state's last token


class Cursor(struct.PyTreeNode):
  """What each row's request asks for, and how far it has come."""

  sampling: Sampling
  stops: Any  # [B, V], a mask
  remaining: Any  # [B], tokens that may still be emitted; 0 once a row has finished
  depth: Any  # [B], the most drafts to verify in a round
  min_confidence: Any  # [B], a draft with no better chance than this is not verified
  token: Any  # [B], the latest emitted; the state does not hold it yet
  steering: Steering

  @classmethod
  def of(
    cls,
    sampling: Sampling,
    stops: np.ndarray,
    max_tokens: int,
    depth: int,
    min_confidence: float = 0.0,
  ) -> Self:
    """One row that has emitted nothing. `stops` is a mask [V]."""
    return cls(
      sampling=sampling,
      stops=stops[None],
      remaining=np.array([max_tokens], np.int32),
      depth=np.array([depth], np.int32),
      min_confidence=np.array([min_confidence], np.float32),
      token=np.zeros(1, np.int32),
      steering=Steering.of(len(stops)),
    )


class Emitted(struct.PyTreeNode):
  tokens: jax.Array  # [B, T], of which the first `count` are output
  count: jax.Array  # [B]
  drafted: jax.Array  # [B], drafts verified; count - 1 of them were accepted
  failed: jax.Array  # [B], whether the token after those met logits that are not finite
  logits: jax.Array | None = None  # [B, T, V], the model's own, that each token was drawn from


@dataclasses.dataclass(frozen=True)
class Decoder:
  """Each method is a pure function of its arguments, ready for `jax.jit`."""

  model: FlashNext
  gather: Gather | None = None
  drafter: Drafter | None = None
  strategy: Strategy = TrailCommit()  # noqa: RUF009 (frozen)

  def start(self, batch: int, capacity: int) -> Context:
    """`capacity` must hold each row's prompt and reply."""
    return Context(
      state=initial_state(self.model, batch, capacity),
      memory=self.drafter.start(batch, capacity) if self.drafter else None,
      logits=jnp.zeros((batch, self.model.config.vocab_size), jnp.float32),
    )

  def prefill(
    self,
    params: Params,
    context: Context,
    tokens: jax.Array,
    counts: jax.Array,
    images: ImageTokens | None = None,
  ) -> Context:
    """Feeds each row's first counts [B] of tokens [B, T]."""
    return _feed(self, params, context, tokens, counts, images, last_only=True)[0]

  @staticmethod
  def begin(
    logits: jax.Array, length: jax.Array, cursor: Cursor, backend: ops.Choice = "auto"
  ) -> tuple[Cursor, Emitted]:
    """Emits each row's first token, from the logits and the length that its prompt left."""
    no_drafts = jnp.zeros((len(length), 0), jnp.int32)
    draws = _draw(cursor, logits[:, None], length[:, None], no_drafts, 0, backend).tokens
    wanted = (cursor.remaining > 0)[:, None]
    return _emit(cursor, logits[:, None], draws, wanted, jnp.zeros_like(length))

  def round(
    self, params: Params, context: Context, cursor: Cursor, depth: int
  ) -> tuple[Context, Cursor, Emitted]:
    """Emits 1 to depth + 1 tokens for each unfinished row: the ones that depth 0 would."""
    context, proposal, drafted = self._draft(params, context, cursor, depth)
    drafts = proposal.tokens
    window = jnp.concatenate([cursor.token[:, None], drafts], axis=1)
    offsets = jnp.arange(window.shape[1])
    logits, verified = self._verify(
      params, context.state, window, jnp.minimum(cursor.remaining, drafted + 1)
    )
    positions = context.state.length[:, None] + 1 + offsets
    backend = self.model.backend
    draws = _draw(cursor, logits, positions, drafts, 0, backend).tokens
    if (rule := self.model.parts.acceptance) is not None and drafts.shape[1]:
      draws = _judged(rule, cursor, proposal, drafted, logits, positions, draws, backend)

    # A draw counts if every draft before it equalled the target's draw and was not a stop.
    leads_on = (drafts == draws[:, :-1]) & ~jnp.take_along_axis(cursor.stops, drafts, axis=1)
    wanted = jnp.pad(leads_on, [(0, 0), (1, 0)], constant_values=True)
    wanted &= offsets < verified.counts[:, None]
    cursor, emitted = _emit(cursor, logits, draws, wanted, drafted)

    kept = emitted.count
    state = self.strategy(verified, kept)
    if state.shifts is None:  # a researcher's own strategy may know nothing of images
      state = state.replace(shifts=commit(verified.before, verified.trail, kept).shifts)
    last = logits[jnp.arange(len(kept)), kept - 1]
    context = self._advanced(params, context, state, window, verified.trail, kept, last)
    return context, cursor, emitted

  def _draft(
    self, params: Params, context: Context, cursor: Cursor, depth: int
  ) -> tuple[Context, Proposal, jax.Array]:
    """Also returns how many [B] of the drafts to verify."""
    length = context.state.length
    if not (self.drafter and depth):
      nothing = jnp.zeros((len(length), 0), jnp.int32)
      return context, Proposal(nothing, nothing), jnp.zeros_like(length)

    backend = self.model.backend

    def drawn(logits: jax.Array, drafts: jax.Array, step: Any, **wanted: bool) -> Any:
      position = (length + 1 + step)[:, None]
      found = _draw(cursor, logits[:, None], position, drafts, step, backend, **wanted)
      return jax.tree.map(lambda x: x[:, 0], found)

    def draw(logits: jax.Array, drafts: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
      return drawn(logits, drafts, step)[:2]

    def distribution(logits: jax.Array, drafts: jax.Array, step: Any) -> jax.Array:
      return drawn(logits, drafts, step, with_probabilities=True).probabilities

    wanted = distribution if self.model.parts.acceptance is not None else None
    limit = jnp.clip(cursor.remaining - 1, 0, jnp.minimum(cursor.depth, depth))
    request = DraftRequest(cursor.token, depth, limit, cursor.min_confidence, draw, wanted, backend)
    with ops.fallbacks.part("the drafter"):
      proposal, memory = self.drafter.propose(params, context.memory, request)
    drafts = jnp.clip(proposal.tokens, 0, self.model.config.vocab_size - 1).astype(jnp.int32)
    return (
      context.replace(memory=memory),
      proposal.replace(tokens=drafts),
      request.usable(proposal.confidence),
    )

  def _verify(
    self, params: Params, state: State, window: jax.Array, counts: jax.Array
  ) -> tuple[jax.Array, Verified]:
    gathered: list[Any] = []

    def gather_once(tokens: jax.Array, counts: jax.Array) -> Any:
      """A replay reuses the window's rows, so no row is read or counted twice."""
      assert self.gather
      gathered[:] = gathered or [self.gather(tokens, counts)]
      return gathered[0]

    def run(state: State, tokens: jax.Array, counts: jax.Array) -> tuple[jax.Array, Trail]:
      gather = gather_once if self.gather else None
      return forward(self.model, params, state, tokens, gather, counts=counts)

    def replay(state: State, kept: jax.Array) -> Trail:
      return run(state, jnp.where(jnp.arange(window.shape[1]) < kept[:, None], window, 0), kept)[1]

    logits, trail = run(state, window, counts)
    return logits, Verified(state, trail, counts, replay)

  def _advanced(
    self,
    params: Params,
    context: Context,
    state: State,
    tokens: jax.Array,
    trail: Trail,
    kept: jax.Array,
    logits: jax.Array,
  ) -> Context:
    memory = context.memory
    if self.drafter:
      memory = self.drafter.observe(params, memory, tokens, trail, kept)
    return Context(state, memory, jnp.where(kept[:, None] > 0, logits, context.logits))


def _feed(
  decoder: Decoder,
  params: Params,
  context: Context,
  tokens: jax.Array,
  counts: jax.Array,
  images: ImageTokens | None,
  last_only: bool,
) -> tuple[Context, jax.Array]:
  logits, trail = forward(
    decoder.model,
    params,
    context.state,
    tokens,
    decoder.gather,
    counts=counts,
    last_only=last_only,
    all_streams=bool(decoder.drafter),
    images=images,
  )
  state = commit(context.state, trail, counts)
  last = logits[:, 0] if last_only else logits[jnp.arange(len(counts)), counts - 1]
  return decoder._advanced(params, context, state, tokens, trail, counts, last), logits


def prefill_with_logits(
  decoder: Decoder,
  params: Params,
  context: Context,
  tokens: jax.Array,
  counts: jax.Array,
  images: ImageTokens | None = None,
) -> tuple[Context, jax.Array]:
  """`Decoder.prefill`, and the logits [B, T, V] after each token."""
  return _feed(decoder, params, context, tokens, counts, images, last_only=False)


def _draw(
  cursor: Cursor,
  logits: jax.Array,
  positions: jax.Array,
  drafts: jax.Array,
  first: Any,
  backend: ops.Choice,
  with_probabilities: bool = False,
) -> Drawn:
  """From logits [B, T, V]. The first of them come after `first` of the drafts [B, depth]."""
  is_earlier = jnp.arange(drafts.shape[1])[None] < first + jnp.arange(logits.shape[1])[:, None]
  earlier = jnp.where(is_earlier[None], drafts[:, None], -1)
  draws = cursor.steering.draws(cursor.sampling, logits, positions, earlier)
  return ops.draw(draws, with_probabilities=with_probabilities, backend=backend)


def _judged(
  rule: Acceptance,
  cursor: Cursor,
  proposal: Proposal,
  drafted: jax.Array,
  logits: jax.Array,
  positions: jax.Array,
  draws: jax.Array,
  backend: ops.Choice,
) -> jax.Array:
  """The draws [B, depth + 1], with the rule's tokens in the places of verified drafts."""
  drafts = proposal.tokens
  positions = positions[:, :-1]

  def target() -> Any:
    return _draw(cursor, logits[:, :-1], positions, drafts, 0, backend, True).probabilities

  proposed: Any = proposal.with_probabilities(logits.shape[2]).probabilities
  seeds = cursor.sampling.seed
  with ops.fallbacks.part("the acceptance rule"):
    tokens = rule(Verification(drafts, draws[:, :-1], proposed, target, positions, seeds, backend))
  tokens = jnp.clip(tokens, 0, logits.shape[2] - 1).astype(jnp.int32)
  is_verified = jnp.arange(drafts.shape[1]) < drafted[:, None]
  return draws.at[:, :-1].set(jnp.where(is_verified, tokens, draws[:, :-1]))


def _emit(
  cursor: Cursor, logits: jax.Array, draws: jax.Array, wanted: jax.Array, drafted: jax.Array
) -> tuple[Cursor, Emitted]:
  """Emits the leading run of `wanted` draws [B, T], or as many of them as have finite logits."""
  count = _leading(wanted & jnp.isfinite(logits).all(-1))
  failed = count < _leading(wanted)
  rows = jnp.arange(len(draws))
  emitted = jnp.arange(draws.shape[1]) < count[:, None]
  token = jnp.where(count > 0, draws[rows, count - 1], cursor.token)
  finished = failed | ((count > 0) & cursor.stops[rows, token])
  cursor = cursor.replace(
    token=token,
    remaining=jnp.where(finished, 0, cursor.remaining - count),
    steering=cursor.steering.after(draws, emitted),
  )
  return cursor, Emitted(draws, count, drafted, failed, logits)


def _leading(flags: jax.Array) -> jax.Array:
  return jnp.cumprod(flags, axis=1, dtype=jnp.int32).sum(1, dtype=jnp.int32)
