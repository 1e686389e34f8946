"""What a call of the model knows of its tokens."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from fnx.config import Config
from fnx.errors import FnxError
from fnx.model.positions import ImageTokens, Positions, extended
from fnx.model.state import LayerTrail, State, Trail
from fnx.ops.shapes import check_shapes
from fnx.ops.table_rows import PendingRows, TableRows, as_rows

# Takes tokens [B, ngram_size - 1 + T], history first, and counts [B] of the T that are not padding.
# Returns table rows [B, T, PLE layers, ple_embed_dim], and per batch row whether that succeeded.
Gather = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array] | PendingRows]


@dataclasses.dataclass(frozen=True)
class Step:
  tokens: jax.Array  # [B, T]
  counts: jax.Array  # [B], of those that are not padding
  history: jax.Array  # [B, ngram_size - 1 + T], the state's latest tokens and then these
  positions: Positions
  rows: TableRows
  images: ImageTokens | None

  @classmethod
  def of(
    cls,
    config: Config,
    state: State,
    tokens: jax.Array,
    gather: Gather | None = None,
    counts: jax.Array | None = None,
    images: ImageTokens | None = None,
  ) -> "Step":
    batch, width = shape = tokens.shape
    if config.ple_layer_ids and gather is None:
      raise FnxError("this model has PLE layers, so it needs a gather function")
    if images is not None:
      if state.shifts is None:
        raise FnxError("this state has no room for an image's positions; use initial_state")
      shapes = shape, (*shape, config.hidden_size), (*shape, 2)
      check_shapes("a step with images", *zip(vars(images).values(), shapes, strict=True))
    counts = jnp.full(batch, width) if counts is None else jnp.asarray(counts)
    history = jnp.concatenate([state.history, tokens], axis=1)
    no_rows = jnp.zeros((*shape, 0, 0)), jnp.ones(batch, bool)
    rows = as_rows(gather(history, counts) if gather and config.ple_layer_ids else no_rows)
    indices = state.length[:, None] + jnp.arange(width)
    unshifted = jnp.zeros((batch, config.indexer_compress_ratio, 3), jnp.int32)
    shifts = unshifted if state.shifts is None else state.shifts  # as in the draft head
    positions = Positions(indices, extended(shifts, width, images))
    return cls(rows.once_begun(tokens), counts, history, positions, rows, images)

  def trail(self, layers: Sequence[LayerTrail], streams: Sequence[jax.Array]) -> Trail:
    gathered = self.rows.after(streams[-1]).succeeded
    return Trail(self.history, tuple(layers), tuple(streams), gathered, self.positions.window)

  def last(self, values: jax.Array) -> jax.Array:
    """Of values [B, T, ...], those [B, 1, ...] of each row's last real token."""
    return jax.vmap(lambda row, count: row[jnp.maximum(count - 1, 0)][None])(values, self.counts)

  def facts(self, values: jax.Array) -> dict[str, jax.Array]:
    """For the `Site` of each of these values' tokens, which are all of them or the last."""
    facts = {"position": self.positions.indices, "token": self.tokens}
    return facts if values.shape[1] == self.tokens.shape[1] else jax.tree.map(self.last, facts)
