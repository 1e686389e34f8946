"""A depthwise convolution over time, then SiLU."""

import jax

from fnx.ops.backend import Choice
from fnx.ops.gradients import differentiable
from fnx.ops.shapes import check_shapes


def causal_conv(
  x: jax.Array,
  window: jax.Array,
  taps: jax.Array,
  dilation: int,
  *,
  backend: Choice = "auto",
) -> tuple[jax.Array, jax.Array]:
  """Maps x [B, T, D], which follows window [B, W, D], to outputs and a trail [B, W + T, D].

  Of a channel's taps [D, N], the first meets the oldest input.
  """
  batch, _, channels = x.shape
  span = (taps.shape[-1] - 1) * dilation
  check_shapes(
    "the convolution", (window, (batch, span, channels)), (taps, (channels, taps.shape[-1]))
  )
  return differentiable("causal_conv", backend, dilation=dilation)(x, window, taps)
