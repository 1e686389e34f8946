"""What does a step of `fnx train --only=lora` cost, beside a prefill of the same tokens?

It takes 512 tokens on `slice` in 4 bits, with the default adapter. `--published` takes 128 at the
published size, with mapped experts, of which 10 in each layer are written. It needs Linux.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

import fnx
from experiments import full_size
from experiments.support import models, report
from experiments.support.published import PUBLISHED
from fnx.diagnostics import harness
from fnx.train import Recipe
from fnx.train.tuner import Tuner
from fnx.weights import Adapter, Weights
from fnx.weights.tree import nbytes

_PUBLISHED = flags.DEFINE_bool("published", False, "The published size, not `slice` in 4 bits.")
_TOKENS = flags.DEFINE_integer("tokens", None, "In a step; else 512, or 128 if --published.", 2)
_GIB = 2**30


def _tuner(weights: Weights) -> Tuner:
  tuner = Tuner(weights, Adapter.new(weights.config), Recipe())
  tuner.begin()
  return tuner


def _window(config: fnx.Config, count: int, seed: int) -> np.ndarray:
  return np.random.default_rng(seed).integers(config.vocab_size, size=count + 1, dtype=np.int32)


def cost(path: Path, count: int, repeats: int) -> dict[str, Any]:
  """Memory is the peak of all but file pages, from loading to the end of the first step."""
  with full_size.watched_memory() as peak:
    engine = fnx.load(path)
    tuner = _tuner(engine.weights)

    def step(number: int) -> dict[str, float]:
      began = time.perf_counter()
      loss = tuner.advance(number, _window(engine.config, count, number)[None, None])["next_token"]
      if not np.isfinite(loss):
        raise fnx.FnxError("the loss is not finite")
      return {"seconds": time.perf_counter() - began}

    first = step(2 * repeats)["seconds"]

  def prefill(number: int) -> dict[str, float]:
    prompt = _window(engine.config, count, number)[:-1]
    return {"seconds": engine.generate(prompt, 1, depth=0).prefill_s}

  prefill(2 * repeats)
  trials = harness.alternate({"prefill": prefill, "step": step}, repeats, "timing")
  weights = nbytes(engine.weights.params)
  return {
    "tokens": count,
    "first_step_s": first,
    "step_s": trials["step"].median("seconds"),
    "prefill_s": trials["prefill"].median("seconds"),
    "prefills_per_step": harness.ratios(trials["prefill"], trials["step"], "seconds")[
      "seconds_speed"
    ],
    "weights_gib": weights / _GIB,
    "beyond_weights_gib": (peak() - weights) / _GIB,
  }


@contextlib.contextmanager
def _model() -> Iterator[Path]:
  report.refuse_with_model(_PUBLISHED, models.FOLDER)
  if report.MODEL.value:
    yield models.on_disk(report.checkpoint())
  elif _PUBLISHED.value:
    with full_size.random_model(PUBLISHED) as (path, _):
      yield path
  else:
    with models.folder() as folder:
      yield harness.alone(models.written, folder, "4bit")


def main() -> None:
  count = _TOKENS.value or (16 if report.QUICK.value else 128 if _PUBLISHED.value else 512)
  repeats = 1 if report.QUICK.value or _PUBLISHED.value else 3
  with _model() as path:
    report.publish({"cost": [harness.alone(cost, path, count, repeats)]})


if __name__ == "__main__":
  report.run(main)
