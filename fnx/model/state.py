"""What the model remembers, what a call would change, and `commit`, which joins the two."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from fnx import ops
from fnx.config import LINEAR
from fnx.model.basics import Part


class DeltaState(struct.PyTreeNode):
  memory: jax.Array  # [B, H, key width, value width], float32 in both dtypes
  window: jax.Array  # [B, W, D], the convolution's latest inputs


class DeltaTrail(struct.PyTreeNode):
  """Each token's write to the memory, which is far smaller than a memory per token."""

  window: jax.Array  # [B, W + T, D]
  keys: jax.Array  # [B, T, H, key width]
  deltas: jax.Array  # [B, T, H, value width]
  log_decays: jax.Array  # [B, T, H]
  # It comes with the writes, since a commit must round as the forward pass did.
  write: Callable[..., jax.Array] = struct.field(pytree_node=False)

  def written(self, memory: jax.Array, stop: jax.Array, start: jax.Array | int = 0) -> jax.Array:
    return self.write(memory, self.keys, self.deltas, self.log_decays, stop, start)


class AttentionState(struct.PyTreeNode):
  """Also serves as QSA's trail, with a window that is T longer."""

  keys: jax.Array  # [B, C, key heads, D]; this and the next two are append-only caches
  values: jax.Array  # [B, C, key heads, D]
  pooled: jax.Array  # [B, blocks, index width], an index key per finished block
  window: jax.Array  # [B, block - 1, index width], the latest raw index keys


class LayerState(struct.PyTreeNode):
  mixer: DeltaState | AttentionState
  ple_window: jax.Array | None  # [B, W, S * D]


class LayerTrail(struct.PyTreeNode):
  mixer: DeltaTrail | AttentionState
  ple_window: jax.Array | None  # [B, W + T, S * D]


class State(struct.PyTreeNode):
  length: jax.Array  # [B], the tokens committed so far
  history: jax.Array  # [B, ngram_size - 1], the latest of them
  layers: tuple[LayerState, ...]

  def has_room(self, offsets: jax.Array) -> jax.Array:
    """Whether the caches hold the tokens that lie `offsets` [B, T] past the lengths."""
    fits = jnp.ones((len(self.length), offsets.shape[1]), bool)
    for layer in self.layers:
      if isinstance(layer.mixer, AttentionState):
        fits &= self.length[:, None] + offsets < layer.mixer.keys.shape[1]
    return fits


class Trail(struct.PyTreeNode):
  history: jax.Array  # [B, ngram_size - 1 + T]
  layers: tuple[LayerTrail, ...]
  streams: tuple[jax.Array, ...]  # [B, T, S, D] after each layer; the draft head reads the last
  gathered: jax.Array  # [B], False where the table could not be read


def initial_state(model: Part, batch: int, capacity: int) -> State:
  """The trunk's state before any token, with room for `capacity` tokens in each row."""
  config = model.config
  ple_span = (config.ple_conv_kernel_size - 1) * config.ngram_size
  ple_shape = (batch, ple_span, config.hc_count * config.hidden_size)
  layers = tuple(
    LayerState(
      _empty_delta(model, batch) if kind == LINEAR else _empty_attention(model, batch, capacity),
      jnp.zeros(ple_shape, jnp.float32) if i + 1 in config.ple_layer_ids else None,
    )
    for i, kind in enumerate(config.layer_types)
  )
  history = jnp.full((batch, config.ngram_size - 1), config.eos_token_id, jnp.int32)
  return State(jnp.zeros(batch, jnp.int32), history, layers)


def initial_draft_state(model: Part, batch: int, capacity: int) -> State:
  """The same for the draft head, which is one QSA layer with no PLE."""
  layer = LayerState(_empty_attention(model, batch, capacity), None)
  return State(jnp.zeros(batch, jnp.int32), jnp.zeros((batch, 0), jnp.int32), (layer,))


def commit(state: State, trail: Trail, kept: jax.Array | int) -> State:
  """Advances each row by its first kept [B] tokens of the trail; zero is a full rollback.

  `kept` is data, not a shape, so one compilation serves every accepted length.
  """
  tokens = trail.history.shape[1] - state.history.shape[1]
  counts = jnp.broadcast_to(jnp.clip(jnp.asarray(kept, jnp.int32), 0, tokens), state.length.shape)

  def slide(window: jax.Array, longer: jax.Array) -> jax.Array:
    slots = counts[:, None] + jnp.arange(window.shape[1])
    return jax.vmap(lambda row, slots: row[slots])(longer, slots)

  def commit_layer(layer: LayerState, new: LayerTrail) -> LayerState:
    window = slide(layer.mixer.window, new.mixer.window)
    mixer: DeltaState | AttentionState
    if isinstance(new.mixer, DeltaTrail):
      assert isinstance(layer.mixer, DeltaState)
      mixer = DeltaState(new.mixer.written(layer.mixer.memory, counts), window)
    else:
      mixer = new.mixer.replace(window=window)
    return LayerState(mixer, jax.tree.map(slide, layer.ple_window, new.ple_window))

  layers = tuple(map(commit_layer, state.layers, trail.layers))
  return State(state.length + counts, slide(state.history, trail.history), layers)


def _empty_delta(model: Part, batch: int) -> DeltaState:
  config = model.config
  heads = config.linear_num_value_heads
  key = config.linear_key_head_dim
  value = config.linear_value_head_dim
  channels = 2 * config.linear_num_key_heads * key + heads * value
  return DeltaState(
    memory=jnp.zeros((batch, heads, key, value), jnp.float32),
    window=jnp.zeros((batch, config.linear_conv_kernel_dim - 1, channels), jnp.float32),
  )


def _empty_attention(model: Part, batch: int, capacity: int) -> AttentionState:
  config = model.config
  stored = ops.cache_dtype(model.dtype)
  block = config.indexer_compress_ratio
  index_width = config.indexer_head_dim
  shape = (batch, capacity, config.num_key_value_heads, config.head_dim)
  return AttentionState(
    keys=jnp.zeros(shape, stored),
    values=jnp.zeros(shape, stored),
    pooled=jnp.zeros((batch, -(-capacity // block), index_width), stored),
    window=jnp.zeros((batch, block - 1, index_width), jnp.float32),
  )
