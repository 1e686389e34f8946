"""One decoder layer: a token mixer and a mixture of experts, each inside a hyper-connection."""

import functools

import jax
from flax import linen as nn

from fnx.config import LINEAR
from fnx.model.attention import SparseAttention
from fnx.model.basics import Part, pick_tokens
from fnx.model.delta_net import GatedDeltaNet
from fnx.model.hyper_connection import HyperConnection
from fnx.model.moe import MixtureOfExperts
from fnx.model.ple import PerLayerEmbedding
from fnx.model.state import LayerState, LayerTrail


class DecoderLayer(Part):
  @nn.compact
  def __call__(
    self,
    streams: jax.Array,
    state: LayerState,
    length: jax.Array,
    rows: jax.Array | None = None,
    wanted: jax.Array | None = None,
    shifts: jax.Array | None = None,
  ) -> tuple[jax.Array, LayerTrail]:
    """`rows` are the n-gram rows of a PLE layer, and `shifts` are those of a `Trail`.

    With `wanted` [B, N], only the tokens at those offsets pass the experts, which keep no state.
    """
    ple_window = None
    if rows is not None:
      streams, ple_window = self.child(PerLayerEmbedding, "ple")(streams, rows, state.ple_window)

    if self.site and self.config.layer_types[self.site.layer] == LINEAR:
      mixer = self.child(GatedDeltaNet, "linear_attn")
    else:
      mixer = functools.partial(self.child(SparseAttention, "self_attn"), shifts=shifts)
    streams, mixer_trail = self.child(HyperConnection, "attn_hyper_connection")(
      streams, lambda x: mixer(x, state.mixer, length)
    )

    if wanted is not None:
      streams = pick_tokens(streams, wanted)
    mlp = self.child(MixtureOfExperts, "mlp")
    streams, _ = self.child(HyperConnection, "mlp_hyper_connection")(
      streams, lambda x: (mlp(x), None)
    )
    return self.tap(streams), LayerTrail(mixer_trail, ple_window)
