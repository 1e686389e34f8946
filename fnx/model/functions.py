"""The model as pure functions of its parameters. They leave their arguments alive."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike

from fnx.errors import FnxError
from fnx.model import readings, taps
from fnx.model.flash_next import FlashNext, Params
from fnx.model.layer import DecoderLayer
from fnx.model.parts import STOCK
from fnx.model.positions import ImageTokens
from fnx.model.state import LayerState, LayerTrail, State, Trail, initial_draft_state, initial_state
from fnx.model.step import NO_REPLY, Gather, Step


def forward(
  model: FlashNext,
  params: Params,
  state: State,
  tokens: jax.Array,
  gather: Gather | None = None,
  *,
  counts: jax.Array | None = None,
  last_only: bool = False,
  all_streams: bool = True,
  rematerialise: bool = False,
  images: ImageTokens | None = None,
  reply_start: ArrayLike = NO_REPLY,
  replay: ArrayLike | None = None,
) -> tuple[jax.Array, Trail]:
  """Runs tokens [B, T] on top of `state`. Returns logits [B, T, V] and a trail for `commit`.

  Only a row's first counts [B] tokens are real; the rest is padding and reads no table row.
  With `last_only`, logits are [B, 1, V], for the last real token. They are NaN for a token past
  the state's capacity, and for a row whose gather failed. With `last_only` and without
  `all_streams`, which a drafter needs, the last layer's experts run for that token alone.
  `images` say which tokens are an image's, and what stands in for their embeddings. Parts are told
  that the tokens from the index reply_start [B] on are the reply's. `replay` is like the trail's
  `experts`, and runs those in place of the router's choice.

  Under `jax.grad` the logits have the same bits. With `rematerialise`, the backward pass computes
  each layer again, and so holds one layer's activations at a time.
  """
  step = Step.of(model.config, state, tokens, gather, counts, images, reply_start, replay)
  wanted = rematerialise, last_only, all_streams
  (logits, trail), notes = taps.apply(model, params, run_trunk, state, step, *wanted)
  return logits, trail.replace(experts=readings.routed_experts(notes))


def run_trunk(
  model: FlashNext,
  state: State,
  step: Step,
  rematerialise: bool = False,
  last_only: bool = False,
  all_streams: bool = True,
) -> tuple[jax.Array, Trail]:
  """`forward`, for a model that is bound to its parameters."""

  def run(layer: DecoderLayer, streams: jax.Array, own: LayerState, step: Step) -> Any:
    def call(layer: DecoderLayer, streams: jax.Array) -> tuple[jax.Array, LayerTrail]:
      return layer(streams, own, step)

    if layer is not model.layers[-1]:  # where the backward pass begins, so it keeps its activations
      return (nn.remat(call) if rematerialise else call)(layer, streams)
    if all_streams or not last_only:
      return call(layer, streams)
    streams, trail = layer.mix(streams, own, step)
    return layer.feed_forward(step.last(streams), step), trail

  trail = model(state, step, run)
  streams = trail.streams[-1]
  logits = model.read_out(step.last(streams) if last_only and all_streams else streams)
  return _nan_unless_sound(logits, state, step, trail), trail


def forward_draft(
  model: FlashNext,
  params: Params,
  state: State,
  streams: jax.Array,
  tokens: jax.Array,
  *,
  lm_head: jax.Array | None = None,
  reply_start: ArrayLike = 0,
) -> tuple[jax.Array, Trail]:
  """Runs the draft head on streams [B, T, S, D] and the tokens [B, T] that follow them.

  `state` is the head's own. The trail's streams feed the next draft step. `lm_head` [N, D]
  stands in for the model's, to score fewer ids.
  """
  if not model.config.mtp_num_hidden_layers:
    raise FnxError("this model has no draft head")
  step = Step.of(model.config.of_the_draft_head, state, tokens, reply_start=reply_start)
  return taps.apply(model, params, run_head, state, step, streams, lm_head, of_head=True)[0]


def run_head(
  model: FlashNext, state: State, step: Step, streams: jax.Array, lm_head: Any = None
) -> tuple[jax.Array, Trail]:
  """`forward_draft`, for a model that is bound to its parameters."""
  hidden, trail = model.draft(state, step, streams)
  logits = model.ops.matmul(hidden, model.lm_head.matrix if lm_head is None else lm_head)
  return _nan_unless_sound(model.named("mtp.lm_head", logits), state, step, trail), trail


def _nan_unless_sound(logits: jax.Array, state: State, step: Step, trail: Trail) -> jax.Array:
  """Traced code cannot raise, and a plausible wrong answer would go unnoticed."""
  is_sound = trail.gathered[:, None] & state.has_room(step.facts(logits)["position"])
  return jnp.where(is_sound[..., None], logits, jnp.nan)


def initial_params(model: FlashNext, key: jax.Array) -> Params:
  """Float32 parameters to start training from. The n-gram table is not among them."""
  config = model.config
  tokens = jnp.zeros((1, 1), jnp.int32)
  gathered = jnp.zeros((1, 1, len(config.ple_layer_ids), config.ple_embed_dim)), jnp.ones(1, bool)

  def touch_every_module(model: FlashNext) -> None:
    state = initial_state(model, 1, 1)
    _, trail = run_trunk(model, state, Step.of(config, state, tokens, lambda *_: gathered))
    if config.mtp_num_hidden_layers:
      state = initial_draft_state(model, 1, 1)
      run_head(model, state, Step.of(config.of_the_draft_head, state, tokens), trail.streams[-1])

  return model.clone(exact=False, parts=STOCK).init(key, method=touch_every_module)["params"]


def any_params(model: FlashNext) -> Params:
  """For those who want only the shapes."""
  with jax.disable_jit():  # it traces in about half the time
    return initial_params(model, jax.random.key(0))
