"""What changes the logits before a draw: a bias, penalties, and a budget for thinking.

Each is a function of the tokens before the draw, so a drafted token meets what a serial one would.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fnx.ops.sampling import Draws
from fnx.speculative.sampling import Sampling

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
    vocab_size: int,
    prompt: np.ndarray | Sequence[int] = (),
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float = 1.0,
    frequency_penalty: float = 0.0,
    thinking: Thinking | None = None,
  ) -> Self:
    """One row that has emitted nothing."""
    bias = np.zeros((1, vocab_size), np.float32)
    if logit_bias:
      bias[0, list(logit_bias)] = list(logit_bias.values())
    in_prompt = np.zeros((1, vocab_size), bool)
    in_prompt[0, np.asarray(prompt, int)] = True
    return cls(
      bias=bias,
      in_prompt=in_prompt,
      counts=np.zeros((1, vocab_size), np.int32),
      repetition=np.array([[repetition_penalty, 1 / repetition_penalty]], np.float32),
      frequency_penalty=np.array([frequency_penalty], np.float32),
      thinking=np.array([thinking or Thinking(_NEVER, 0, 0, False)], np.int32),
    )

  def draws(self, sampling: Sampling, logits: Any, positions: Any, drafts: Any) -> Draws:
    """From logits [B, T, V] at positions [B, T]. Each comes after its drafts [B, T, depth]."""
    deadline, opening, closing, is_open = (self.thinking[:, i, None] for i in range(4))

    def was_emitted(ids: jax.Array) -> jax.Array:
      return (jnp.take_along_axis(self.counts, ids, 1) > 0) | (drafts == ids[..., None]).any(-1)

    is_thinking = ((is_open > 0) | was_emitted(opening)) & ~was_emitted(closing)
    return Draws(
      logits=logits,
      positions=positions,
      forced=jnp.where(is_thinking & (positions >= deadline), closing, -1),
      drafts=drafts,
      counts=self.counts,
      in_prompt=self.in_prompt,
      bias=self.bias,
      repetition=self.repetition,
      frequency_penalty=self.frequency_penalty,
      **vars(sampling),
    )

  def after(self, tokens: jax.Array, is_emitted: jax.Array) -> Self:
    """Both are [B, T]."""
    is_id = tokens[..., None] == jnp.arange(self.counts.shape[1])
    return self.replace(counts=self.counts + (is_id & is_emitted[..., None]).sum(1, jnp.int32))
