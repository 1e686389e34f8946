"""Partial rotary embeddings, with YaRN. Each pair of channels turns with one of three positions."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from fnx.config import Config, Rope
from fnx.model.positions import Positions
from fnx.system import decimals


def rotate(config: Config, x: jax.Array, position: jax.Array) -> jax.Array:
  """Rotates the leading channels of one token's x [..., D], by a position for each pair."""
  angles = position.astype(jnp.float32) * _frequencies(config)
  return turn(x, angles, _amplitude(config.rope_parameters))


def turn(x: jax.Array, angles: jax.Array, amplitude: float = 1.0) -> jax.Array:
  """Channel i of x [..., D] pairs with channel i + len(angles)."""
  cos = jnp.cos(angles) * amplitude
  sin = jnp.sin(angles) * amplitude
  first, second, rest = jnp.split(x, [len(angles), 2 * len(angles)], axis=-1)
  return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def by_pair(config: Config, positions: Positions) -> jax.Array:
  """What `rotate` takes: [B, T, pairs]."""
  pairs = np.arange(len(_frequencies(config)))
  axes = pairs % 3
  axes[pairs // 3 >= np.array(config.rope_parameters.mrope_section)[axes]] = 0
  return positions.indices[..., None] + positions.shifts[..., axes]


@functools.cache
def periods_of(theta: float, width: int) -> np.ndarray:
  """Rounded to float32 at each step, as in transformers: a long position magnifies one ulp."""
  exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
  return np.array([decimals.power(theta, exponent) for exponent in exponents], np.float32)


def _frequencies(config: Config) -> np.ndarray:
  rope = config.rope_parameters
  width = config.rotary_dim
  periods = periods_of(rope.rope_theta, width)
  if rope.rope_type == "default":
    return 1 / periods

  def pair_that_turns(times: float) -> float:
    period = rope.original_max_position_embeddings / (2 * math.pi * times)
    return width / 2 * (decimals.log(period) / decimals.log(rope.rope_theta))

  low = pair_that_turns(rope.beta_fast)
  high = pair_that_turns(rope.beta_slow)
  if rope.truncate:
    low = math.floor(low)
    high = math.ceil(high)
  low = max(low, 0)
  high = min(high, width - 1)
  pairs = np.arange(len(periods), dtype=np.float32)
  unscaled = 1 - np.clip((pairs - low) / ((high - low) or 0.001), 0, 1)
  return 1 / (rope.factor * periods) * (1 - unscaled) + 1 / periods * unscaled


def _amplitude(rope: Rope) -> float:
  if rope.rope_type == "default":
    return 1.0
  if rope.attention_factor is not None:
    return rope.attention_factor
  growth = 0.1 * decimals.log(rope.factor)
  if rope.mscale and rope.mscale_all_dim:
    return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
  return 1 + growth
