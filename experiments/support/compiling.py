"""Work that needs compiling, as a script: `python compiling.py NAME [CONFIG]` prints its cost.

It runs in other clones too, so it uses only long-standing names.
"""

import json
import sys
import time
from typing import Any

import jax
import numpy as np

import fnx

_PROMPT = "def parse(self"


def script() -> None:
  fnx.load().generate(_PROMPT)


def second_engine() -> float:
  """The seconds from loading it to its first token."""
  script()
  began = time.perf_counter()
  fnx.load().generate(_PROMPT, 1)
  return time.perf_counter() - began


def chat() -> None:
  """Eight turns of 10 to 400 tokens, each of which resumes from the one before."""
  engine = fnx.load(prefix_budget=2**28)
  tokens: list[int] = []
  for length in (20, 100, 10, 50, 400, 30, 200, 70):
    tokens += range(1, length + 1)
    tokens += engine.generate(tokens, 48, temperature=0.7, stop_tokens=[]).tokens


def mixed_load() -> None:
  """40 requests of 5 to 600 tokens arrive at a batch of 8. Some ask for log-probabilities."""
  generator = np.random.default_rng(0)
  batch = fnx.load(prefix_budget=2**28).batch(8)
  for number in range(40):
    prompt = generator.integers(1, 999, size=int(5 * 120 ** generator.random()))
    logprobs = (None, None, 0, 5, None, 20)[number % 6]
    batch.submit(prompt, int(generator.integers(16, 200)), temperature=0.7, logprobs=logprobs)
    for _ in range(generator.integers(8)):
      batch.step()
  batch.run()


def training_loop() -> None:
  """Three updates of an adapter, each from 16 sampled replies."""
  from fnx.ple import HostGather
  from fnx.train import token_logprobs
  from fnx.weights import Adapter

  engine = fnx.load()
  base = engine.weights.params
  gather = HostGather(engine.weights.table)

  def step(adapter: Adapter, base: Any, tokens: jax.Array) -> Adapter:
    def loss(adapter: Adapter) -> jax.Array:
      return -token_logprobs(engine.model, adapter.apply(base), tokens, gather).mean()

    return jax.tree.map(lambda x, slope: x - 0.1 * slope, adapter, jax.grad(loss)(adapter))

  update = getattr(fnx, "jit", jax.jit)(step)
  adapter = Adapter.new(engine.config)
  for _ in range(3):
    engine.use_params(adapter.apply(base))
    batch = engine.batch()
    settings: dict[str, Any] = {"temperature": 1.0, "stop_tokens": [], "logprobs": 0}
    tickets = [batch.submit(_PROMPT, 24, seed=seed, **settings) for seed in range(16)]
    adapter = update(adapter, base, np.array([ticket.result().tokens for ticket in tickets]))


def one_round(config_json: str) -> float:
  """The seconds to trace and compile a round with three drafts. It needs only shapes."""
  from fnx.model import FlashNext, initial_params
  from fnx.speculative import Cursor, Decoder, MtpDrafter, Sampler

  config = fnx.Config.from_dict(json.loads(config_json))
  model = FlashNext(config, np.dtype("bfloat16"))
  shapes = jax.eval_shape(lambda: initial_params(model, jax.random.key(0)))
  params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, model.dtype), shapes)
  cursor = Cursor.of(Sampler.of(config.vocab_size), 9, 3)
  context = jax.eval_shape(lambda: Decoder(model, drafter=MtpDrafter(model)).start(1, 4096))
  rows = np.zeros((1, 4, len(config.ple_layer_ids), config.ple_embed_dim), np.float32)

  def step(params: Any, context: Any, cursor: Cursor, rows: jax.Array) -> Any:
    decoder = Decoder(model, lambda *_: (rows, jax.numpy.ones(1, bool)), MtpDrafter(model))
    return decoder.round(params, context, cursor, 3)

  fnx.ops.resolve_backend()  # which builds the kernels, if need be
  began = time.perf_counter()
  jax.jit(step, donate_argnums=1).lower(params, context, cursor, rows).compile()
  return time.perf_counter() - began


def cost(name: str, *arguments: str) -> dict[str, Any]:
  """`seconds` is there if the work times a part of itself."""
  compiles: list[tuple[str, float]] = []

  def note(event: str, seconds: float, fun_name: str = "", **_: Any) -> None:
    if event.endswith("backend_compile_duration"):
      compiles.append((fun_name, seconds))

  jax.monitoring.register_event_duration_secs_listener(note)  # type: ignore[arg-type]
  seconds = globals()[name](*arguments)
  return {"compiles": compiles} | ({} if seconds is None else {"seconds": seconds})


if __name__ == "__main__":
  print(json.dumps(cost(*sys.argv[1:])))
