"""The MTP head. Its row i reads the streams at i and token i + 1, and predicts token i + 2."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn

from fnx.model.basics import Part, merge_last
from fnx.model.hyper_connection import StreamReducer
from fnx.model.layer import DecoderLayer
from fnx.model.state import LayerTrail, State


class DraftHead(Part):
  @nn.compact
  def __call__(
    self, streams: jax.Array, embedded: jax.Array, state: State
  ) -> tuple[jax.Array, jax.Array, LayerTrail]:
    """Returns the input of `lm_head`, the head's own streams, and its layer's trail."""
    width = self.config.hidden_size
    if self.config.mtp_hidden_norm == "joint":
      normed = self.norm("pre_fc_norm_hidden", merge_last(streams)).reshape(streams.shape)
    else:
      normed = self.norm("pre_fc_norm_hidden", streams, per_stream=True)
    token = self.linear("fc_embedding", self.norm("pre_fc_norm_embedding", embedded), width)
    streams = self.tokenwise(jnp.add, self.linear("fc_hidden", normed, width), token[:, :, None])
    experts = self.config.mtp_num_experts or self.config.num_experts
    config = dataclasses.replace(self.config, num_experts=experts)
    layer = DecoderLayer(config, self.dtype, self.exact, self.backend, self.parts, name="layers_0")
    streams, trail = layer(streams, state.layers[0], state.length)
    hidden = self.child(StreamReducer, "hyper_connection_mixer")(streams)
    self.sow("intermediates", "hidden", hidden)
    return hidden, streams, trail
