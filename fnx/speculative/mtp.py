"""Drafting with the model's own head."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from fnx.model import FlashNext, Params, State, Trail, commit, forward_draft, initial_draft_state
from fnx.speculative.checkpoints import checkpoint, rollback
from fnx.speculative.drafters import DraftRequest, Proposal

SHORTLIST = "shortlist"  # where the parameters may hold a cheaper stand-in for `lm_head`


class MtpMemory(struct.PyTreeNode):
  """After F tokens the head holds its rows below F - 1: row F - 1 needs token F."""

  head: State
  streams: jax.Array  # [B, 1, S, D], the trunk's at F - 1
  started: jax.Array  # [B], whether F > 0


@dataclasses.dataclass(frozen=True)
class MtpDrafter:
  """Drafts with the model's multi-token prediction head."""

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
    inputs = memory.head, _pick(streams, slots), _pick(tokens, slots)
    _, head_trail = forward_draft(self.model, params, *inputs, reply_start=trail.reply_start - 1)
    head = commit(memory.head, head_trail, jnp.maximum(kept - skipped, 0))
    return MtpMemory(head, _pick(streams, kept[:, None]), memory.started | (kept > 0))

  def propose(
    self, params: Params, memory: MtpMemory, request: DraftRequest
  ) -> tuple[Proposal, MtpMemory]:
    def wanted(carry: tuple[Any, ...]) -> jax.Array:
      i, *_, proposal = carry
      return request.wants_more(proposal.confidence, i)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
      i, head, streams, token, proposal = carry
      inputs = params, head, streams, token[:, None]
      # It runs without `Read` taps, since these rows are not kept.
      logits, trail = forward_draft(self.model.unread, *inputs, lm_head=params.get(SHORTLIST))
      token, chance = request.draw(logits[:, 0], proposal.tokens, i)
      drawn_from = request.distribution and request.distribution(logits[:, 0], proposal.tokens, i)
      new = Proposal(token, chance, drawn_from)
      proposal = jax.tree.map(lambda held, x: held.at[:, i].set(x), proposal, new)
      return i + 1, commit(head, trail, 1), trail.streams[-1], token, proposal

    saved = checkpoint(memory.head)
    blank = jnp.zeros((len(request.token), request.depth))
    empty = Proposal(blank.astype(jnp.int32), blank)
    if request.distribution:
      empty = empty.with_probabilities(self.model.config.vocab_size)
    start = 0, memory.head, memory.streams, request.token, empty
    if self.model.ops.backend.is_remote:  # asking whether to go on would cost more
      end = functools.reduce(lambda carry, _: step(carry), range(request.depth), start)
    else:
      end = lax.while_loop(wanted, step, start)
    _, head, _, _, proposal = end
    # Rows made from the head's own streams are dropped even if their tokens are accepted.
    return proposal, memory.replace(head=rollback(head, saved))


def _pick(rows: jax.Array, slots: jax.Array) -> jax.Array:
  return jax.vmap(lambda row, slots: row.at[slots].get(mode="clip"))(rows, slots)
