"""Where drafts come from. A drafter changes the speed of decoding and never its result."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from fnx.model import FlashNext, Params, State, Trail, commit, forward_draft, initial_draft_state
from fnx.speculative.checkpoints import checkpoint, rollback

# draw(logits [B, V], drafts [B, depth], step) samples drafts[:, step] with the target's own noise.
Draw = Callable[[jax.Array, jax.Array, jax.Array | int], jax.Array]


class Drafter(Protocol):
  """Pure functions over a `memory`, which is any pytree. They run inside the compiled round."""

  def start(self, batch: int, capacity: int) -> Any:
    """The memory before any token."""

  def observe(
    self, params: Params, memory: Any, tokens: jax.Array, trail: Trail, kept: jax.Array
  ) -> Any:
    """The memory once the trunk has committed the first kept [B] of tokens [B, T]."""

  def propose(
    self, params: Params, memory: Any, token: jax.Array, depth: int, draw: Draw
  ) -> tuple[jax.Array, Any]:
    """Guesses the [B, depth] tokens after token [B], which has not been observed yet.

    It also returns the memory, so that buffers used as scratch can be updated in place.
    """


class MtpMemory(struct.PyTreeNode):
  """After F tokens the head holds its rows below F - 1: row F - 1 needs token F."""

  head: State
  streams: jax.Array  # [B, 1, S, D], the trunk's at F - 1
  started: jax.Array  # [B], whether F > 0


@dataclasses.dataclass(frozen=True)
class MtpDrafter:
  """Drafts with the model's own head."""

  model: FlashNext

  def start(self, batch: int, capacity: int) -> MtpMemory:
    config = self.model.config
    streams = jnp.zeros((batch, 1, config.hc_count, config.hidden_size), jnp.float32)
    head = initial_draft_state(self.model, batch, capacity)
    return MtpMemory(head, streams, jnp.zeros(batch, bool))

  def observe(
    self, params: Params, memory: MtpMemory, tokens: jax.Array, trail: Trail, kept: jax.Array
  ) -> MtpMemory:
    """Writes the head's rows from the trunk's streams. XLA drops all but the cache writes."""
    streams = jnp.concatenate([memory.streams, trail.streams[-1]], axis=1)
    skipped = jnp.where(memory.started, 0, 1)  # no streams precede a sequence's first token
    slots = jnp.arange(tokens.shape[1]) + skipped[:, None]
    _, head_trail = forward_draft(
      self.model, params, memory.head, _pick(streams, slots), _pick(tokens, slots)
    )
    head = commit(memory.head, head_trail, jnp.maximum(kept - skipped, 0))
    return MtpMemory(head, _pick(streams, kept[:, None]), memory.started | (kept > 0))

  def propose(
    self, params: Params, memory: MtpMemory, token: jax.Array, depth: int, draw: Draw
  ) -> tuple[jax.Array, MtpMemory]:
    def step(i: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
      head, streams, token, drafts = carry
      logits, trail = forward_draft(self.model, params, head, streams, token[:, None])
      token = draw(logits[:, 0], drafts, i)
      return commit(head, trail, 1), trail.streams[-1], token, drafts.at[:, i].set(token)

    saved, blank = checkpoint(memory.head), jnp.zeros((len(token), depth), jnp.int32)
    head, _, _, drafts = lax.fori_loop(0, depth, step, (memory.head, memory.streams, token, blank))
    # Rows made from the head's own streams are dropped even if their tokens are accepted.
    return drafts, memory.replace(head=rollback(head, saved))


def _pick(rows: jax.Array, slots: jax.Array) -> jax.Array:
  return jax.vmap(lambda row, slots: row.at[slots].get(mode="clip"))(rows, slots)
