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
from fnx.errors import check_choice, check_integer, check_number
from fnx.ops import Backend
from fnx.ops.sampling import Drawn, Draws, seed_words

LARGEST = 1e30
RANGES = {
  "temperature": (0, LARGEST),
  "top_k": (0, 2**31 - 1),
  "top_p": (0, 1),
  "min_p": (0, 1),
  "presence_penalty": (-LARGEST, LARGEST),
  "repetition_penalty": (1 / LARGEST, LARGEST),
  "frequency_penalty": (-LARGEST, LARGEST),
}


def check_sampling(settings: Mapping[str, Any]) -> None:
  """For keywords of `Sampler.of` that shape the distribution."""
  for name, value in settings.items():
    check_choice("a setting of the sampler", name, (*RANGES, "logit_bias"))
    if name in RANGES:
      (check_integer if name == "top_k" else check_number)(name, value, *RANGES[name])  # type: ignore[arg-type]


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
    return ops.draw(self._draws(logits, drafts, first), backend=self.backend, **wanted)

  def log_probabilities(self, logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """With which it draws tokens [B, T], each after those before it."""
    draws = self._draws(logits, tokens, 0)
    return ops.sampled_log_probabilities(draws, tokens, backend=self.backend)

  def _draws(self, logits: jax.Array, drafts: jax.Array, first: Any) -> Draws:
    offsets = first + jnp.arange(logits.shape[1])
    is_earlier = jnp.arange(drafts.shape[1])[None] < offsets[:, None]
    earlier = jnp.where(is_earlier[None], drafts[:, None], -1)
    return self.sampler.draws(logits, self.position[:, None] + offsets[None], earlier)
