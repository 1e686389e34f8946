"""How fast is fnx beside llama.cpp, on the same GGUF file?

The file holds random weights of the `slice` shape, in the tensor types of a download: ISTA-DASLab's
GSQ-RCO or Unsloth's UD. Where a download's layers differ, the types take turns;
`support/downloads.py` says which are inferred. Each engine has a process of its own and 2 threads,
and loads no draft head. It prefills 512 tokens and decodes 16, and figures are medians over passes.
llama.cpp is llama-cpp-python 0.3.36, compiled for the machine, and has no x86 kernel for Q2_0. fnx
has its default settings, and only its times include choosing each token. llama.cpp's prefill skips
the last layer's experts where no logits are asked for. `ud` is UD-Q4_K_XL, and `4bit` is MLX's
format. A verify step has 4 tokens, and its bytes are computed. The share of bandwidth compares
decoding with a plain reduction in the same run. `--engines` adds transformers and fnx's `xla`
forms, and `--profile` times the model's parts.
"""

import concurrent.futures
import contextlib
import functools
import importlib.util
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from tqdm import tqdm

import fnx
from experiments.support import models, profiling, report, runners
from fnx.diagnostics import harness
from fnx.system import machine
from fnx.weights import PRESETS, Checkpoint

_ENGINES = flags.DEFINE_list("engines", None, "Those to time; else all that are installed.")
_THREADS = flags.DEFINE_integer("threads", machine.cores(), "For each engine on the CPU.", 1)
_REPEATS = flags.DEFINE_integer("repeats", 3, "Each is two passes over the engines.", 1)
_PROFILE = flags.DEFINE_bool("profile", False, "Give fnx's time by model part instead.")

_QUANTISED = ("q8_0", "ud", "q4_0")  # by llama.cpp
_LOW_BITS = ("gsq-q2_0", "gsq-iq3_xxs", "ud-iq1_s", "ud-iq4_xs")
_GGUF_FILES = (*_LOW_BITS, "bf16", *_QUANTISED)  # which fnx and llama.cpp both read
_PEERS = {
  "transformers": ("torch", "transformers"),
  "llama": ("llama_cpp",),
  **{f"llama-{name}": ("llama_cpp",) for name in _GGUF_FILES},
  **{f"fnx-{name}": ("llama_cpp",) for name in _QUANTISED},
}
_ON_REQUEST = ("fnx-inexact", "fnx-xla")
_QUICK_ENGINES = ("fnx-bf16", "llama-bf16", "transformers", "fnx-4bit-drafts")
_GIVEN = "given"  # the form of --model, which is timed as it is stored
_TITLES = {"prefill": "Prefill", "decode": "Decoding", "batch": "Decoding a batch of 8"}
_runner: list[runners.Runner] = []  # in each engine's process


def engines(threads: int) -> dict[str, tuple[str, Callable[[Path], runners.Runner]]]:
  """By name: the form of the model, and what runs it."""
  llama: Callable[[Path], runners.Runner] = functools.partial(runners.LlamaCpp, threads=threads)
  if report.MODEL.value:
    return {
      "fnx": (_GIVEN, runners.Fnx),
      "llama": (_GIVEN, llama),
      "transformers": (_GIVEN, functools.partial(runners.Transformers, threads=threads)),
      "fnx-inexact": (_GIVEN, runners.Inexact),
      "fnx-xla": (_GIVEN, functools.partial(runners.Fnx, backend="xla")),
      "fnx-drafts": (_GIVEN, runners.Drafts),
    }
  return {
    **{
      f"{engine}-{name}": (name if name in _LOW_BITS else f"{name}.gguf", runner)
      for name in _GGUF_FILES
      for engine, runner in (("fnx", runners.Fnx), ("llama", llama))
    },
    "transformers": ("bf16", functools.partial(runners.Transformers, threads=threads)),
    "fnx-inexact": ("bf16", runners.Inexact),
    "fnx-bf16-drafts": ("bf16", runners.Drafts),
    "fnx-xla": ("bf16", functools.partial(runners.Fnx, backend="xla")),
    "fnx-4bit": ("4bit", runners.Fnx),
    "fnx-4bit-drafts": ("4bit", runners.Drafts),
  }


def start(
  make: Callable[[Path], runners.Runner], path: Path, prompt: np.ndarray
) -> dict[str, float]:
  """Compiles, and pages the weights in."""
  _runner.append(runner := make(path))
  runner.basics(prompt, 4)
  costs = {"compile_s": runner.compile_s, "peak": report.peak_memory()}
  runner.extras(prompt, 2)
  return costs


