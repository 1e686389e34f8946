"""One timed compilation. It runs in other clones too, so it uses only long-standing names."""

import json
import time
from typing import Any

import jax
import numpy as np

import fnx
from fnx.model import FlashNext, initial_params
from fnx.speculative import Cursor, Decoder, MtpDrafter, Sampling


def seconds_to_compile(config_json: str) -> float:
  """Tracing included, for a round with three drafts. It needs only shapes."""
  config = fnx.Config.from_dict(json.loads(config_json))
  model = FlashNext(config, np.dtype("bfloat16"))
  shapes = jax.eval_shape(lambda: initial_params(model, jax.random.key(0)))
  params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, model.dtype), shapes)
  cursor = Cursor.of(Sampling.of(), np.zeros(config.vocab_size, bool), 9, 3)
  context = jax.eval_shape(lambda: Decoder(model, drafter=MtpDrafter(model)).start(1, 4096))
  rows = np.zeros((1, 4, len(config.ple_layer_ids), config.ple_embed_dim), np.float32)

  def step(params: Any, context: Any, cursor: Cursor, rows: jax.Array) -> Any:
    decoder = Decoder(model, lambda *_: (rows, jax.numpy.ones(1, bool)), MtpDrafter(model))
    return decoder.round(params, context, cursor, 3)

  fnx.ops.resolve_backend()  # which builds the kernels, if need be
  began = time.perf_counter()
  jax.jit(step, donate_argnums=1).lower(params, context, cursor, rows).compile()
  return time.perf_counter() - began
