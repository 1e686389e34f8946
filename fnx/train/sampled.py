"""The sampler as it stood at each token of a text that is already written."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnx.config import Config
from fnx.errors import FnxError, check_integer
from fnx.ops.sampling import Draws
from fnx.speculative import Sampler
from fnx.speculative.sampler import check_sampling

_NEUTRAL_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}


def sampler_for(config: Config, settings: Mapping[str, Any], knows_reply: bool) -> Sampler | None:
  """None without any setting. The temperature is 1 unless it is given."""
  if not settings:
    return None
  check_sampling(settings)
  for token in settings.get("logit_bias") or ():
    check_integer("a token id in logit_bias", token, 0, config.vocab_size - 1)
  for name, neutral in _NEUTRAL_PENALTIES.items():
    if settings.get(name, neutral) != neutral and not knows_reply:
      raise FnxError(f"{name} counts the reply's tokens, so it needs reply_start")
  return Sampler.of(config.vocab_size, **{"temperature": 1.0, **settings})


def draws(
  sampler: Sampler, logits: jax.Array, texts: jax.Array, starts: jax.Array, positions: jax.Array
) -> Draws:
  """A row for each of logits [N, V], which follow the token at positions [N] of texts [N, T]."""
  count, size = logits.shape
  indices = jnp.arange(texts.shape[1])[None]

  def tally(is_counted: jax.Array) -> jax.Array:
    zeros = jnp.zeros((count, size), jnp.int32)
    return zeros.at[jnp.arange(count)[:, None], texts].add(is_counted.astype(jnp.int32))

  is_prompt = indices < starts[:, None]
  rows = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape[1:])), sampler)
  is_emitted = ~is_prompt & (indices <= positions[:, None])
  rows = rows.replace(counts=tally(is_emitted), in_prompt=tally(is_prompt) > 0)
  return rows.draws(logits[:, None], positions[:, None] + 1, jnp.full((count, 1, 1), -1))
