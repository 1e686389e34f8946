"""What changes the logits before a draw: a bias, penalties, and a budget for thinking.

Each is a function of the tokens before the draw, so a drafted token meets what a serial one would.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

_LARGEST = 3e38
_NEVER = 2**31 - 1


class Thinking(NamedTuple):
  deadline: int  # the position at which thinking that is still open is closed
  opening: int  # the ids of <think> and </think>
  closing: int
  is_open: bool  # at the end of the prompt


class Steering(struct.PyTreeNode):
  """Settings for each batch row, and the one thing that they must remember."""

  bias: Any  # [B, V]
  in_prompt: Any  # [B, V], a mask
  counts: Any  # [B, V], how often each id has been emitted
  repetition: Any  # [B, 2], the factors for a negative and for a positive logit
  frequency_penalty: Any  # [B]
  thinking: Any  # [B, 4], the fields of `Thinking`

  @classmethod
  def of(
    cls,
    prompt: np.ndarray,
    vocab_size: int,
    logit_bias: Mapping[int, float],
    repetition_penalty: float,
    frequency_penalty: float,
    thinking: Thinking | None,
  ) -> Self:
    """One row that has emitted nothing."""
    bias = np.zeros((1, vocab_size), np.float32)
    bias[0, list(logit_bias)] = list(logit_bias.values())
    in_prompt = np.zeros((1, vocab_size), bool)
    in_prompt[0, prompt] = True
    return cls(
      bias=bias,
      in_prompt=in_prompt,
      counts=np.zeros((1, vocab_size), np.int32),
      repetition=np.array([[repetition_penalty, 1 / repetition_penalty]], np.float32),
      frequency_penalty=np.array([frequency_penalty], np.float32),
      thinking=np.array([thinking or Thinking(_NEVER, 0, 0, False)], np.int32),
    )

  def steered(self, logits: jax.Array, positions: jax.Array, counts: jax.Array) -> jax.Array:
    """Of logits [B, T, V] at positions [B, T], before which each id was emitted `counts` times."""
    logits += self.bias[:, None]
    shrink, grow = (self.repetition[:, i, None, None] for i in (1, 0))
    factors = jnp.where(logits < 0, grow, shrink)
    is_repeated = self.in_prompt[:, None] | (counts > 0)
    penalised = _rounded(logits * jnp.where(is_repeated, factors, 1))
    logits = penalised - _rounded(counts * self.frequency_penalty[:, None, None])

    deadline, opening, closing, is_open = (self.thinking[:, i, None, None] for i in range(4))
    has_opened, has_closed = (jnp.take_along_axis(counts, x, 2) > 0 for x in (opening, closing))
    must_close = ((is_open > 0) | has_opened) & ~has_closed & (positions[..., None] >= deadline)
    only_closing = jnp.where(jnp.arange(logits.shape[2]) == closing, 0, -jnp.inf)
    return jnp.where(must_close, only_closing, logits)

  def counts_before_each(self, drafts: jax.Array) -> jax.Array:
    """The counts [B, depth + 1, V] that each draw would find, were all drafts accepted."""
    counts = [jnp.asarray(self.counts)]
    for draft in drafts.T:
      counts.append(counts[-1] + (draft[:, None] == jnp.arange(self.counts.shape[1])))
    return jnp.stack(counts, axis=1)

  def after(self, tokens: jax.Array, is_emitted: jax.Array) -> Self:
    """Both are [B, T]."""
    is_id = tokens[..., None] == jnp.arange(self.counts.shape[1])
    return self.replace(counts=self.counts + (is_id & is_emitted[..., None]).sum(1, jnp.int32))


def _rounded(product: jax.Array) -> jax.Array:
  """XLA would fuse the product with the sum after it at some shapes, and round it at others."""
  return jnp.clip(product, -_LARGEST, _LARGEST)
