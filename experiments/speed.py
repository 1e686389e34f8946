"""Is fnx's bfloat16 decode as fast as transformers'? Both run one checkpoint, in turns."""

import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
from tqdm import tqdm

import fnx
from experiments import report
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

    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in timers}
    for run in tqdm(range(runs + 1), "timing", leave=False):
      for name in list(timers)[:: 1 if run % 2 else -1]:  # A B B A, to cancel drift
        seconds[name].append(timers[name](prompt, steps))

  # The first run of each warms it up.
  decode = {name: [steps / spent for _, spent in times[1:]] for name, times in seconds.items()}
  rows = [
    {
      "engine": name,
      "prefill_tok_s": statistics.median(length / spent for spent, _ in times[1:]),
      "decode_tok_s": statistics.median(decode[name]),
      "fnx_decode_ratio": statistics.median(decode["fnx"]) / statistics.median(decode[name]),
      "decode_runs": decode[name],
    }
    for name, times in seconds.items()
  ]
  report.publish({"engines": rows}, shape=shape, prompt_tokens=length, decode_steps=steps)
  with report.plot("speed") as (axes,):
    for name, speeds in decode.items():
      axes.barh(name, statistics.median(speeds), alpha=0.6)
      axes.plot(speeds, [name] * runs, "k.")
    axes.set(xlabel="tokens per second (median, and each run)", title=f"bfloat16 decode, {shape}")


if __name__ == "__main__":
  report.run(main)
