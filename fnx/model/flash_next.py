"""The whole model. Its parameter tree follows the published checkpoint's names and shapes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnx.model.basics import Module, small_normal
from fnx.model.draft_head import DraftHead
from fnx.model.hyper_connection import StreamReducer
from fnx.model.layer import DecoderLayer
from fnx.model.parts import STOCK
from fnx.model.state import LayerState, LayerTrail, State, Trail
from fnx.model.step import Step

Params = dict[str, Any]
RunLayer = Callable[[DecoderLayer, jax.Array, LayerState, Step], tuple[jax.Array, LayerTrail]]


class Vocabulary(Module):
  """A [V, D] matrix, read by row or multiplied."""

  def setup(self) -> None:
    shape = self.config.vocab_size, self.config.hidden_size
    self.matrix = self.weight("weight", small_normal, *shape)


class FlashNext(Module):
  """The language model, as a Flax module. Run it with `forward`."""

  def setup(self) -> None:
    config = self.config
    self.embed_tokens = self.child(Vocabulary)
    self.layers = [self.child(DecoderLayer, layer=i) for i in range(len(config.layer_types))]
    self.hyper_connection_mixer = self.child(StreamReducer)
    self.lm_head = self.embed_tokens if config.tie_word_embeddings else self.child(Vocabulary)
    self.mtp = self.child(DraftHead, config=config.of_the_draft_head, parts=STOCK)

  @property
  def unread(self) -> "FlashNext":
    """The same model without its `Read` taps."""
    return self.clone(parts=self.parts.with_reads({}))

  def __call__(self, state: State, step: Step, run: RunLayer) -> Trail:
    """The caller says how to `run` a layer, so that it can save time or memory."""
    embedded = self.named("embed_tokens", self.ops.embed(self.embed_tokens.matrix, step.tokens))
    if step.images is not None:
      embedded = jnp.where(step.images.mask[..., None], step.images.vectors, embedded)
    streams = [jnp.repeat(embedded[:, :, None], self.config.hc_count, axis=2)]
    trails = []
    for layer, own in zip(self.layers, state.layers, strict=True):
      after, trail = run(layer, streams[-1], own, step)
      streams.append(after)
      trails.append(trail)
    return step.trail(trails, streams[1:])

  def read_out(self, streams: jax.Array) -> jax.Array:
    """The logits [B, T, V] of the last layer's streams [B, T, S, D]."""
    hidden = self.hyper_connection_mixer(streams)
    return self.named("lm_head", self.ops.matmul(hidden, self.lm_head.matrix))

  def draft(self, state: State, step: Step, streams: jax.Array) -> tuple[jax.Array, Trail]:
    """The draft head's input to `lm_head`, and its trail."""
    embedded = self.ops.embed(self.embed_tokens.matrix, step.tokens)
    hidden, streams, trail = self.mtp(streams, embedded, state.layers[0], step)
    return hidden, step.trail([trail], [streams])
