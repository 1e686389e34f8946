"""What the model remembers, what a call would change, and `commit`, which joins the two."""

from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from flax import struct

from fnx import ops
from fnx.config import LINEAR
from fnx.model.basics import Module
from fnx.model.parts import STOCK
from fnx.ops.replaceable import Writes


class MixerTrail(Protocol):
  def with_caches(self, other: "MixerTrail | None") -> Self:
    """With the append-only caches of another state or trail of its layer, or with none."""


class MixerState(MixerTrail, Protocol):
  def committed(self, trail: Any, counts: jax.Array) -> Self:
    """After each row's first counts [B] tokens of its layer's trail."""


Mixed = tuple[jax.Array, MixerTrail]  # a mixer's outputs [B, T, ...], and its trail


class _WithoutCaches(struct.PyTreeNode):
  def with_caches(self, other: MixerTrail | None) -> Self:
    return self


class RecurrentTrail(_WithoutCaches):
  writes: Writes
  window: jax.Array | None  # [B, W + T, D]


class RecurrentState(_WithoutCaches):
  memory: Any  # a `Mixer`'s. The stock one is [B, H, key width, value width], in float32.
  window: jax.Array | None  # [B, W, D], the latest inputs of a DeltaNet layer's convolution

  def committed(self, trail: RecurrentTrail, counts: jax.Array) -> "RecurrentState":
    memory = trail.writes.applied(self.memory, counts)
    return RecurrentState(memory, _slid(self.window, trail.window, counts))


class AttentionState(struct.PyTreeNode):
  """It is its own trail, with T more tokens. What lies past a row's length is never read."""

  keys: Any  # [B, C, key heads, D], or under a codec a pytree
  values: Any
  pooled: jax.Array  # [B, blocks, index width], an index key per finished block
  window: jax.Array  # [B, block - 1, index width], the latest raw index keys

  def committed(self, trail: "AttentionState", counts: jax.Array) -> "AttentionState":
    return trail.replace(window=_slid(self.window, trail.window, counts))

  def with_caches(self, other: MixerTrail | None) -> Self:
    caches = {name: other and getattr(other, name) for name in ("keys", "values", "pooled")}
    return self.replace(**caches)


class LayerState(struct.PyTreeNode):
  mixer: MixerState
  ple_window: jax.Array | None  # [B, W, S * D], in a PLE layer


class LayerTrail(struct.PyTreeNode):
  mixer: MixerTrail
  ple_window: jax.Array | None  # [B, W + T, S * D]


class State(struct.PyTreeNode):
  """All that the model remembers of B sequences."""

  length: jax.Array  # [B], the tokens committed so far
  history: jax.Array  # [B, ngram_size - 1], the latest of them
  layers: tuple[LayerState, ...]
  # [B, block, 3], of the latest tokens, as `positions.py` defines them. The draft head has none.
  shifts: jax.Array | None = None

  def has_room(self, indices: jax.Array) -> jax.Array:
    """Whether the caches hold the tokens at indices [B, T]."""
    caches = [x.mixer.keys for x in self.layers if isinstance(x.mixer, AttentionState)]
    return indices < min((x.shape[1] for x in jax.tree.leaves(caches)), default=2**31 - 1)


class Trail(struct.PyTreeNode):
  """What each of T tokens would change in a state."""

  history: jax.Array  # [B, ngram_size - 1 + T]
  layers: tuple[LayerTrail, ...]
  streams: tuple[jax.Array, ...]  # [B, T, S, D] after each layer; the draft head reads the last
  gathered: jax.Array  # [B], False where the table could not be read
  shifts: jax.Array  # [B, block + T, 3]
  reply_start: Any = 0  # [B], as `forward` was told
  experts: jax.Array | None = None  # [B, T, layers, K], if `forward` ran them for every token


def commit(state: State, trail: Trail, kept: jax.Array | int) -> State:
  """Advances each row by its first kept [B] tokens of the trail; zero is a full rollback.

  `kept` is data, not a shape, so one compilation serves every accepted length.
  """
  tokens = trail.history.shape[1] - state.history.shape[1]
  counts = jnp.broadcast_to(jnp.clip(jnp.asarray(kept, jnp.int32), 0, tokens), state.length.shape)
  layers = tuple(
    LayerState(
      old.mixer.committed(new.mixer, counts), _slid(old.ple_window, new.ple_window, counts)
    )
    for old, new in zip(state.layers, trail.layers, strict=True)
  )
  history = _slid(state.history, trail.history, counts)
  return State(state.length + counts, history, layers, _slid(state.shifts, trail.shifts, counts))


def _slid(window: jax.Array | None, longer: jax.Array | None, counts: jax.Array) -> Any:
  """A window [B, W, ...], moved on by counts [B] along the `longer` one that begins with it."""
  if window is None:
    return None
  slots = counts[:, None] + jnp.arange(window.shape[1])
  return jax.vmap(lambda row, slots: row[slots])(longer, slots)


def initial_state(model: Module, batch: int, capacity: int) -> State:
  """The trunk's state before any token, with room for `capacity` tokens in each row."""
  config = model.config
  model.parts.check_fit(config)
  ple_span = (config.ple_conv_kernel_size - 1) * config.ngram_size
  ple_shape = (batch, ple_span, config.hc_count * config.hidden_size)
  layers = tuple(
    LayerState(
      _empty_mixer(model.clone(layer=i), batch, capacity),
      jnp.zeros(ple_shape, jnp.float32) if i + 1 in config.ple_layer_ids else None,
    )
    for i in range(len(config.layer_types))
  )
  history = jnp.full((batch, config.ngram_size - 1), config.eos_token_id, jnp.int32)
  shifts = jnp.zeros((batch, config.indexer_compress_ratio, 3), jnp.int32)
  return State(jnp.zeros(batch, jnp.int32), history, layers, shifts)


def initial_draft_state(model: Module, batch: int, capacity: int) -> State:
  """The same for the draft head, which knows nothing of n-grams or images."""
  head = model.clone(config=model.config.of_the_draft_head, parts=STOCK)
  state = initial_state(head, batch, capacity)
  return state.replace(history=state.history[:, :0], shifts=None)


def _empty_mixer(layer: Module, batch: int, capacity: int) -> MixerState:
  config = layer.config
  is_linear = config.layer_types[layer.layer] == LINEAR
  if is_linear or layer.layer in layer.parts.mixers:
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    window = jnp.zeros((batch, config.linear_conv_kernel_dim - 1, 2 * keys + values), jnp.float32)
    memory = layer.ops.empty_memory(layer.parts.mixer_at(layer.site), layer.site, batch)
    return RecurrentState(memory, window if is_linear else None)
  block = config.indexer_compress_ratio
  shape = batch, capacity, config.num_key_value_heads, config.head_dim
  codec: Any = layer.parts.cache_codec
  return AttentionState(
    keys=ops.empty_cache(codec, layer.dtype, *shape),
    values=ops.empty_cache(codec, layer.dtype, *shape),
    pooled=jnp.zeros(
      (batch, -(-capacity // block), config.indexer_head_dim), ops.cache_dtype(layer.dtype)
    ),
    window=jnp.zeros((batch, block - 1, config.indexer_head_dim), jnp.float32),
  )
