"""Stand-ins that simulate what only a large trained model would do, at the real parts' cost."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fnx
from experiments.support.prompts import held_out_prompts
from fnx.gain import Offer, offered_round
from fnx.model import Params, Parts, Site, Trail, top_k_router
from fnx.ple import HostGather
from fnx.speculative import Cursor, Decoder, DraftRequest, MtpDrafter, Proposal, Sampler

# The share of rounds that accept each draft of the published head, and from there a steady decline.
SURVIVAL = (0.80, 0.59, 0.41, *(0.41 * 0.7**step for step in range(1, 13)))
# The multiples of these spread evenly, so that even a short reply has the intended shares.
_GOLDEN = 0.618034
_SILVER = 0.414214
_NEW_EXPERTS = 0.55  # of a token's, so that four tokens touch 26.5 of 10 each, as real ones do
_QUANTILES = (np.arange(32) + 0.5) / 32


def following(script: tuple[int, ...]) -> Parts:
  """With these the trunk does all its work, and then says what `script` has next."""

  def say_the_next(logits: jax.Array, site: Site) -> jax.Array:
    wanted = jnp.array(script)[site.position + 1]
    return jnp.where(jnp.arange(len(logits)) == wanted, logits + 100, logits)

  return Parts(taps={"lm_head": say_the_next})


def sliding_router(logits: jax.Array, site: Site) -> tuple[jax.Array, jax.Array]:
  """A token shares some experts with the one before it, which random routers seldom do."""
  count = site.config.num_experts_per_tok
  first = (site.position * (_NEW_EXPERTS * count)).astype(jnp.int32)
  is_chosen = (jnp.arange(len(logits)) - first) % len(logits) < count
  return top_k_router(jnp.where(is_chosen, logits, -1e30), site)


def bundled_confidences(prompts: int, **sampling: Any) -> tuple[tuple[float, ...], ...]:
  """Quantiles of the bundled head's: in right drafts, in the first wrong one, and after it."""
  engine = fnx.load()
  params = engine.weights.params
  decoder = Decoder(engine.model, HostGather(engine.weights.table), MtpDrafter(engine.model))
  prefill = jax.jit(decoder.prefill)
  one_round = jax.jit(functools.partial(offered_round, decoder), static_argnums=3)
  depth = 3
  offer = Offer.of_nothing(1).replace(limit=np.array([depth]))
  every_draft = offer.replace(chances=np.ones_like(offer.chances))
  seen: tuple[list[float], ...] = [], [], []
  for seed, prompt in enumerate(held_out_prompts(engine, prompts)):
    context, *_ = prefill(params, decoder.start(1, 512), prompt[None], np.array([len(prompt)]))
    cursor = Cursor.of(Sampler.of(engine.config.vocab_size, seed=seed, **sampling), 400, depth)
    cursor, _ = decoder.begin(context.logits, context.state.length, cursor)
    for _ in range(40):
      context, cursor, emitted = one_round(params, context, cursor, depth, every_draft)
      right = int(emitted.count[0]) - 1
      parts = np.split(np.asarray(emitted.proposal.confidence[0]), [right, right + 1])
      for values, part in zip(seen, parts, strict=True):
        values += part.tolist()
  return tuple(tuple(np.quantile(values, _QUANTILES).tolist()) for values in seen)


@dataclasses.dataclass(frozen=True)
class ScriptedDrafter:
  """Runs the head, but drafts from `script` as far as `SURVIVAL` says.

  A draft's confidence is drawn from those of `bundled_confidences`, so it tells as much as theirs.
  """

  head: MtpDrafter
  script: tuple[int, ...]  # the prompt and its reply
  confidences: tuple[tuple[float, ...], ...]

  def start(self, batch: int, capacity: int) -> Any:
    return self.head.start(batch, capacity), *jnp.zeros((2, batch), jnp.int32)

  def observe(
    self, params: Params, memory: Any, tokens: jax.Array, trail: Trail, kept: jax.Array
  ) -> Any:
    head, length, rounds = memory
    return self.head.observe(params, head, tokens, trail, kept), length + kept, rounds

  def propose(self, params: Params, memory: Any, request: DraftRequest) -> tuple[Proposal, Any]:
    head, length, rounds = memory
    luck = (rounds + 1) * _GOLDEN % 1
    right_drafts = (luck[:, None] < jnp.array(SURVIVAL)[None]).sum(1)

    def draw(logits: jax.Array, drafts: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
      real, _ = request.draw(logits, drafts, step)
      right = jnp.array(self.script).at[length + 1 + step].get(mode="clip")
      wrong = jnp.where(real == right, right ^ 1, real)
      kind = jnp.sign(step - right_drafts) + 1
      quantile = (rounds * _SILVER + step * _GOLDEN) % 1 * len(_QUANTILES)
      confidence = jnp.array(self.confidences)[kind, quantile.astype(jnp.int32)]
      return jnp.where(step < right_drafts, right, wrong), confidence

    proposal, head = self.head.propose(params, head, dataclasses.replace(request, draw=draw))
    return proposal, (head, length, rounds + 1)
