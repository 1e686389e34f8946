"""Where tokens lie for RoPE: in time, height and width.

A token's *shifts* are those three positions less its index, so they are zero until an image comes.
An image that starts at p gives its token in row r and column c the positions (p, p + r, p + c).
Whatever follows starts one past the largest of them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct


class ImageTokens(struct.PyTreeNode):
  """What images put into a step of tokens [B, T]. For a token of text, all three are zero."""

  mask: Any  # [B, T], whether the token is an image's
  vectors: Any  # [B, T, D] from the vision tower, in place of the token's embedding
  cells: Any  # [B, T, 2], its row and column in its image


class Positions(NamedTuple):
  indices: jax.Array  # [B, T]. All but RoPE goes by these.
  window: jax.Array  # [B, W + T, 3], the shifts of the latest tokens, and then of these

  @property
  def shifts(self) -> jax.Array:
    return self.window[:, -self.indices.shape[1] :]

  def of(self, indices: jax.Array) -> "Positions":
    """Of other tokens within the window."""
    slots = indices - self.indices[:, -1:] - 1 + self.window.shape[1]
    return Positions(indices, jax.vmap(lambda row, slots: row[slots])(self.window, slots))


def extended(shifts: jax.Array, width: int, images: ImageTokens | None) -> jax.Array:
  """A state's shifts [B, W, 3], followed by those of the next `width` tokens."""
  last = shifts[:, -1:]
  if images is None:
    new = jnp.broadcast_to(last.max(-1, keepdims=True), (len(shifts), width, 3))
    return jnp.concatenate([shifts, new], axis=1)
  cells = jnp.asarray(images.cells, jnp.int32)
  previous = jnp.concatenate([last[..., 1:] - last[..., :1], cells[:, :-1]], axis=1)
  # Inside an image the index moves on, and time stands still.
  moves = jnp.where(cells.any(-1), -1, previous.max(-1))
  time = last[..., :1] + jnp.cumsum(moves, axis=1)[..., None]
  return jnp.concatenate([shifts, jnp.concatenate([time, time + cells], axis=-1)], axis=1)
