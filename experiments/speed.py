"""Is fnx's bfloat16 decode as fast as transformers'? Both run one checkpoint, in turns."""

import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

import fnx
from experiments import harness, report
from fnx.weights import PRESETS, random_weights, save

# Takes a prompt and a number of decode steps. Returns the seconds of prefill and of decoding.
Timer = Callable[[np.ndarray, int], tuple[float, float]]


def fnx_timer(folder: str) -> Timer:
  engine = fnx.load(folder, dtype="bfloat16")

  def timed(prompt: np.ndarray, steps: int) -> tuple[float, float]:
    result = engine.generate(prompt, max_tokens=steps + 1, depth=0, stop_tokens=[])
    return result.prefill_s, result.decode_s

  return timed


def transformers_timer(folder: str) -> Timer:
  import torch
  from transformers import Qwen4ExpForConditionalGeneration

  model = Qwen4ExpForConditionalGeneration.from_pretrained(folder, dtype=torch.bfloat16).eval()

  def timed(prompt: np.ndarray, steps: int) -> tuple[float, float]:
    with torch.inference_mode():
      began = time.perf_counter()
      out = model(torch.tensor(prompt)[None], use_cache=True, logits_to_keep=1)
      prefilled = time.perf_counter()
      for _ in range(steps):
        out = model(out.logits.argmax(-1), cache=out.cache, use_cache=True)
      return prefilled - began, time.perf_counter() - prefilled

  return timed


def main() -> None:
  quick = report.QUICK.value
  shape, length, steps, runs = ("tiny", 16, 4, 2) if quick else ("slice", 128, 24, 6)
  config = PRESETS[shape]
  prompt = np.random.default_rng(0).integers(config.vocab_size - 1, size=length)
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as folder:
    print("Writing a random checkpoint.", file=sys.stderr)
    save(random_weights(config), folder)
    timers = {"fnx": fnx_timer(folder)}
    if importlib.util.find_spec("transformers") and importlib.util.find_spec("torch"):
      timers["transformers"] = transformers_timer(folder)
    else:
      print("transformers is not installed, so fnx is timed alone.", file=sys.stderr)

    def arm(timer: Timer) -> harness.Arm:
      timer(prompt, steps)  # warms it up
      return lambda _: dict(zip(("prefill", "decode"), timer(prompt, steps), strict=True))

    trials = harness.alternate(
      {name: arm(timer) for name, timer in timers.items()}, runs // 2, "timing"
    )

  decode = {name: [steps / s for s in trial.values("decode")] for name, trial in trials.items()}
  rows = [
    {
      "engine": name,
      "prefill_tok_s": length / trial.median("prefill"),
      "decode_tok_s": steps / trial.median("decode"),
      "fnx_decode_ratio": trial.median("decode") / trials["fnx"].median("decode"),
      "against_fnx": trial.against(trials["fnx"], "decode", harness.REQUEST_FLOOR_S),
      "decode_runs": decode[name],
    }
    for name, trial in trials.items()
  ]
  report.publish({"engines": rows}, shape=shape, prompt_tokens=length, decode_steps=steps)
  with report.plot("speed") as (axes,):
    for name, speeds in decode.items():
      axes.barh(name, statistics.median(speeds), alpha=0.6)
      axes.plot(speeds, [name] * runs, "k.")
    axes.set(xlabel="tokens per second (median, and each run)", title=f"bfloat16 decode, {shape}")


if __name__ == "__main__":
  report.run(main)
