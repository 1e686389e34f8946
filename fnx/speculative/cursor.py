"""What each row's request asks for, how far it has come, and what it emits in a step."""

from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fnx.speculative.sampler import Sampler


class Emitted(struct.PyTreeNode):
  tokens: jax.Array  # [B, T], of which the first `count` are output
  count: jax.Array  # [B]
  drafted: jax.Array  # [B], drafts verified; count - 1 of them were accepted
  failed: jax.Array  # [B], whether the token after those met logits that are not finite
  logits: jax.Array | None = None  # [B, T, V], the model's own, that each token was drawn from
  experts: jax.Array | None = None  # [B, T, layers, K], of the tokens that gave those logits


class Cursor(struct.PyTreeNode):
  sampler: Sampler
  stops: Any  # [B, V], a mask
  remaining: Any  # [B], tokens that may still be emitted; 0 once a row has finished
  depth: Any  # [B], the most drafts to verify in a round
  token: Any  # [B], the latest emitted; the state does not hold it yet

  @classmethod
  def of(cls, sampler: Sampler, max_tokens: int, depth: int, stops: Iterable[int] = ()) -> Self:
    """One row that has emitted nothing."""
    is_stop = np.zeros_like(sampler.in_prompt)
    is_stop[0, list(stops)] = True
    remaining, depths, token = np.array([[max_tokens], [depth], [0]], np.int32)
    return cls(sampler, is_stop, remaining, depths, token)

  def emit(
    self, logits: jax.Array, tokens: jax.Array, drafts: jax.Array, drafted: jax.Array
  ) -> tuple[Self, Emitted]:
    """Of tokens [B, T], one counts if each before it equals its draft and is no stop."""
    offsets = jnp.arange(tokens.shape[1])
    leads_on = (drafts == tokens[:, :-1]) & ~jnp.take_along_axis(self.stops, drafts, axis=1)
    wanted = jnp.pad(leads_on, [(0, 0), (1, 0)], constant_values=True)
    wanted &= offsets < jnp.minimum(self.remaining, drafted + 1)[:, None]
    count = leading(wanted & jnp.isfinite(logits).all(-1))
    failed = count < leading(wanted)

    rows = jnp.arange(len(tokens))
    token = jnp.where(count > 0, tokens[rows, count - 1], self.token)
    finished = failed | ((count > 0) & self.stops[rows, token])
    cursor = self.replace(
      token=token,
      remaining=jnp.where(finished, 0, self.remaining - count),
      sampler=self.sampler.after(tokens, offsets < count[:, None]),
    )
    verified = jnp.clip(self.remaining - 1, 0, drafted)
    return cursor, Emitted(tokens, count, verified, failed, logits)


def leading(flags: jax.Array) -> jax.Array:
  """How many [B] of each row's flags [B, T] come before its first that is false."""
  return jnp.cumprod(flags, axis=1, dtype=jnp.int32).sum(1, dtype=jnp.int32)
