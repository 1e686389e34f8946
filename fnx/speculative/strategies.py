"""Three ways to undo rejected drafts. They give the same bits, at different costs."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from fnx.errors import check_integer
from fnx.model import FlashNext, Gather, Params, State, Trail, commit, forward
from fnx.model.state import LayerState, LayerTrail, RecurrentState, RecurrentTrail
from fnx.ops.replaceable import Writes
from fnx.speculative.checkpoints import checkpoint, rollback, with_caches


@dataclasses.dataclass(frozen=True)
class Verified:
  """A window of tokens that the trunk has just run."""

  before: State
  trail: Trail
  counts: jax.Array  # [B], the window's real tokens
  # replay(state, kept) decodes each row's first kept [B] tokens of the window again.
  replay: Callable[[State, jax.Array], Trail]


def verify(
  model: FlashNext,
  gather: Gather | None,
  params: Params,
  state: State,
  window: jax.Array,
  counts: jax.Array,
) -> tuple[jax.Array, Verified]:
  """Runs each row's first counts [B] tokens of the window [B, T], and gives their logits."""
  gathered: list[Any] = []

  def gather_once(tokens: jax.Array, counts: jax.Array) -> Any:
    """A replay reuses the window's rows, so no row is read or counted twice."""
    assert gather
    gathered[:] = gathered or [gather(tokens, counts)]
    return gathered[0]

  def run(model: FlashNext, state: State, tokens: jax.Array, counts: jax.Array) -> Any:
    rows = gather_once if gather else None
    return forward(model, params, state, tokens, rows, counts=counts, reply_start=0)

  def replay(state: State, kept: jax.Array) -> Trail:
    tokens = jnp.where(jnp.arange(window.shape[1]) < kept[:, None], window, 0)
    return run(model.unread, state, tokens, kept)[1]

  logits, trail = run(model, state, window, counts)
  return logits, Verified(state, trail, counts, replay)


class Strategy(Protocol):
  """A way to undo rejected drafts."""

  def __call__(self, verified: Verified, kept: jax.Array) -> State:
    """The state after each row's first kept [B] tokens of the window."""


@dataclasses.dataclass(frozen=True)
class TrailCommit:
  """Applies the kept part of the trail. It reads no weight and saves no state."""

  def __call__(self, verified: Verified, kept: jax.Array) -> State:
    return commit(verified.before, verified.trail, kept)


@dataclasses.dataclass(frozen=True)
class Replay:
  """Advances over the whole window; on a rejection, restores and decodes the kept tokens again.

  The replay's logits are not computed. Judging kept tokens twice is what can livelock an engine.
  """

  def __call__(self, verified: Verified, kept: jax.Array) -> State:
    saved = checkpoint(verified.before)

    def restore_and_replay(advanced: State) -> State:
      restored = rollback(advanced, saved)
      return commit(restored, verified.replay(restored, kept), kept)

    advanced = commit(verified.before, verified.trail, verified.counts)
    return _when((kept < verified.counts).any(), restore_and_replay, advanced)


@dataclasses.dataclass(frozen=True)
class RecurrentSlots:
  """Saves the recurrent state at each of the window's last positions, and picks one.

  It can undo up to `slots` tokens. If any row needs more, the batch uses `fallback`.
  """

  slots: int = 3
  fallback: Strategy = Replay()

  def __post_init__(self) -> None:
    check_integer("slots", self.slots, 0)

  def __call__(self, verified: Verified, kept: jax.Array) -> State:
    before = verified.before
    trail = verified.trail
    slots = min(self.slots, trail.streams[0].shape[1])
    first = jnp.maximum(verified.counts - slots, 0)

    def pick(old: LayerState, new: LayerTrail, layer: LayerState) -> LayerState:
      if not (isinstance(old.mixer, RecurrentState) and isinstance(new.mixer, RecurrentTrail)):
        return layer
      saved = _memories(old.mixer.memory, new.mixer.writes, first, slots)
      memory = jax.tree.map(lambda x: x[jnp.maximum(kept - first, 0), jnp.arange(len(kept))], saved)
      return layer.replace(mixer=dataclasses.replace(layer.mixer, memory=memory))  # type: ignore[type-var]

    # Only its windows and lengths are used, so XLA drops the commit's own recurrence.
    state = commit(before, trail, kept)
    state = state.replace(layers=tuple(map(pick, before.layers, trail.layers, state.layers)))

    def fall_back(state: State) -> State:
      # The caches are taken from `state`, so that they stay one buffer, updated in place.
      cached = rollback(state, checkpoint(before))
      shared = dataclasses.replace(verified, before=cached, trail=with_caches(trail, state))
      return self.fallback(shared, kept)

    return _when((kept < first).any(), fall_back, state)


def _memories(memory: Any, writes: Writes, first: jax.Array, slots: int) -> Any:
  """The memory [slots + 1, B, ...] after first [B], first + 1, ... tokens."""

  def advance(memory: Any, slot: jax.Array) -> tuple[Any, Any]:
    memory = writes.applied(memory, first + slot, jnp.where(slot > 0, first + slot - 1, 0))
    return memory, memory

  return lax.scan(advance, memory, jnp.arange(slots + 1))[1]


def _when(condition: jax.Array, change: Callable[[State], State], state: State) -> State:
  """A loop of zero or one pass. A `cond` would copy the caches."""
  return lax.fori_loop(0, condition.astype(jnp.int32), lambda _, state: change(state), state)


STRATEGIES: dict[str, Strategy] = {
  "trail": TrailCommit(),
  "slots": RecurrentSlots(),
  "replay": Replay(),
}
