"""What the model remembers, what a call would change, and `commit`, which joins the two.

Each kind of state says how it takes a trail, and what a checkpoint must copy of it.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from fnx import ops
from fnx.config import LINEAR
from fnx.model.basics import Part
from fnx.model.parts import Codec, Mixer, Site, Token
from fnx.model.positions import extended

_MIXER = "a mixer or the state_codec"


class _OfOneSize(struct.PyTreeNode):
  """A state that does not grow, so a checkpoint copies all of it."""

  def checkpoint(self) -> Self:
    return jax.tree.map(jnp.copy, self)

  def restored(self, saved: Self) -> Self:
    return saved.checkpoint()  # again, so that donating the result does not spend the checkpoint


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


class DeltaState(_OfOneSize):
  memory: jax.Array  # [B, H, key width, value width], float32 in both dtypes
  window: jax.Array  # [B, W, D], the convolution's latest inputs

  def committed(self, trail: DeltaTrail, counts: jax.Array) -> "DeltaState":
    return DeltaState(trail.written(self.memory, counts), _slid(self.window, trail.window, counts))


class MixerTrail(struct.PyTreeNode):
  """The tokens themselves, which a commit writes again."""

  window: jax.Array | None
  tokens: Token  # of arrays [B, T, ...]
  write: Callable[..., Any] = struct.field(pytree_node=False)
  form: tuple[tuple[str, Any], ...] = struct.field(pytree_node=False)  # of the forward pass


class MixerState(_OfOneSize):
  """That of a `Mixer` from outside."""

  memory: Any  # of arrays [B, ...]
  window: jax.Array | None  # in a DeltaNet layer, the convolution's

  def committed(self, trail: MixerTrail, counts: jax.Array) -> "MixerState":
    with ops.fallbacks.part(_MIXER):
      memory = ops.advance(trail.write, self.memory, trail.tokens, counts, **dict(trail.form))
    return MixerState(memory, _slid(self.window, trail.window, counts))

  def run(
    self, mixer: Mixer, tokens: Token, window: jax.Array | None, **form: Any
  ) -> tuple[jax.Array, MixerTrail]:
    with ops.fallbacks.part(_MIXER):
      outputs = ops.recur(mixer.write, mixer.read, self.memory, tokens, **form)
    return outputs, MixerTrail(window, tokens, mixer.write, tuple(form.items()))


class AttentionState(struct.PyTreeNode):
  """Also serves as QSA's trail, with a window that is T longer."""

  # The first three are append-only caches. Under a codec, keys and values are pytrees.
  keys: Any  # [B, C, key heads, D]
  values: Any  # [B, C, key heads, D]
  pooled: jax.Array  # [B, blocks, index width], an index key per finished block
  window: jax.Array  # [B, block - 1, index width], the latest raw index keys

  @property
  def capacity(self) -> int:
    return jax.tree.leaves(self.keys)[0].shape[1]

  def committed(self, trail: "AttentionState", counts: jax.Array) -> "AttentionState":
    return trail.replace(window=_slid(self.window, trail.window, counts))

  def checkpoint(self) -> Self:
    """Rows that are written later lie past the lengths, so the caches need no copy."""
    return self.replace(keys=None, values=None, pooled=None, window=jnp.copy(self.window))

  def restored(self, saved: Self) -> Self:
    return self.replace(window=jnp.copy(saved.window))


KINDS = DeltaState, MixerState, AttentionState


class LayerState(struct.PyTreeNode):
  mixer: Any  # one of the KINDS
  ple_window: jax.Array | None  # [B, W, S * D]


class LayerTrail(struct.PyTreeNode):
  mixer: Any  # that kind's trail
  ple_window: jax.Array | None  # [B, W + T, S * D]


class State(struct.PyTreeNode):
  length: jax.Array  # [B], the tokens committed so far
  history: jax.Array  # [B, ngram_size - 1], the latest of them
  layers: tuple[LayerState, ...]
  # [B, block, 3], of the latest tokens, as `positions.py` defines them. The draft head has none.
  shifts: jax.Array | None = None

  @property
  def offset(self) -> jax.Array:
    """[B], from the next token's index to its position, if it is text. It is never positive."""
    return jnp.zeros_like(self.length) if self.shifts is None else self.shifts[:, -1].max(-1)

  def has_room(self, offsets: jax.Array) -> jax.Array:
    """Whether the caches hold the tokens that lie `offsets` [B, T] past the lengths."""
    fits = jnp.ones((len(self.length), offsets.shape[1]), bool)
    for layer in self.layers:
      if isinstance(layer.mixer, AttentionState):
        fits &= self.length[:, None] + offsets < layer.mixer.capacity
    return fits


