"""Decoding as pure steps: feed a prompt, and then run rounds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from fnx.model import FlashNext, Gather, Params, State, Trail, commit, forward, initial_state
from fnx.speculative.acceptance import Acceptance, SameDraw, accept
from fnx.speculative.cursor import Cursor, Emitted
from fnx.speculative.drafters import Drafter, DraftRequest, NoDrafter, propose
from fnx.speculative.sampler import Drawer
from fnx.speculative.strategies import Strategy, TrailCommit, verify


class Context(struct.PyTreeNode):
  """All that follows from the tokens so far, and so all that a saved prefix must hold."""

  state: State
  memory: Any  # the drafter's
  logits: jax.Array  # [B, V], after the state's last token

  def advanced(self, state: State, memory: Any, logits: jax.Array, kept: jax.Array) -> "Context":
    """`logits` [B, T, V] are of the tokens of which each row has kept [B], or of the last one."""
    last = logits[jnp.arange(len(kept)), jnp.minimum(kept, logits.shape[1]) - 1]
    return Context(state, memory, jnp.where(kept[:, None] > 0, last, self.logits))


@dataclasses.dataclass(frozen=True)
class Decoder:
  """Prefill and rounds, without the engine.

  Each method is a pure function of its arguments, ready for `jax.jit`.
  """

  model: FlashNext
  gather: Gather | None = None
  drafter: Drafter | None = None
  strategy: Strategy = TrailCommit()  # noqa: RUF009 (frozen)

  def round(
    self, params: Params, context: Context, cursor: Cursor, depth: int
  ) -> tuple[Context, Cursor, Emitted]:
    """Emits 1 to depth + 1 tokens for each unfinished row: the ones that depth 0 would."""
    drawer = Drawer(cursor.sampler, context.state.length + 1, self.model.ops.backend)
    request = DraftRequest.of(cursor, depth, drawer, self._rule != SameDraw())
    proposal, drafted, memory = propose(self._drafter, params, context.memory, request)

    window = jnp.concatenate([cursor.token[:, None], proposal.tokens], axis=1)
    counts = jnp.minimum(cursor.remaining, drafted + 1)
    logits, verified = verify(self.model, self.gather, params, context.state, window, counts)

    draws = drawer.draw(logits, proposal.tokens).tokens
    tokens = accept(self._rule, proposal, drafted, logits, draws, drawer)
    cursor, emitted = cursor.emit(logits, tokens, proposal.tokens, drafted)

    kept = emitted.count
    memory = self._drafter.observe(params, memory, window, verified.trail, kept)
    context = context.advanced(self.strategy(verified, kept), memory, logits, kept)
    return context, cursor, emitted.replace(experts=verified.trail.experts)

  def start(self, batch: int, capacity: int) -> Context:
    """`capacity` must hold each row's prompt and reply."""
    state = initial_state(self.model, batch, capacity)
    logits = jnp.zeros((batch, self.model.config.vocab_size), jnp.float32)
    return Context(state, self._drafter.start(batch, capacity), logits)

  def prefill(
    self, params: Params, context: Context, tokens: jax.Array, counts: jax.Array, **options: Any
  ) -> tuple[Context, jax.Array, Trail]:
    """Feeds each row's first counts [B] of tokens [B, T]. The rest is as for `forward`."""
    options = {"last_only": True, "all_streams": bool(self.drafter), "counts": counts, **options}
    logits, trail = forward(self.model, params, context.state, tokens, self.gather, **options)
    memory = self._drafter.observe(params, context.memory, tokens, trail, counts)
    state = commit(context.state, trail, counts)
    return context.advanced(state, memory, logits, counts), logits, trail

  def begin(self, logits: jax.Array, length: jax.Array, cursor: Cursor) -> tuple[Cursor, Emitted]:
    """Emits each row's first token, from the logits [B, V] and the length that its prompt left."""
    no_drafts = jnp.zeros((len(length), 0), jnp.int32)
    drawn = Drawer(cursor.sampler, length, self.model.ops.backend).draw(logits[:, None], no_drafts)
    return cursor.emit(logits[:, None], drawn.tokens, no_drafts, jnp.zeros_like(length))

  @property
  def _drafter(self) -> Any:
    return self.drafter or NoDrafter()

  @property
  def _rule(self) -> Acceptance:
    return self.model.parts.acceptance or SameDraw()
