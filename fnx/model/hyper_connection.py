"""Hyper-connections: a block reads a gated mean of the streams, and writes to each of them."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn

from fnx import ops
from fnx.model.basics import Part, merge_last, split_last


class Mixer(Part):
  """Reduces streams [B, T, S, D] to [B, T, D]."""

  @nn.compact
  def __call__(self, streams: jax.Array) -> jax.Array:
    return _mix(self, self.norm("hc_norm", streams, per_stream=True))


class HyperConnection(Part):
  @nn.compact
  def __call__(
    self, streams: jax.Array, block: Callable[[jax.Array], tuple[jax.Array, Any]]
  ) -> tuple[jax.Array, Any]:
    """Runs `block` on the mixed streams. Returns the new streams and the block's trail."""
    count = self.config.hc_count
    normed = self.norm("hc_norm", streams, per_stream=True)
    output, trail = block(_mix(self, normed))
    gates = self.linear("block_inject_weight", merge_last(normed), count)

    def inject(streams: jax.Array, output: jax.Array, gates: jax.Array) -> jax.Array:
      return streams + 2 * jax.nn.sigmoid(gates / count)[:, None] * output[None]

    return self.tokenwise(inject, streams, output, gates), trail


def _mix(part: Part, normed: jax.Array) -> jax.Array:
  count, flat = part.config.hc_count, merge_last(normed)
  low = part.linear("input_mix_weight_down", flat, part.config.hc_lowrank)
  low = part.tokenwise(lambda low: jax.nn.silu(low / count), low)
  gates = split_last(part.linear("input_mix_weight_up", low, flat.shape[-1]), count)
  return ops.gated_mean(gates, normed, **part.form)
