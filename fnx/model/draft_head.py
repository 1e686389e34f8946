"""The MTP head. Its row i reads the streams at i and token i + 1, and predicts token i + 2."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from fnx.model.basics import Module, merge_last
from fnx.model.hyper_connection import StreamReducer
from fnx.model.layer import DecoderLayer
from fnx.model.state import LayerState, LayerTrail
from fnx.model.step import Step


class DraftHead(Module):
  @nn.compact
  def __call__(
    self, streams: jax.Array, embedded: jax.Array, state: LayerState, step: Step
  ) -> tuple[jax.Array, jax.Array, LayerTrail]:
    """Returns the input of `lm_head`, the head's own streams, and its layer's trail."""
    width = self.config.hidden_size
    if self.config.mtp_hidden_norm == "joint":
      normed = self.norm("pre_fc_norm_hidden", merge_last(streams)).reshape(streams.shape)
    else:
      normed = self.norm("pre_fc_norm_hidden", streams, per_stream=True)
    token = self.linear("fc_embedding", self.norm("pre_fc_norm_embedding", embedded), width)
    streams = self.tokenwise(jnp.add, self.linear("fc_hidden", normed, width), token[:, :, None])
    streams, trail = self.child(DecoderLayer, "layers_0", layer=0)(streams, state, step)
    return self.child(StreamReducer, "hyper_connection_mixer")(streams), streams, trail
