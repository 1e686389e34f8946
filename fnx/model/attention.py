"""QSA: gated grouped-query attention over the blocks of keys that an indexer selects."""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

from fnx.model.basics import Module, merge_last, split_last
from fnx.model.positions import Positions
from fnx.model.rope import by_pair, rotate
from fnx.model.state import AttentionState, Mixed, MixerState, RecurrentState, RecurrentTrail
from fnx.model.step import Step
from fnx.ops.functions import mean, sigmoid
from fnx.ops.parts import Token


class SparseAttention(Module):
  @nn.compact
  def __call__(self, x: jax.Array, state: MixerState, step: Step) -> Mixed:
    config = self.config
    heads = config.num_attention_heads
    key_heads = config.num_key_value_heads
    positions = step.positions

    gated = split_last(self.linear("q_proj", x, 2 * heads * config.head_dim), heads)
    queries, gates = jnp.split(gated, 2, axis=-1)
    keys = split_last(self.linear("k_proj", x, key_heads * config.head_dim), key_heads)
    values = split_last(self.linear("v_proj", x, key_heads * config.head_dim), key_heads)
    queries = _rope(self, self.norm("q_norm", queries), positions)
    keys = _rope(self, self.norm("k_norm", keys), positions)
    self.sow("intermediates", "queries_and_keys", (queries, keys))

    outputs, trail = self.attend(x, Token(queries, keys, values, positions.indices), state, step)
    outputs = self.tokenwise(lambda output, gate: output * sigmoid(gate), outputs, gates)
    return self.linear("o_proj", merge_last(outputs), config.hidden_size), trail

  def attend(self, x: jax.Array, tokens: Token, state: MixerState, step: Step) -> Mixed:
    assert isinstance(state, AttentionState)
    blocks, pooled, window = self.child(Indexer, "indexer")(x, state, step.positions)
    outputs, (keys, values) = self.ops.attend(
      self.parts.cache_codec, self.site, state, tokens, blocks
    )
    return outputs, AttentionState(keys, values, pooled, window)


class ReplacedAttention(SparseAttention):
  """The layer's projections, around one of `Parts.mixers`."""

  def attend(self, x: jax.Array, tokens: Token, state: MixerState, step: Step) -> Mixed:
    assert isinstance(state, RecurrentState)
    outputs, writes = self.ops.recur(self.parts.mixer_at(self.site), state.memory, tokens)
    return outputs, RecurrentTrail(writes, None)


class Indexer(Module):
  @nn.compact
  def __call__(
    self, x: jax.Array, state: AttentionState, positions: Positions
  ) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the selected blocks, the cache of pooled keys, and the trail of raw keys."""
    config = self.config
    block = config.indexer_compress_ratio
    heads = config.indexer_n_heads

    x = lax.stop_gradient(x)  # the indexer's own loss must not reshape the trunk
    projected = self.linear("index_qk_proj", x, (heads + 1) * config.indexer_head_dim)
    projected = split_last(projected, heads + 1)
    queries = _rope(self, self.norm("q_layernorm", projected[:, :, :heads]), positions)
    window = jnp.concatenate([state.window, projected[:, :, heads]], axis=1)

    # Pool every block that these tokens could finish. An unfinished one is pooled again later.
    length = positions.indices[:, :1]
    touched = length // block + jnp.arange(-(-x.shape[1] // block))
    slots = (touched * block - length + state.window.shape[1])[..., None] + jnp.arange(block)
    members = jax.vmap(lambda keys, slots: keys[slots])(window, slots)
    keys = self.norm("k_layernorm", self.tokenwise(lambda members: mean(members, 0)[0], members))
    keys = _rope(self, keys, positions.of(touched * block))
    self.sow("intermediates", "queries_and_keys", (queries, keys))

    pooled = self.ops.write_cache(state.pooled, touched, keys)
    blocks = self.ops.select(self.parts.selector, self.site, queries, pooled, positions.indices)
    self.sow("intermediates", "selection", (queries, pooled, blocks))
    return blocks, pooled, window


def _rope(module: Module, x: jax.Array, positions: Positions) -> jax.Array:
  config = module.config
  return module.tokenwise(functools.partial(rotate, config), x, by_pair(config, positions))
