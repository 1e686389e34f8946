"""Stand-ins that simulate what only a large trained model would do, at the real parts' cost."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from fnx.model import Params, Parts, Site, Trail
from fnx.speculative import DraftRequest, MtpDrafter, Proposal

# The share of rounds that accept each draft of the published head, and from there a steady decline.
SURVIVAL = (0.80, 0.59, 0.41, *(0.41 * 0.7**step for step in range(1, 13)))
_GOLDEN = 0.618034  # its multiples spread evenly, so that even a short reply has those shares


def following(script: tuple[int, ...]) -> Parts:
  """With these the trunk does all its work, and then says what `script` has next."""

  def say_the_next(logits: jax.Array, site: Site) -> jax.Array:
    wanted = jnp.array(script)[site.position + 1]
    return jnp.where(jnp.arange(len(logits)) == wanted, logits + 100, logits)

  return Parts(taps={"lm_head": say_the_next})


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
