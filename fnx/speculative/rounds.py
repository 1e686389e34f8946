"""Decoding as pure steps: feed a prompt, then draft, verify and accept in rounds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from fnx.model import FlashNext, Gather, Params, State, Trail, commit, forward, initial_state
from fnx.speculative.drafters import Drafter
from fnx.speculative.sampling import Sampling, sample


class Decoding(struct.PyTreeNode):
  """Everything that a batch of requests carries from one step to the next."""

  state: State
  memory: Any  # the drafter's
  sampling: Sampling
  stops: jax.Array  # [B, V]
  remaining: jax.Array  # [B], tokens that may still be emitted; 0 once a row has finished
  token: jax.Array  # [B], the latest emitted; the state does not hold it yet
  seen: jax.Array  # [B, V], the ids emitted so far


class Emitted(struct.PyTreeNode):
  tokens: jax.Array  # [B, T], of which the first `count` are output
  count: jax.Array  # [B]
  drafted: jax.Array  # [B], drafts verified; count - 1 of them were accepted
  failed: jax.Array  # [B], whether the token after those met logits that are not finite


@dataclasses.dataclass(frozen=True)
class Decoder:
  """Each method is a pure function of its arguments, ready for `jax.jit`."""

  model: FlashNext
  gather: Gather | None = None
  drafter: Drafter | None = None

  def start(
    self, sampling: Sampling, stops: jax.Array, max_tokens: jax.Array, capacity: int
  ) -> Decoding:
    """`capacity` must hold each row's prompt and max_tokens [B]."""
    batch = len(stops)
    return Decoding(
      state=initial_state(self.model, batch, capacity),
      memory=self.drafter.start(batch, capacity) if self.drafter else None,
      sampling=sampling,
      stops=stops,
      remaining=max_tokens,
      token=jnp.zeros(batch, jnp.int32),
      seen=jnp.zeros_like(stops),
    )

  def prefill(
    self, params: Params, decoding: Decoding, tokens: jax.Array, counts: jax.Array, last: jax.Array
  ) -> tuple[Decoding, Emitted]:
    """Feeds the first counts [B] of tokens [B, T]. Rows marked `last` emit their first token."""
    logits, trail = forward(
      self.model, params, decoding.state, tokens, self.gather, counts=counts, last_only=True
    )
    decoding = self._keep(params, decoding, tokens, trail, counts)
    positions, seen = decoding.state.length[:, None], decoding.seen[:, None]
    draws = sample(logits, positions, seen, decoding.sampling)
    wanted = (last & (decoding.remaining > 0))[:, None]
    decoding, emitted = _emit(decoding, logits, draws, wanted, jnp.zeros_like(counts))
    return decoding, emitted.replace(failed=emitted.failed | ~trail.gathered)

  def round(self, params: Params, decoding: Decoding, depth: int) -> tuple[Decoding, Emitted]:
    """Emits 1 to depth + 1 tokens for each unfinished row: the ones that depth 0 would."""
    first = decoding.state.length[:, None] + 1  # the position of the first token to draw

    def draw(logits: jax.Array, drafts: jax.Array, step: jax.Array | int) -> jax.Array:
      seen = _seen_before_each(decoding.seen, drafts)[:, step, None]
      return sample(logits[:, None], first + step, seen, decoding.sampling)[:, 0]

    drafts = jnp.zeros((len(first), 0), jnp.int32)
    if self.drafter and depth:
      drafts, memory = self.drafter.propose(params, decoding.memory, decoding.token, depth, draw)
      drafts = jnp.clip(drafts, 0, self.model.config.vocab_size - 1).astype(jnp.int32)
      decoding = decoding.replace(memory=memory)

    window = jnp.concatenate([decoding.token[:, None], drafts], axis=1)
    offsets = jnp.arange(window.shape[1])
    counts = jnp.minimum(decoding.remaining, len(offsets))
    logits, trail = forward(self.model, params, decoding.state, window, self.gather, counts=counts)
    seen = _seen_before_each(decoding.seen, drafts)
    draws = sample(logits, first + offsets, seen, decoding.sampling)

    # A draw counts if every draft before it equalled the target's draw and was not a stop.
    leads_on = (drafts == draws[:, :-1]) & ~jnp.take_along_axis(decoding.stops, drafts, axis=1)
    wanted = jnp.pad(leads_on, [(0, 0), (1, 0)], constant_values=True) & (offsets < counts[:, None])
    decoding, emitted = _emit(decoding, logits, draws, wanted, jnp.maximum(counts - 1, 0))
    return self._keep(params, decoding, window, trail, emitted.count), emitted

  def _keep(
    self, params: Params, decoding: Decoding, tokens: jax.Array, trail: Trail, kept: jax.Array
  ) -> Decoding:
    memory = decoding.memory
    if self.drafter:
      memory = self.drafter.observe(params, memory, tokens, trail, kept)
    return decoding.replace(state=commit(decoding.state, trail, kept), memory=memory)


def _seen_before_each(seen: jax.Array, drafts: jax.Array) -> jax.Array:
  """The ids [B, depth + 1, V] that each draw would find emitted, were all drafts accepted."""
  masks = [seen]
  for draft in drafts.T:
    masks.append(masks[-1] | (draft[:, None] == jnp.arange(seen.shape[1])))
  return jnp.stack(masks, axis=1)


def _emit(
  decoding: Decoding, logits: jax.Array, draws: jax.Array, wanted: jax.Array, drafted: jax.Array
) -> tuple[Decoding, Emitted]:
  """Emits the leading run of `wanted` draws [B, T], or as many of them as have finite logits."""
  count = _leading(wanted & jnp.isfinite(logits).all(-1))
  failed = count < _leading(wanted)
  rows, emitted = jnp.arange(len(draws)), jnp.arange(draws.shape[1]) < count[:, None]
  token = jnp.where(count > 0, draws[rows, count - 1], decoding.token)
  finished = failed | ((count > 0) & decoding.stops[rows, token])
  decoding = decoding.replace(
    token=token,
    seen=decoding.seen.at[rows[:, None], draws].max(emitted),
    remaining=jnp.where(finished, 0, decoding.remaining - count),
  )
  return decoding, Emitted(draws, count, drafted, failed)


def _leading(flags: jax.Array) -> jax.Array:
  return jnp.cumprod(flags, axis=1, dtype=jnp.int32).sum(1, dtype=jnp.int32)