def measure(prompt: np.ndarray, steps: int) -> dict[str, float]:
  return _runner[0].basics(prompt, steps) | _runner[0].extras(prompt, steps)


def summary(
  name: str, trial: harness.Trial, length: int, path: Path, rate: float
) -> dict[str, Any]:
  checkpoint = Checkpoint(path)
  bytes_of = functools.partial(runners.bytes_per_step, checkpoint.config, checkpoint.shapes())

  def scaled(key: str, scale: Callable[[float], float]) -> float | None:
    return scale(trial.median(key)) if key in trial.passes[0] else None

  return {
    "engine": name,
    "prefill_tok_s": scaled("prefill", lambda seconds: length / seconds),
    "decode_tok_s": scaled("decode", lambda seconds: 1 / seconds),
    "verify_over_step": scaled("verify", lambda seconds: seconds / trial.median("step")),
    "verify_bytes_over_step": scaled("verify", lambda _: bytes_of(runners.WINDOW) / bytes_of(1)),
    "round_ms": scaled("round", lambda seconds: 1e3 * seconds),
    "batch8_tok_s": scaled("batch", lambda seconds: runners.BATCH / seconds),
    "compile_s": trial.median("compile_s") or None,
    "peak_gib": max(trial.values("peak")) / 2**30,
    "bandwidth_share": scaled("decode", lambda seconds: bytes_of(1) / rate / seconds),
    "passes": trial.passes,
  }


def ratios(trials: dict[str, harness.Trial]) -> list[dict[str, Any]]:
  pairs = [(f"fnx-{name}", f"llama-{name}") for name in _GGUF_FILES]
  pairs += [("fnx-bf16", other) for other in ("transformers", "fnx-inexact", "fnx-xla")]
  pairs += [("fnx", other) for other in ("llama", "transformers", "fnx-inexact", "fnx-xla")]
  rows = []
  for ours, theirs in (pair for pair in pairs if set(pair) <= trials.keys()):
    row: dict[str, Any] = {"fnx": ours, "against": theirs}
    row |= harness.ratios(trials[ours], trials[theirs], "prefill", "decode")
    rows.append(row | {"peak_memory": trials[ours].median("peak") / trials[theirs].median("peak")})
  return rows


