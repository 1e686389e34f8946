"""One decoder layer: a token mixer and a mixture of experts, each inside a hyper-connection."""

import jax
from flax import linen as nn

from fnx.model.attention import SparseAttention
from fnx.model.basics import Part, pick_tokens
from fnx.model.delta_net import GatedDeltaNet
from fnx.model.hyper_connection import HyperConnection
from fnx.model.moe import MixtureOfExperts
from fnx.model.ple import PerLayerEmbedding
from fnx.model.state import DeltaState, LayerState, LayerTrail


class DecoderLayer(Part):
  @nn.compact
  def __call__(
    self,
    streams: jax.Array,
    state: LayerState,
    length: jax.Array,
    rows: jax.Array | None = None,
    wanted: jax.Array | None = None,
  ) -> tuple[jax.Array, LayerTrail]:
    """`rows` are the n-gram rows of a PLE layer. The state's type says which mixer runs.

    With `wanted` [B, N], only the tokens at those offsets pass the experts, which keep no state.
    """
    ple_window = None
    if rows is not None:
      streams, ple_window = self.child(PerLayerEmbedding, "ple")(streams, rows, state.ple_window)

    context: tuple[jax.Array, ...]
    if isinstance(state.mixer, DeltaState):
      mixer = self.child(GatedDeltaNet, "linear_attn")
      context = ()
    else:
      mixer = self.child(SparseAttention, "self_attn")
      context = (length,)
    streams, mixer_trail = self.child(HyperConnection, "attn_hyper_connection")(
      streams, lambda x: mixer(x, state.mixer, *context)
    )

    if wanted is not None:
      streams = pick_tokens(streams, wanted)
    mlp = self.child(MixtureOfExperts, "mlp")
    streams, _ = self.child(HyperConnection, "mlp_hyper_connection")(
      streams, lambda x: (mlp(x), None)
    )
    return streams, LayerTrail(mixer_trail, ple_window)
