"""Sampling whose noise is a function of (seed, position, token id), by the Gumbel-max trick.

The bias, the penalties and the budget for thinking depend only on the tokens before a draw. So a
drafted token meets just what a serial one would.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fnx import ops
from fnx.ops import Backend
from fnx.ops.sampling import Drawn, Draws, seed_words


class Thinking(NamedTuple):
  deadline: int = 2**31 - 1  # the position at which thinking that is still open is closed
  opening: int = 0  # the ids of <think> and </think>
  closing: int = 0
  is_open: bool = False  # at the end of the prompt


class Sampler(struct.PyTreeNode):
  """For each batch row. All but `thinking` are as in `Draws`, and being data, compile nothing."""

  counts: Any
  in_prompt: Any
  bias: Any
  repetition: Any
  frequency_penalty: Any
  presence_penalty: Any
  temperature: Any
  top_k: Any
  top_p: Any
  min_p: Any
  seed: Any
  thinking: Any  # [B, 4], the fields of `Thinking`

  @classmethod
  def of(
    cls,
    vocab_size: int,
    prompt: np.ndarray | Sequence[int] = (),
    *,
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    thinking: Thinking | None = None,
    **floats: float,
  ) -> Self:
    """One row that has emitted nothing."""
    bias = np.zeros(vocab_size, np.float32)
    if logit_bias:
      bias[list(logit_bias)] = list(logit_bias.values())
    neutral = {
      "frequency_penalty": 0,
      "presence_penalty": 0,
      "temperature": 0,
      "top_p": 1,
      "min_p": 0,
    }
    row = cls(
      counts=np.zeros(vocab_size, np.int32),
      in_prompt=np.bincount(np.asarray(prompt, int), minlength=vocab_size) > 0,
      bias=bias,
      repetition=np.array([repetition_penalty, 1 / repetition_penalty], np.float32),
      top_k=np.int32(top_k),
      seed=seed_words(seed),
      thinking=np.array(thinking or Thinking(), np.int32),
      **{name: np.float32(value) for name, value in (neutral | floats).items()},
    )
    return jax.tree.map(lambda x: x[None], row)

  def draws(self, logits: Any, positions: Any, drafts: Any) -> Draws:
    """From logits [B, T, V] at positions [B, T]. Each comes after its drafts [B, T, depth]."""
    settings = dict(vars(self))
    deadline, opening, closing, is_open = jnp.unstack(settings.pop("thinking")[:, None], axis=2)

    def was_emitted(ids: jax.Array) -> jax.Array:
      return (jnp.take_along_axis(self.counts, ids, 1) > 0) | (drafts == ids[..., None]).any(-1)

    is_thinking = ((is_open > 0) | was_emitted(opening)) & ~was_emitted(closing)
    forced = jnp.where(is_thinking & (positions >= deadline), closing, -1)
    return Draws(logits, positions, forced, drafts, **settings)

  def after(self, tokens: jax.Array, is_emitted: jax.Array) -> Self:
    """Both are [B, T]."""
    is_id = tokens[..., None] == jnp.arange(self.counts.shape[1])
    return self.replace(counts=self.counts + (is_id & is_emitted[..., None]).sum(1, jnp.int32))


class Drawer(NamedTuple):
  """A sampler within one round."""

  sampler: Sampler
  position: jax.Array  # [B], of the round's first draw
  backend: Backend

  def draw(self, logits: jax.Array, drafts: jax.Array, first: Any = 0, **wanted: bool) -> Drawn:
    """From logits [B, T, V]. The first of them come after `first` of the drafts [B, depth]."""
    offsets = first + jnp.arange(logits.shape[1])
    is_earlier = jnp.arange(drafts.shape[1])[None] < offsets[:, None]
    earlier = jnp.where(is_earlier[None], drafts[:, None], -1)
    draws = self.sampler.draws(logits, self.position[:, None] + offsets[None], earlier)
    return ops.draw(draws, backend=self.backend, **wanted)
