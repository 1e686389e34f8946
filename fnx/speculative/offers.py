"""What the host has found to be worth verifying, as data for a call's rounds."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

GRADES = 16  # of confidence, each with a chance of its own
COPIED = 64  # tokens that lookup gives ahead


class Offer(struct.PyTreeNode):
  """A draft *survives* if it and all before it in its round are accepted."""

  limit: Any  # [B], the most drafts to take from the drafter
  chances: Any  # [GRADES], that a draft of each confidence holds if those before it do
  least_to_verify: Any  # the chance of surviving that repays a draft's column
  least_to_go_on: Any  # that which repays asking the drafter for another
  copied: Any  # [B, COPIED], lookup's guess of what comes next
  copied_at: Any  # [B], the position of its first token
  copied_limit: Any  # [B], the most of it to verify in a round

  @classmethod
  def of_nothing(cls, batch: int) -> Self:
    limit, copied_at, copied_limit = np.zeros((3, batch), np.int32)
    chances = np.zeros(GRADES, np.float32)
    copied = np.zeros((batch, COPIED), np.int32)
    return cls(limit, chances, np.float32(0), np.float32(0), copied, copied_at, copied_limit)

  def survivals(self, confidence: jax.Array) -> jax.Array:
    """Of the drafts with this confidence [B, depth]."""
    chances = jnp.where(confidence > 0, jnp.asarray(self.chances)[grade_of(confidence)], 0)
    return jnp.cumprod(chances, axis=1)

  def with_copies(
    self, position: jax.Array, drafts: jax.Array, drafted: jax.Array
  ) -> tuple[jax.Array, jax.Array]:
    """Puts lookup's in the place of some rows' drafts [B, depth], which begin at position [B]."""
    places = (position - self.copied_at)[:, None] + jnp.arange(drafts.shape[1])
    copies = jnp.take_along_axis(self.copied, places, axis=1, mode="clip")
    is_copying = self.copied_limit > 0
    drafts = jnp.where(is_copying[:, None], copies, drafts)
    return drafts, jnp.where(is_copying, self.copied_limit, drafted)

  def is_spent(self, count: jax.Array) -> jax.Array:
    """Whether a round that emitted count [B] tokens has parted from a copy."""
    return ((self.copied_limit > 0) & (count <= self.copied_limit)).any()


def blanked(window: jax.Array, counts: jax.Array) -> jax.Array:
  """All but each row's first counts [B] tokens get an id that embeds as NaN.

  That stays in their own columns, and the CPU's products skip those. So one program serves any
  number of drafts, and pays for little more than the ones that it verifies.
  """
  return jnp.where(jnp.arange(window.shape[1])[None] < counts[:, None], window, -1)


def grade_of(confidence: Any) -> Any:
  return (confidence * GRADES).clip(0, GRADES - 1).astype(np.int32)
