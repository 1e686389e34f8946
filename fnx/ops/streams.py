"""The two ops on a token's streams that run often enough to have kernels."""

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.backends import isa_for
from fnx.ops.cpu import calls
from fnx.ops.loops import tokenwise


def unit_rms(x: jax.Array, eps: float) -> jax.Array:
  return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def rms_norm(
  x: jax.Array, offsets: jax.Array, eps: float, *, exact: bool = True, backend: str = "auto"
) -> jax.Array:
  """Normalises the last axis of x [B, T, ...], and scales it by 1 + offsets [D] or [S, D]."""
  if isa := isa_for(backend, exact):
    return calls.rms_norm(isa, x, offsets, eps)
  return tokenwise(lambda x: unit_rms(x, eps) * (1 + offsets), x, exact=exact)


def gated_mean(
  gates: jax.Array, x: jax.Array, *, exact: bool = True, backend: str = "auto"
) -> jax.Array:
  """The mean over the streams of sigmoid(gates) * x, both [B, T, S, D]."""
  if isa := isa_for(backend, exact):
    return calls.gated_mean(isa, gates, x)
  return tokenwise(lambda gates, x: (jax.nn.sigmoid(gates) * x).mean(0), gates, x, exact=exact)
