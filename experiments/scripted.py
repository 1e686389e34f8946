"""Stand-ins that simulate what only a large trained model would do, at the real parts' cost."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from fnx.model import FlashNext, Params, State, Trail
from fnx.speculative import DraftRequest, MtpDrafter, Proposal

# The share of rounds that accept each draft of the published head, and from there a steady decline.
SURVIVAL = (0.80, 0.59, 0.41, *(0.41 * 0.7**step for step in range(1, 13)))
_GOLDEN = 0.618034  # its multiples spread evenly, so that even a short reply has those shares


class ScriptedModel(FlashNext):
  """Its trunk does all its work, and then says what `script` has next. Its head is unchanged."""

  script: tuple[int, ...] = ()

  def __call__(self, state: State, tokens: jax.Array, *rest: Any, **named: Any) -> Any:
    logits, trail = super().__call__(state, tokens, *rest, **named)
    # Prefill scores only a chunk's last token, so a prompt must fill its last chunk.
    offsets = jnp.arange(tokens.shape[1])[-logits.shape[1] :]
    wanted = jnp.array(self.script).at[state.length[:, None] + offsets + 1].get(mode="clip")
    return logits + 100 * jax.nn.one_hot(wanted, logits.shape[2]), trail


@dataclasses.dataclass(frozen=True)
class ScriptedDrafter:
  """Runs the head, and then drafts from `script` as far as `SURVIVAL` says."""

  head: MtpDrafter
  script: tuple[int, ...]  # the prompt and its reply

  def start(self, batch: int, capacity: int) -> Any:
    return self.head.start(batch, capacity), jnp.zeros(batch, jnp.int32), jnp.zeros(batch)

  def observe(
    self, params: Params, memory: Any, tokens: jax.Array, trail: Trail, kept: jax.Array
  ) -> Any:
    head, length, luck = memory
    return self.head.observe(params, head, tokens, trail, kept), length + kept, luck

  def propose(self, params: Params, memory: Any, request: DraftRequest) -> tuple[Proposal, Any]:
    head, length, luck = memory
    real, head = self.head.propose(params, head, request)
    places = length[:, None] + 1 + jnp.arange(request.depth)
    right = jnp.array(self.script).at[places].get(mode="clip")
    luck = (luck + _GOLDEN) % 1
    survives = luck[:, None] < jnp.array(SURVIVAL[: request.depth])
    wrong = jnp.where(real.tokens == right, right ^ 1, real.tokens)
    return real.replace(tokens=jnp.where(survives, right, wrong)), (head, length, luck)
