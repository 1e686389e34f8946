"""How long does a round of the published 48 layers take to compile, here and in another clone?"""

import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

import fnx
from experiments import report
from fnx.diagnostics import harness
from fnx.model import FlashNext, initial_params
from fnx.speculative import Cursor, Decoder, MtpDrafter, Sampling
from fnx.weights import PRESETS

_AGAINST = flags.DEFINE_string("against", None, "Another clone, to time in turn with this one.")


def seconds_to_compile(layers: int) -> float:
  """Tracing included, for a round with three drafts. It needs only shapes and public names."""
  cut = PRESETS["slice"]
  config = dataclasses.replace(
    cut, layer_types=cut.layer_types * (layers // 4), num_experts=512, vocab_size=248_320
  )
  model = FlashNext(config, np.dtype("bfloat16"))
  shapes = jax.eval_shape(lambda: initial_params(model, jax.random.key(0)))
  params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, model.dtype), shapes)
  cursor = Cursor.of(Sampling.of(), np.zeros(config.vocab_size, bool), 9, 3)
  context = jax.eval_shape(lambda: Decoder(model, drafter=MtpDrafter(model)).start(1, 4096))
  rows = np.zeros((1, 4, 1, config.ple_embed_dim), np.float32)

  def step(params: Any, context: Any, cursor: Cursor, rows: jax.Array) -> Any:
    decoder = Decoder(model, lambda *_: (rows, jax.numpy.ones(1, bool)), MtpDrafter(model))
    return decoder.round(params, context, cursor, 3)

  fnx.ops.resolve_backend()  # which builds the kernels, if need be
  began = time.perf_counter()
  jax.jit(step, donate_argnums=1).lower(params, context, cursor, rows).compile()
  return time.perf_counter() - began


def in_clone(clone: Path, layers: int) -> dict[str, float]:
  script = f"import runpy; print(runpy.run_path({__file__!r})['seconds_to_compile']({layers}))"
  environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
  done = subprocess.run(
    [sys.executable, "-c", script], cwd=clone, env=environment, capture_output=True, text=True
  )
  if done.returncode:
    raise fnx.FnxError(f"compiling failed in {clone}: {done.stderr.splitlines()[-1]}")
  return {"seconds": float(done.stdout)}


def main() -> None:
  layers = 4 if report.QUICK.value else 48
  clones = {"this": Path(__file__).parents[1]}
  if _AGAINST.value:
    clones["other"] = Path(_AGAINST.value).expanduser()
    if not (clones["other"] / "fnx").is_dir():
      raise fnx.FnxError(f"{_AGAINST.value} is not a clone of fnx")
  arms: dict[str, harness.Arm] = {
    name: lambda _, clone=clone: in_clone(clone, layers)  # type: ignore[misc]
    for name, clone in clones.items()
  }
  trials = harness.alternate(arms, 1, "compiling")
  rows = [
    {"clone": name, "seconds": trial.median("seconds"), "passes": trial.passes}
    for name, trial in trials.items()
  ]
  report.publish({"compiling": rows}, layers=layers)


if __name__ == "__main__":
  report.run(main)
