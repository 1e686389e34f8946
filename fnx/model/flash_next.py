"""The whole model. Its parameter tree follows the published checkpoint's names and shapes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from fnx import ops
from fnx.errors import FnxError
from fnx.model.basics import Part, pick_tokens, small_normal
from fnx.model.draft_head import DraftHead
from fnx.model.hyper_connection import StreamReducer
from fnx.model.layer import DecoderLayer
from fnx.model.positions import ImageTokens, extended
from fnx.model.state import State, Trail
from fnx.ops.host_calls import PendingRows
from fnx.ops.shapes import check_shapes

Params = dict[str, Any]

# Takes tokens [B, ngram_size - 1 + T], history first, and counts [B] of the T that are not padding.
# Returns table rows [B, T, PLE layers, ple_embed_dim], and per batch row whether that succeeded.
Gather = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array] | PendingRows]


class Vocabulary(Part):
  """A [V, D] matrix, read by row or multiplied."""

  def setup(self) -> None:
    self.matrix = self.weight(
      "weight", small_normal, self.config.vocab_size, self.config.hidden_size
    )

  def embed(self, tokens: jax.Array) -> jax.Array:
    return ops.embed(self.matrix, tokens, **self.form)

  def score(self, x: jax.Array) -> jax.Array:
    return ops.matmul(x, self.matrix, **self.form)


class FlashNext(Part):
  """`FlashNext(config, dtype, exact, backend, parts)`."""

  def setup(self) -> None:
    self.embed_tokens = self.child(Vocabulary)
    self.layers = [self.child(DecoderLayer) for _ in self.config.layer_types]
    self.hyper_connection_mixer = self.child(StreamReducer)
    self.lm_head = self.embed_tokens if self.config.tie_word_embeddings else self.child(Vocabulary)
    self.mtp = self.child(DraftHead)

  def __call__(
    self,
    state: State,
    tokens: jax.Array,
    gather: Gather | None = None,
    counts: jax.Array | None = None,
    last_only: bool = False,
    all_streams: bool = True,
    rematerialise: bool = False,
    images: ImageTokens | None = None,
  ) -> tuple[jax.Array, Trail]:
    """See `forward`."""
    batch, width = tokens.shape
    counts = jnp.full(batch, width) if counts is None else jnp.asarray(counts)
    history = jnp.concatenate([state.history, tokens], axis=1)
    fetched: Any = None, jnp.ones(batch, bool)
    if ple_layers := [layer - 1 for layer in self.config.ple_layer_ids]:
      if gather is None:
        raise FnxError("this model has PLE layers, so it needs a gather function")
      fetched = gather(history, counts)
    if isinstance(fetched, PendingRows):
      tokens = fetched.once_begun(tokens)

    embedded = self.tap(self.embed_tokens.embed(tokens), "embed_tokens")
    if images is not None:
      _check_images(images, state, embedded)
      embedded = jnp.where(images.mask[..., None], images.vectors, embedded)
    shifts = None if state.shifts is None else extended(state.shifts, width, images)
    streams = jnp.repeat(embedded[:, :, None], self.config.hc_count, axis=2)
    offsets = jnp.maximum(counts - 1, 0)[:, None] if last_only else jnp.arange(width)[None]
    after_each = []
    trails = []
    for i, layer in enumerate(self.layers):
      is_last = layer is self.layers[-1]
      wanted = offsets if last_only and not all_streams and is_last else None
      if i in ple_layers and isinstance(fetched, PendingRows):
        fetched = fetched.after(streams)
      rows = fetched[0][:, :, ple_layers.index(i)] if i in ple_layers else None
      # The backward pass begins with the last layer, so that may as well keep its activations.
      run = nn.remat(_run) if rematerialise and not is_last else _run
      streams, trail = run(layer, streams, state.layers[i], state.length, rows, wanted, shifts)
      after_each.append(streams)
      trails.append(trail)

    if last_only and all_streams:
      streams = pick_tokens(streams, offsets)
    logits = self.read_out(streams)
    gathered = fetched[1]
    # Traced code cannot raise, and a plausible wrong answer would go unnoticed.
    sound = gathered[:, None] & state.has_room(offsets)
    logits = jnp.where(sound[..., None], logits, jnp.nan)
    return logits, Trail(history, tuple(trails), tuple(after_each), gathered, shifts)

  @nn.nowrap
  def read_out(self, streams: jax.Array) -> jax.Array:
    """The logits [B, T, V] of the last layer's streams [B, T, S, D]."""
    return self.tap(self.lm_head.score(self.hyper_connection_mixer(streams)), "lm_head")

  def draft(
    self, state: State, streams: jax.Array, tokens: jax.Array, lm_head: jax.Array | None = None
  ) -> tuple[jax.Array, Trail]:
    """See `forward_draft`."""
    if not self.config.mtp_num_hidden_layers:
      raise FnxError("this model has no draft head")
    hidden, streams, trail = self.mtp(streams, self.embed_tokens.embed(tokens), state)
    sound = state.has_room(jnp.arange(tokens.shape[1])[None])
    matrix = self.lm_head.matrix if lm_head is None else lm_head
    logits = self.tap(ops.matmul(hidden, matrix, **self.form), "mtp.lm_head")
    logits = jnp.where(sound[..., None], logits, jnp.nan)
    return logits, Trail(tokens, (trail,), (streams,), jnp.ones(len(tokens), bool))


def _check_images(images: ImageTokens, state: State, embedded: jax.Array) -> None:
  if state.shifts is None:
    raise FnxError("this state has no room for an image's positions; make it with initial_state")
  tokens = embedded.shape[:2]
  wanted = (images.mask, tokens), (images.vectors, embedded.shape), (images.cells, (*tokens, 2))
  check_shapes("a step with images", *wanted)


def _run(layer: DecoderLayer, *arguments: Any) -> Any:
  return layer(*arguments)
