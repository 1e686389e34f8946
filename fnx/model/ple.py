"""PLE: a token's n-gram rows, gated into each stream. The rows come from outside the model."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from fnx.model.basics import CausalConv, Module, merge_last, split_last
from fnx.model.step import Step
from fnx.ops.functions import inverse_root, sigmoid


class PerLayerEmbedding(Module):
  @nn.compact
  def __call__(
    self, streams: jax.Array, window: jax.Array, step: Step
  ) -> tuple[jax.Array, jax.Array]:
    """Returns the new streams, and the convolution's trail."""
    config = self.config
    count = config.hc_count
    width = config.hidden_size
    rows = step.rows.after(streams).values[:, :, config.ple_layer_ids.index(self.layer + 1)]
    rows = self.named("ple_embedding", rows)
    keys = split_last(self.linear("key_proj", rows, count * width), count)
    keys = self.norm("norm_key", keys, per_stream=True)
    queries = self.norm("norm_query", streams, per_stream=True)

    def gate(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
      match = (query * key).sum(-1, keepdims=True) * inverse_root(width)
      signed_root = jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6))
      return sigmoid(signed_root) * value[None]

    gated = self.tokenwise(gate, queries, keys, self.linear("value_proj", rows, width))
    conv = self.child(
      CausalConv, "conv1d", width=config.ple_conv_kernel_size, dilation=config.ngram_size
    )
    local, trail = conv(merge_last(self.norm("norm_conv", gated, per_stream=True)), window)
    summands = streams, gated, split_last(local, count)
    return self.tokenwise(lambda streams, gated, local: streams + (gated + local), *summands), trail
