"""One decoder layer: a token mixer and a mixture of experts, each inside a hyper-connection."""

import jax

from fnx.config import LINEAR
from fnx.model.attention import ReplacedAttention, SparseAttention
from fnx.model.basics import Module
from fnx.model.delta_net import GatedDeltaNet
from fnx.model.hyper_connection import HyperConnection
from fnx.model.moe import MixtureOfExperts
from fnx.model.ple import PerLayerEmbedding
from fnx.model.state import LayerState, LayerTrail
from fnx.model.step import Step


class DecoderLayer(Module):
  def setup(self) -> None:
    self.ple = self.child(PerLayerEmbedding)
    if self.config.layer_types[self.layer] == LINEAR:
      self.mixer = self.child(GatedDeltaNet, "linear_attn")
    else:
      kind = ReplacedAttention if self.layer in self.parts.mixers else SparseAttention
      self.mixer = self.child(kind, "self_attn")
    self.attn_hyper_connection = self.child(HyperConnection)
    self.mlp = self.child(MixtureOfExperts)
    self.mlp_hyper_connection = self.child(HyperConnection)

  def __call__(
    self, streams: jax.Array, state: LayerState, step: Step
  ) -> tuple[jax.Array, LayerTrail]:
    streams, trail = self.mix(streams, state, step)
    return self.feed_forward(streams, step), trail

  def mix(self, streams: jax.Array, state: LayerState, step: Step) -> tuple[jax.Array, LayerTrail]:
    """All that looks at earlier tokens."""
    window = state.ple_window
    if window is not None:
      streams, window = self.ple(streams, window, step)
    streams, trail = self.attn_hyper_connection(streams, lambda x: self.mixer(x, state.mixer, step))
    return streams, LayerTrail(trail, window)

  def feed_forward(self, streams: jax.Array, step: Step) -> jax.Array:
    return self.mlp_hyper_connection(streams, lambda x: (self.mlp(x, step), None))[0]
