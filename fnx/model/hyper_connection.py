"""Hyper-connections: a sublayer reads a gated mean of the streams, and writes to each of them."""

from collections.abc import Callable
from typing import TypeVar

import jax
from flax import linen as nn

from fnx.model.basics import Module, merge_last, split_last
from fnx.ops.functions import sigmoid, silu

Trail = TypeVar("Trail")


class StreamReducer(Module):
  """Reduces streams [B, T, S, D] to [B, T, D]."""

  @nn.compact
  def __call__(self, streams: jax.Array) -> jax.Array:
    return _mixed(self, self.norm("hc_norm", streams, per_stream=True))


class HyperConnection(Module):
  @nn.compact
  def __call__(
    self, streams: jax.Array, sublayer: Callable[[jax.Array], tuple[jax.Array, Trail]]
  ) -> tuple[jax.Array, Trail]:
    count = self.config.hc_count
    normed = self.norm("hc_norm", streams, per_stream=True)
    gates = self.linear("block_inject_weight", merge_last(normed), count)
    output, trail = sublayer(_mixed(self, normed))

    def inject(streams: jax.Array, output: jax.Array, gates: jax.Array) -> jax.Array:
      return streams + 2 * sigmoid(gates / count)[:, None] * output[None]

    return self.tokenwise(inject, streams, output, gates), trail


def _mixed(module: Module, normed: jax.Array) -> jax.Array:
  count, width = normed.shape[-2:]
  low = module.linear("input_mix_weight_down", merge_last(normed), module.config.hc_lowrank)
  low = module.tokenwise(lambda low: silu(low / count), low)
  gates = module.linear("input_mix_weight_up", low, count * width)
  return module.ops.gated_mean(split_last(gates, count), normed)
