"""The two ops on a token's streams that run often enough to have kernels."""

import jax
import jax.numpy as jnp

from fnx.ops.backend import Choice
from fnx.ops.gradients import differentiable
from fnx.ops.shapes import check_shapes


def rms_norm(
  x: jax.Array, offsets: jax.Array, eps: float, *, backend: Choice = "auto"
) -> jax.Array:
  """Normalises the last axis of x [B, T, ...], and scales it by 1 + offsets [D] or [S, D]."""
  check_shapes("rms_norm", (offsets, x.shape[-offsets.ndim :]))
  offsets = offsets.reshape(-1, x.shape[-1])
  rows = x.reshape(-1, *offsets.shape).astype(jnp.float32)
  return differentiable("rms_norm", backend, eps=eps)(rows, offsets).reshape(x.shape)


def gated_mean(gates: jax.Array, x: jax.Array, *, backend: Choice = "auto") -> jax.Array:
  """The mean over the streams of sigmoid(gates) * x, both [B, T, S, D]."""
  check_shapes("gated_mean", (gates, x.shape))
  *tokens, count, width = x.shape
  rows = (array.reshape(-1, count, width) for array in (gates, x))
  return differentiable("gated_mean", backend)(*rows).reshape(*tokens, width)
