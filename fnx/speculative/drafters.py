"""What a drafter is. It changes the speed of decoding and never its result."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from flax import struct

from fnx import ops
from fnx.model import Params, Trail
from fnx.speculative.cursor import Cursor, leading
from fnx.speculative.sampler import Drawer

DEEPEST = 15  # the most drafts in a round
USUAL_DEPTH = 3  # where none is named, and none may be chosen by timings
# In place of a draft. It embeds as NaN, which stays in its own column, and the CPU's products skip
# those. So one program serves any number of drafts, and pays for little more than it verifies.
BLANK = -1


class Proposal(struct.PyTreeNode):
  """A drafter's answer."""

  tokens: jax.Array  # [B, depth]
  confidence: jax.Array  # [B, depth]: each draft's chance if those before it hold; 0 for no draft
  # [B, depth, V], what each draft was drawn from. Without it, a draft counts as certain.
  probabilities: jax.Array | None = None

  def with_probabilities(self, vocab_size: int) -> "Proposal":
    if self.probabilities is not None:
      return self
    return self.replace(probabilities=jax.nn.one_hot(self.tokens, vocab_size))


@dataclasses.dataclass(frozen=True)
class DraftRequest:
  """What a drafter is asked for."""

  token: jax.Array  # [B], the latest token; it has not been observed yet
  depth: int
  limit: jax.Array  # [B], the most drafts that each row can use
  # draw(logits [B, V], drafts [B, depth], step) samples drafts[:, step] with the target's noise.
  # It returns the tokens [B] and a confidence [B] in them.
  draw: Callable[[jax.Array, jax.Array, jax.Array | int], tuple[jax.Array, jax.Array]]
  # With the same arguments, the distribution [B, V] that `draw` samples. None if no rule needs it.
  distribution: Callable[[jax.Array, jax.Array, jax.Array | int], jax.Array] | None = None
  vocab_size: int = 2**31 - 1

  @classmethod
  def of(cls, cursor: Cursor, depth: int, drawer: Drawer, needs_distribution: bool) -> Self:
    def drawn(logits: jax.Array, drafts: jax.Array, step: Any, **wanted: bool) -> Any:
      return jax.tree.map(lambda x: x[:, 0], drawer.draw(logits[:, None], drafts, step, **wanted))

    def distribution(*arguments: Any) -> jax.Array:
      return drawn(*arguments, with_probabilities=True).probabilities

    return cls(
      token=cursor.token,
      depth=depth,
      limit=jnp.clip(cursor.remaining - 1, 0, jnp.minimum(cursor.depth, depth)),
      draw=lambda logits, drafts, step: drawn(logits, drafts, step)[:2],
      distribution=distribution if needs_distribution else None,
      vocab_size=cursor.stops.shape[1],
    )

  def usable(self, confidence: jax.Array) -> jax.Array:
    """How many [B] of the drafts with this confidence [B, depth] the round will verify."""
    return jnp.minimum(leading(confidence > 0), self.limit)

  def wants_more(self, confidence: jax.Array, made: jax.Array) -> jax.Array:
    """Whether any row could use another draft, after the first `made` with this confidence."""
    return ((self.usable(confidence) == made) & (made < self.limit)).any()


class Drafter(Protocol):
  """The protocol of what guesses the next tokens.

  Pure functions over a `memory`. They run inside the compiled round.

  A memory is a pytree of arrays whose first axis is the batch. The engine moves rows between
  batches, and pads with zeros or cuts at the end any axis whose size depends on the capacity.
  """

  def start(self, batch: int, capacity: int) -> Any:
    """The memory before any token."""

  def observe(
    self, params: Params, memory: Any, tokens: jax.Array, trail: Trail, kept: jax.Array
  ) -> Any:
    """The memory once the trunk has committed the first kept [B] of tokens [B, T]."""

  def propose(self, params: Params, memory: Any, request: DraftRequest) -> tuple[Proposal, Any]:
    """Also returns the memory, so that buffers used as scratch can be updated in place."""


class NoDrafter:
  def start(self, batch: int, capacity: int) -> None:
    return None

  def observe(self, *_: Any) -> None:
    return None

  def propose(self, params: Params, memory: Any, request: DraftRequest) -> tuple[Proposal, Any]:
    nothing = jnp.zeros((len(request.token), request.depth))
    return Proposal(nothing, nothing), memory


def propose(
  drafter: Drafter, params: Params, memory: Any, request: DraftRequest
) -> tuple[Proposal, jax.Array, Any]:
  """The drafts, how many [B] of them to verify, and the drafter's memory."""
  with ops.fallbacks.part("the drafter"):
    proposal, memory = (drafter if request.depth else NoDrafter()).propose(params, memory, request)
  drafts = jnp.clip(proposal.tokens.astype(jnp.int32), BLANK, request.vocab_size - 1)
  drafted = request.usable(jnp.where(drafts == BLANK, 0, proposal.confidence))
  return proposal.replace(tokens=drafts), drafted, memory


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chain:
  """Uses `first`'s drafts for the rows where it has any, and asks `second` for the rest."""

  first: Drafter
  second: Drafter

  def start(self, batch: int, capacity: int) -> tuple[Any, Any]:
    return self.first.start(batch, capacity), self.second.start(batch, capacity)

  def observe(
    self, params: Params, memory: Any, tokens: jax.Array, trail: Trail, kept: jax.Array
  ) -> tuple[Any, Any]:
    return (
      self.first.observe(params, memory[0], tokens, trail, kept),
      self.second.observe(params, memory[1], tokens, trail, kept),
    )

  def propose(self, params: Params, memory: Any, request: DraftRequest) -> tuple[Proposal, Any]:
    first, first_memory = self.first.propose(params, memory[0], request)
    served = request.usable(first.confidence) > 0
    rest = dataclasses.replace(request, limit=jnp.where(served, 0, request.limit))
    second, second_memory = self.second.propose(params, memory[1], rest)
    if known := [x.probabilities for x in (first, second) if x.probabilities is not None]:
      first, second = (x.with_probabilities(known[0].shape[2]) for x in (first, second))
    proposal = jax.tree.map(lambda a, b: jax.vmap(jnp.where)(served, a, b), first, second)
    return proposal, (first_memory, second_memory)
