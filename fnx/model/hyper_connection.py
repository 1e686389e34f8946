"""Hyper-connections: a block reads a gated mean of the streams, and writes to each of them."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn

from fnx import ops
from fnx.model.basics import Part, merge_last, split_last
from fnx.ops.functions import sigmoid, silu


class StreamReducer(Part):
  """Reduces streams [B, T, S, D] to [B, T, D]."""

  @nn.compact
  def __call__(self, streams: jax.Array) -> jax.Array:
    normed = self.norm("hc_norm", streams, per_stream=True)
    low = self.linear("input_mix_weight_down", merge_last(normed), self.config.hc_lowrank)
    return self.tap(_mix(self, normed, low))


class HyperConnection(Part):
  @nn.compact
  def __call__(
    self, streams: jax.Array, block: Callable[[jax.Array], tuple[jax.Array, Any]]
  ) -> tuple[jax.Array, Any]:
    """Runs `block` on the mixed streams. Returns the new streams and the block's trail."""
    count = self.config.hc_count
    normed = self.norm("hc_norm", streams, per_stream=True)
    low, gates = self.linears(
      merge_last(normed), input_mix_weight_down=self.config.hc_lowrank, block_inject_weight=count
    )
    output, trail = block(_mix(self, normed, low))

    def inject(streams: jax.Array, output: jax.Array, gates: jax.Array) -> jax.Array:
      return streams + 2 * sigmoid(gates / count)[:, None] * output[None]

    return self.tokenwise(inject, streams, output, gates), trail


def _mix(part: Part, normed: jax.Array, low: jax.Array) -> jax.Array:
  count, width = normed.shape[-2:]
  low = part.tokenwise(lambda low: silu(low / count), low)
  gates = split_last(part.linear("input_mix_weight_up", low, count * width), count)
  return ops.gated_mean(gates, normed, **part.form)
