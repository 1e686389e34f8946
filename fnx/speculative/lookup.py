"""Prompt lookup: draft what followed the latest tokens when they last occurred."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct

from fnx.errors import check_integer
from fnx.model import Params, Trail
from fnx.speculative.drafters import DraftRequest, Proposal


class LookupMemory(struct.PyTreeNode):
  tokens: jax.Array  # [B, capacity]
  length: jax.Array  # [B]


@dataclasses.dataclass(frozen=True)
class LookupDrafter:
  """Drafts what followed an earlier match of the latest tokens.

  Takes the longest match of `shortest` to `longest` tokens, and of equals the latest.
  """

  shortest: int = 2
  longest: int = 8

  def __post_init__(self) -> None:
    check_integer("shortest", self.shortest, 1)
    check_integer("longest", self.longest, self.shortest)

  def start(self, batch: int, capacity: int) -> LookupMemory:
    return LookupMemory(jnp.zeros((batch, capacity), jnp.int32), jnp.zeros(batch, jnp.int32))

  def observe(
    self, params: Params, memory: LookupMemory, tokens: jax.Array, trail: Trail, kept: jax.Array
  ) -> LookupMemory:
    rows = jnp.arange(len(tokens))[:, None]
    slots = jnp.arange(tokens.shape[1])
    written = memory.tokens.at[rows, memory.length[:, None] + slots].set(tokens, mode="drop")
    return LookupMemory(written, memory.length + kept)

  def propose(
    self, params: Params, memory: LookupMemory, request: DraftRequest
  ) -> tuple[Proposal, LookupMemory]:
    rule_of_thumb = [n / (n + 1) * (n >= self.shortest) for n in range(self.longest + 1)]
    confidences = jnp.array(rule_of_thumb, jnp.float32)

    def propose_row(past: jax.Array, length: jax.Array, token: jax.Array) -> Proposal:
      text = past.at[length].set(token, mode="drop")
      ends = jnp.arange(len(past))
      matching = ends < length
      sizes = jnp.zeros(len(past), jnp.int32)
      for back in range(self.longest):
        matching &= (ends >= back) & (jnp.roll(text, back) == text[length - back])
        sizes += matching
      size = sizes.max()
      end = jnp.where(sizes == size, ends, 0).max()
      # A copy that catches up with the present goes on repeating itself.
      drafts = text[end + 1 + jnp.arange(request.depth) % jnp.maximum(length - end, 1)]
      return Proposal(drafts, jnp.full(request.depth, confidences[size]))

    return jax.vmap(propose_row)(memory.tokens, memory.length, request.token), memory