def time_together(
  paths: dict[str, Path], prompts: np.ndarray, steps: int
) -> tuple[dict[str, harness.Trial], float]:
  """Each engine's trial, and the memory's bytes a second meanwhile."""
  threads = _THREADS.value
  context = multiprocessing.get_context("spawn")
  with contextlib.ExitStack() as stack:

    def arm(name: str) -> harness.Arm:
      pool = stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, context))
      costs = pool.submit(start, engines(threads)[name][1], paths[name], prompts[-1]).result()
      return lambda number: pool.submit(measure, prompts[number], steps).result() | costs

    arms = {name: arm(name) for name in tqdm(paths, "starting", leave=False)}
    arms["memory"] = lambda _: {"bytes_s": runners.bandwidth(threads)}
    trials = harness.alternate(arms, len(prompts) // 2, "timing")
  rate = trials.pop("memory").median("bytes_s")
  return trials, rate


def compare(paths: dict[str, Path], prompts: np.ndarray, steps: int) -> None:
  """One model's engines at a time, since all of them would not fit in 24 GiB."""
  threads = _THREADS.value
  length = prompts.shape[1]
  trials: dict[str, harness.Trial] = {}
  rows = []
  rates = []
  for model in dict.fromkeys(path.stem for path in paths.values()):
    own = {name: path for name, path in paths.items() if path.stem == model}
    timed, rate = time_together(own, prompts, steps)
    trials |= timed
    rows += [summary(name, trial, length, own[name], rate) for name, trial in timed.items()]
    rates.append({"model": model, "read_gb_s": rate / 1e9})
  tables = {"engines": rows, "ratios": ratios(trials), "memory": rates}
  report.publish(
    {name: table for name, table in tables.items() if table}, prompt_tokens=length, threads=threads
  )
  if decoders := {name: trial for name, trial in trials.items() if "decode" in trial.passes[0]}:
    draw_speeds(decoders, length)


def draw_speeds(trials: dict[str, harness.Trial], length: int) -> None:
  tokens = {"prefill": length, "decode": 1, "batch": runners.BATCH}
  with report.plot("speed", 3, sharey=True) as panels:
    for axes, (key, title) in zip(panels, _TITLES.items(), strict=True):
      for name, trial in trials.items():
        speeds = [tokens[key] / measured[key] for measured in trial.passes if key in measured]
        colour = "C0" if "fnx" in name else "C7"
        axes.barh(name, statistics.median(speeds or [0]), color=colour, alpha=0.7)
        axes.plot(speeds, [name] * len(speeds), "k.")
      axes.set(xlabel="speed, tokens per second", title=title)
    panels[0].set_ylabel("engine (a dot is one pass)")
    panels[0].invert_yaxis()


def profile(paths: dict[str, Path], prompt: np.ndarray) -> None:
  rows: list[dict[str, Any]] = []
  for name, path in paths.items():
    steps = runners.Steps(path, name != "fnx-inexact", "xla" if name == "fnx-xla" else "auto")
    for count, repeats in ((1, 20), (runners.WINDOW, 10), (len(prompt), 1)):
      rows += [{"engine": name} | row for row in profiling.by_part(steps, prompt[:count], repeats)]
  report.publish({"profile": rows})
  shown = [row for row in rows if row["engine"] == rows[0]["engine"] and row["xla_ms"] is not None]
  with report.plot("profile", 3, size=(11, 3.8), sharey=True) as panels:
    for axes, count in zip(panels, dict.fromkeys(row["tokens"] for row in shown), strict=False):
      parts, kernels, xla = zip(
        *((r["part"], r["kernels_ms"], r["xla_ms"]) for r in shown if r["tokens"] == count),
        strict=True,
      )
      axes.barh(parts, kernels, label="in fnx's kernels")
      axes.barh(parts, xla, left=kernels, label="in XLA's")
      axes.set(xlabel="time, ms", title=f"A step of {count} token{'s' * (count > 1)}")
    panels[0].set_ylabel(f"part of the model, in {rows[0]['engine']}")
    panels[0].invert_yaxis()
    report.legend(panels[0])


def unfit_engines(checkpoint: Checkpoint) -> dict[str, str]:
  """Those that cannot run --model, and why."""
  layout = checkpoint.layout
  unfit = {}
  if layout != "GGUF":
    unfit["llama"] = "is not GGUF"
  if layout != "published":
    unfit["transformers"] = "is not in the published layout"
  if not checkpoint.config.mtp_num_hidden_layers:
    unfit["fnx-drafts"] = "has no draft head"
  return unfit


def chosen_engines(given: Checkpoint | None) -> list[str]:
  known = engines(1)
  unfit = unfit_engines(given) if given else {}
  lacking = {name for name in known if not all(map(importlib.util.find_spec, _PEERS.get(name, ())))}
  if _ENGINES.value:
    if bad := set(_ENGINES.value) & unfit.keys():
      raise fnx.FnxError(f"{min(bad)} cannot run {report.MODEL.value}, which {unfit[min(bad)]}")
    if bad := set(_ENGINES.value) - (known.keys() - lacking):
      raise fnx.FnxError(f"{min(bad)} is unknown or not installed; choose from {', '.join(known)}")
    return _ENGINES.value
  if _PROFILE.value:
    return ["fnx"] if given else ["fnx-bf16"] if report.QUICK.value else ["fnx-bf16", "fnx-4bit"]
  wanted = _QUICK_ENGINES if report.QUICK.value and not given else known
  usual = [name for name in wanted if name not in (*unfit, *_ON_REQUEST)]
  if left_out := lacking.intersection(usual):
    print(f"Not installed, so left out: {', '.join(sorted(left_out))}.", file=sys.stderr)
  return [name for name in usual if name not in lacking]


def main() -> None:
  report.refuse_with_model(models.FOLDER)
  preset, length, steps, repeats = (
    ("tiny", 32, 4, 1) if report.QUICK.value else ("slice", 512, 16, _REPEATS.value)
  )
  # Inherited by the engines' processes, which may have to share a GPU.
  os.environ.update(FNX_THREADS=str(_THREADS.value), XLA_PYTHON_CLIENT_PREALLOCATE="false")
  given = report.checkpoint() if report.MODEL.value else None
  config = given.config if given else PRESETS[preset]
  prompts = np.random.default_rng(0).integers(config.vocab_size - 1, size=(2 * repeats, length))
  names = chosen_engines(given)
  with models.folder() as folder:
    if given:
      paths = dict.fromkeys(names, models.on_disk(given))
    else:
      paths = {name: models.written(folder, engines(1)[name][0]) for name in names}
    if _PROFILE.value:
      profile(
        {name: path for name, path in paths.items() if "fnx" in name and "drafts" not in name},
        prompts[0],
      )
    else:
      compare(paths, prompts, steps)


if __name__ == "__main__":
  report.run(main)
