"""Functions for one token, in primitives. JAX may change how it spells its own, and so the bits."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

sigmoid = lax.logistic


def silu(x: Array) -> Array:
  return x * sigmoid(x)


@jax.custom_jvp
def softplus(x: Array) -> Array:
  return lax.max(x, jnp.zeros_like(x)) + lax.log1p(lax.exp(-lax.abs(x)))


softplus.defjvps(lambda tangent, _, x: tangent * sigmoid(x))  # the formula's own is wrong at 0


def erf_gelu(x: Array) -> Array:
  return 0.5 * x * lax.erfc(x * -math.sqrt(0.5))


def tanh_gelu(x: Array) -> Array:
  """(1 + tanh(u)) / 2 is the sigmoid of 2u."""
  slope = 2 * math.sqrt(2 / math.pi)
  return x * sigmoid(x * (slope + 0.044715 * slope * (x * x)))


def fading(x: Array) -> Array:
  """The exponential of a decay, as the kernels' delta rule takes it."""
  return jnp.where(x < -64, 0, lax.exp(x))


def mean(x: Array, axis: int = -1) -> Array:
  """It keeps the axis."""
  return x.sum(axis, keepdims=True) / x.shape[axis]


def unit_rms(x: Array, eps: float) -> Array:
  return x * lax.rsqrt(mean(x * x) + eps)


def inverse_root(width: int) -> float:
  return 1 / math.sqrt(width)  # a power would be libm's
