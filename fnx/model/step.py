"""What a call of the model knows of its tokens."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnx.config import Config
from fnx.errors import FnxError
from fnx.model.positions import ImageTokens, Positions, extended
from fnx.model.state import LayerTrail, State, Trail
from fnx.ops.shapes import check_shapes
from fnx.ops.table_rows import PendingRows, TableRows, as_rows

# Takes tokens [B, ngram_size - 1 + T], history first, and counts [B] of the T that are not padding.
# Returns table rows [B, T, PLE layers, ple_embed_dim], and per batch row whether that succeeded.
Gather = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array] | PendingRows]
NO_REPLY = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Step:
  tokens: jax.Array  # [B, T]
  counts: jax.Array  # [B], of those that are not padding
  history: jax.Array  # [B, ngram_size - 1 + T], the state's latest tokens and then these
  positions: Positions
  rows: TableRows
  images: ImageTokens | None
  reply_start: jax.Array  # [B], the index of the first token that is not the prompt's
  replay: jax.Array | None  # [B, T, layers, K], experts in place of the router's choice

  @classmethod
  def of(
    cls,
    config: Config,
    state: State,
    tokens: jax.Array,
    gather: Gather | None = None,
    counts: jax.Array | None = None,
    images: ImageTokens | None = None,
    reply_start: ArrayLike = NO_REPLY,
    replay: ArrayLike | None = None,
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
    starts = per_row("reply_start", reply_start, batch)
    if replay is not None:
      check_replay(config, shape, replay := jnp.asarray(replay))
    return cls(rows.once_begun(tokens), counts, history, positions, rows, images, starts, replay)

  def trail(self, layers: Sequence[LayerTrail], streams: Sequence[jax.Array]) -> Trail:
    gathered = self.rows.after(streams[-1]).succeeded
    shifts = self.positions.window
    return Trail(self.history, tuple(layers), tuple(streams), gathered, shifts, self.reply_start)

  def last(self, values: jax.Array) -> jax.Array:
    """Of values [B, T, ...], those [B, 1, ...] of each row's last real token."""
    return jax.vmap(lambda row, count: row[jnp.maximum(count - 1, 0)][None])(values, self.counts)

  def of_tokens_in(self, values: jax.Array, arrays: Any) -> Any:
    """Of arrays [B, T, ...], the part for these values' tokens: all of them, or the last."""
    return arrays if values.shape[1] == self.tokens.shape[1] else jax.tree.map(self.last, arrays)

  def facts(self, values: jax.Array) -> dict[str, jax.Array]:
    """For the `Site` of each of these values' tokens."""
    facts = facts_of(self.tokens, self.positions.indices, self.reply_start)
    return self.of_tokens_in(values, facts)


def facts_of(tokens: jax.Array, indices: jax.Array, reply_start: jax.Array) -> dict[str, jax.Array]:
  return {"position": indices, "token": tokens, "is_reply": indices >= reply_start[:, None]}


def per_row(name: str, given: ArrayLike, batch: int) -> jax.Array:
  values = jnp.asarray(given)
  if values.shape not in ((), (batch,)) or values.dtype.kind not in "iu":
    raise FnxError(f"{name} must be an integer, or one for each of the {batch} rows")
  return jnp.broadcast_to(values, batch)


def check_replay(config: Config, shape: tuple[int, ...], experts: Any) -> None:
  """For tokens of that shape."""
  wanted = *shape, len(config.layer_types), config.num_experts_per_tok
  if experts.shape != wanted or experts.dtype.kind not in "iu":
    found = f"{experts.dtype} {list(experts.shape)}"
    raise FnxError(f"replay must hold experts' ids {list(wanted)}, not {found}")
