"""PLE: a token's n-gram rows, gated into each stream. The rows come from outside the model."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from fnx.model.basics import CausalConv, Part, merge_last, split_last
from fnx.ops.functions import inverse_root, sigmoid


class PerLayerEmbedding(Part):
  @nn.compact
  def __call__(
    self, streams: jax.Array, rows: jax.Array, window: jax.Array
  ) -> tuple[jax.Array, jax.Array]:
    """Adds rows [B, T, ple_embed_dim] to the streams. Also returns the convolution's trail."""
    config = self.config
    count = config.hc_count
    width = config.hidden_size
    rows = self.tap(rows, "ple_embedding")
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
