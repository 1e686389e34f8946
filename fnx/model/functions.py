"""The model as pure functions of its parameters. They leave their arguments alive."""

from typing import Any, cast

import jax
import jax.numpy as jnp

from fnx.model import taps
from fnx.model.flash_next import FlashNext, Gather, Params
from fnx.model.parts import STOCK
from fnx.model.positions import ImageTokens
from fnx.model.state import State, Trail, initial_draft_state, initial_state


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
) -> tuple[jax.Array, Trail]:
  """Runs tokens [B, T] on top of `state`. Returns logits [B, T, V] and a trail for `commit`.

  Only a row's first counts [B] tokens are real; the rest is padding and reads no table row.
  With `last_only`, logits are [B, 1, V], for the last real token. They are NaN for a token past
  the state's capacity, and for a row whose gather failed. With `last_only` and without
  `all_streams`, which a drafter needs, the last layer's experts run for that token alone.
  `images` say which tokens are an image's, and what stands in for their embeddings.

  Under `jax.grad` the logits have the same bits. With `rematerialise`, the backward pass computes
  each layer again, and so holds one layer's activations at a time.
  """
  arguments = state, tokens, gather, counts, last_only, all_streams, rematerialise
  seen: dict[str, Any] = {} if images is None else {"images": images}  # a subclass may not take it
  outputs, sown = model.apply({"params": params}, *arguments, mutable=taps.COLLECTION, **seen)
  taps.deliver(model.parts, sown, state.length, counts, tokens.shape[1], of_head=False)
  return cast(tuple[jax.Array, Trail], outputs)


def forward_draft(
  model: FlashNext,
  params: Params,
  state: State,
  streams: jax.Array,
  tokens: jax.Array,
  *,
  lm_head: jax.Array | None = None,
) -> tuple[jax.Array, Trail]:
  """Runs the draft head on streams [B, T, S, D] and the tokens [B, T] that follow them.

  `state` is the head's own. The trail's streams feed the next draft step. `lm_head` [N, D]
  stands in for the model's, to score fewer ids.
  """
  arguments = state, streams, tokens, lm_head
  outputs, sown = model.apply(
    {"params": params}, *arguments, method=FlashNext.draft, mutable=taps.COLLECTION
  )
  taps.deliver(model.parts, sown, state.length, None, tokens.shape[1], of_head=True)
  return cast(tuple[jax.Array, Trail], outputs)


def initial_params(model: FlashNext, key: jax.Array) -> Params:
  """Float32 parameters to start training from. The n-gram table is not among them."""
  config = model.config
  tokens = jnp.zeros((1, 1), jnp.int32)
  rows = jnp.zeros((1, 1, len(config.ple_layer_ids), config.ple_embed_dim))

  def touch_every_part(model: FlashNext) -> None:
    state = initial_state(model, 1, 1)
    _, trail = model(state, tokens, lambda *_: (rows, jnp.ones(1, bool)))
    if config.mtp_num_hidden_layers:
      model.draft(initial_draft_state(model, 1, 1), trail.streams[-1], tokens)

  return model.clone(exact=False, parts=STOCK).init(key, method=touch_every_part)["params"]


def any_params(model: FlashNext) -> Params:
  """For those who want only the shapes."""
  with jax.disable_jit():  # it traces in about half the time
    return initial_params(model, jax.random.key(0))
