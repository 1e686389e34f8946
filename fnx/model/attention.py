"""QSA: gated grouped-query attention over the blocks of keys that an indexer selects."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

from fnx import ops
from fnx.model.basics import Part, merge_last, split_last
from fnx.model.parts import Codec, Selector, Site, Token
from fnx.model.rope import by_pair, rotate
from fnx.model.state import AttentionState
from fnx.ops.functions import mean, sigmoid


class SparseAttention(Part):
  @nn.compact
  def __call__(
    self, x: jax.Array, state: Any, length: jax.Array, shifts: jax.Array | None = None
  ) -> tuple[jax.Array, Any]:
    """`shifts` are those of a `Trail`. Only RoPE uses them: all else goes by the index."""
    config = self.config
    heads = config.num_attention_heads
    key_heads = config.num_key_value_heads
    positions = length[:, None] + jnp.arange(x.shape[1])
    rope = functools.partial(rotate, config)
    rotary = by_pair(config, positions, None if shifts is None else shifts[:, -x.shape[1] :])

    key_width = key_heads * config.head_dim
    gated, keys, values = self.linears(
      x, q_proj=2 * heads * config.head_dim, k_proj=key_width, v_proj=key_width
    )
    queries, gates = jnp.split(split_last(gated, heads), 2, axis=-1)
    keys = split_last(keys, key_heads)
    values = split_last(values, key_heads)
    queries = self.tokenwise(rope, self.norm("q_norm", queries), rotary)
    keys = self.tokenwise(rope, self.norm("k_norm", keys), rotary)
    self.sow("intermediates", "queries_and_keys", (queries, keys))

    if self.site and (mixer := self.parts.mixer_at(self.site)) is not None:
      outputs, trail = state.run(mixer, Token(queries, keys, values, positions), None, **self.form)
    else:
      outputs, trail = self._attend(x, state, Token(queries, keys, values, positions), shifts)
    outputs = self.tokenwise(lambda output, gate: output * sigmoid(gate), outputs, gates)
    return self.linear("o_proj", merge_last(outputs), config.hidden_size), trail

  @nn.nowrap
  def _attend(
    self, x: jax.Array, state: AttentionState, tokens: Token, shifts: jax.Array | None
  ) -> tuple[jax.Array, AttentionState]:
    """The trail is the state with all T tokens appended; what lies past a length is never read."""
    queries, keys, values, positions, *_ = tokens
    blocks, pooled, window = self.child(Indexer, "indexer")(x, state, positions, shifts)
    block = self.config.indexer_compress_ratio
    written = keys, values
    if self.site and (codec := self.parts.own("cache_codec")) is not None:
      with ops.fallbacks.part("the cache_codec"):
        keys = self._write_encoded(codec, state.keys, positions, keys)
        values = self._write_encoded(codec, state.values, positions, values)
        outputs = ops.attend_to_encoded(
          codec.decode, queries, keys, values, blocks, positions, block, written, **self.form
        )
    else:
      keys = ops.write_cache(state.keys, positions, keys, **self.form)
      values = ops.write_cache(state.values, positions, values, **self.form)
      outputs = ops.sparse_attention(
        queries, keys, values, blocks, positions, block=block, written=written, **self.form
      )
    return outputs, AttentionState(keys, values, pooled, window)

  @nn.nowrap
  def _write_encoded(self, codec: Codec, cache: Any, positions: jax.Array, x: jax.Array) -> Any:
    """The codec gets what the stock cache would hold."""
    held = ops.read_cache(ops.as_cached(lax.stop_gradient(x), ops.cache_dtype(self.dtype)))
    return ops.write_encoded(cache, positions, self.tokenwise(codec.encode, held))


class Indexer(Part):
  @nn.compact
  def __call__(
    self, x: jax.Array, state: AttentionState, positions: jax.Array, shifts: jax.Array | None
  ) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the selected blocks, the cache of pooled keys, and the trail of raw keys."""
    config = self.config
    block = config.indexer_compress_ratio
    heads = config.indexer_n_heads
    rope = functools.partial(rotate, config)

    # The indexer learns from a loss of its own, which must not reshape the trunk.
    projected = self.linear(
      "index_qk_proj", lax.stop_gradient(x), (heads + 1) * config.indexer_head_dim
    )
    projected = split_last(projected, heads + 1)
    rotary = by_pair(config, positions, None if shifts is None else shifts[:, block:])
    queries = self.tokenwise(rope, self.norm("q_layernorm", projected[:, :, :heads]), rotary)
    window = jnp.concatenate([state.window, projected[:, :, heads]], axis=1)

    # Pool every block that these tokens could finish. An unfinished one is pooled again later.
    length = positions[:, :1]
    touched = length // block + jnp.arange(-(-x.shape[1] // block))
    starts = touched * block - length + state.window.shape[1]
    members = jax.vmap(lambda keys, slots: keys[slots])(
      window, starts[..., None] + jnp.arange(block)
    )
    keys = self.norm("k_layernorm", self.tokenwise(lambda members: mean(members, 0)[0], members))
    # A block turns with its first token, whose shifts begin one token before the window does.
    of_firsts = None if shifts is None else jax.vmap(lambda row, i: row[i])(shifts, starts + 1)
    keys = self.tokenwise(rope, keys, by_pair(config, touched * block, of_firsts))
    self.sow("intermediates", "queries_and_keys", (queries, keys))

    pooled = ops.write_cache(state.pooled, touched, keys, **self.form)
    budget = config.indexer_budget // block
    if (selector := self.parts.own("selector")) is not None and (site := self.site):
      rescore = functools.partial(_rescored, selector, site)
      with ops.fallbacks.part("the selector"):
        blocks = ops.select_blocks_by(
          rescore, queries, pooled, positions, block, budget, **self.form
        )
    else:
      blocks = ops.select_blocks(
        queries, pooled, positions, block=block, budget=budget, **self.form
      )
    self.sow("intermediates", "selection", (queries, pooled, blocks))
    return blocks, pooled, window


def _rescored(selector: Selector, site: Site, *arguments: jax.Array) -> jax.Array:
  scores, blocks, position = arguments
  return jnp.broadcast_to(selector(scores, blocks, position, site), scores.shape).astype(
    jnp.float32
  )