class Trail(struct.PyTreeNode):
  history: jax.Array  # [B, ngram_size - 1 + T]
  layers: tuple[LayerTrail, ...]
  streams: tuple[jax.Array, ...]  # [B, T, S, D] after each layer; the draft head reads the last
  gathered: jax.Array  # [B], False where the table could not be read
  shifts: jax.Array | None = None  # [B, block + T, 3]


def initial_state(model: Part, batch: int, capacity: int) -> State:
  """The trunk's state before any token, with room for `capacity` tokens in each row."""
  config = model.config
  model.parts.check_fit(config)
  ple_span = (config.ple_conv_kernel_size - 1) * config.ngram_size
  ple_shape = (batch, ple_span, config.hc_count * config.hidden_size)
  layers = tuple(
    LayerState(
      _empty_mixer(model, Site(config, i), batch, capacity),
      jnp.zeros(ple_shape, jnp.float32) if i + 1 in config.ple_layer_ids else None,
    )
    for i in range(len(config.layer_types))
  )
  history = jnp.full((batch, config.ngram_size - 1), config.eos_token_id, jnp.int32)
  shifts = jnp.zeros((batch, config.indexer_compress_ratio, 3), jnp.int32)
  return State(jnp.zeros(batch, jnp.int32), history, layers, shifts)


def initial_draft_state(model: Part, batch: int, capacity: int) -> State:
  """The same for the draft head, which is one QSA layer with no PLE."""
  layer = LayerState(_empty_attention(model, batch, capacity, None), None)
  return State(jnp.zeros(batch, jnp.int32), jnp.zeros((batch, 0), jnp.int32), (layer,))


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
  shifts = trail.shifts
  if shifts is None and state.shifts is not None:  # a researcher's own trail, which is of text
    shifts = extended(state.shifts, tokens, None)
  return State(state.length + counts, history, layers, _slid(state.shifts, shifts, counts))


def _slid(window: jax.Array | None, longer: jax.Array | None, counts: jax.Array) -> Any:
  """A window [B, W, ...], moved on by counts [B] along the `longer` one that begins with it."""
  if window is None:
    return None
  slots = counts[:, None] + jnp.arange(window.shape[1])
  return jax.vmap(lambda row, slots: row[slots])(longer, slots)


def _empty_mixer(model: Part, site: Site, batch: int, capacity: int) -> Any:
  is_linear = site.config.layer_types[site.layer] == LINEAR
  if (mixer := model.parts.mixer_at(site)) is not None:
    with ops.fallbacks.part(_MIXER):  # a start may compute too, as when it encodes
      started = ops.tokenwise(lambda _: mixer.start(site), jnp.zeros((batch, 1)), **model.form)
    memory = jax.tree.map(lambda x: x[:, 0], started)
    return MixerState(memory, _empty_delta(model, batch).window if is_linear else None)
  if is_linear:
    return _empty_delta(model, batch)
  return _empty_attention(model, batch, capacity, model.parts.own("cache_codec"))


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


def _empty_attention(model: Part, batch: int, capacity: int, codec: Codec | None) -> AttentionState:
  config = model.config
  stored = ops.cache_dtype(model.dtype)
  block = config.indexer_compress_ratio
  index_width = config.indexer_head_dim
  shape = config.num_key_value_heads, config.head_dim
  one_token = jax.ShapeDtypeStruct(shape, stored if codec is None else jnp.float32)
  held = one_token if codec is None else jax.eval_shape(codec.encode, one_token)

  def cache() -> Any:
    return jax.tree.map(lambda x: jnp.zeros((batch, capacity, *x.shape), x.dtype), held)

  return AttentionState(
    keys=cache(),
    values=cache(),
    pooled=jnp.zeros((batch, -(-capacity // block), index_width), stored),
    window=jnp.zeros((batch, block - 1, index_width), jnp.float32),
  )
