"""Does the published size run on a machine smaller than the model, and how fast?

It writes random GGUF files with the headers of a download, which `--file` names: 73 GiB for
GSQ-RCO's IQ3_XXS, of which the experts are 42. The table is mostly holes, and on a small disk so
are some experts. Both engines read the experts in place, and each pass starts with none in memory.
It prefills 512 tokens and decodes 32, and figures are medians of 2 passes. Random routers choose
all experts about equally often, so real weights may read less, and a random head's drafts never
hold. It needs Linux, and frees the disk again.
"""

import bisect
import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from absl import flags

import fnx
from experiments.support import models, published_gguf, report, runners
from experiments.support.downloads import DOWNLOADS
from experiments.support.published import PUBLISHED
from fnx.config import LINEAR, SPARSE
from fnx.diagnostics import harness
from fnx.engine import plan
from fnx.storage import gguf_blocks, gguf_files
from fnx.system import machine
from fnx.weights import PRESETS, Checkpoint, residence

_PARTS = ("checks", "command", "memory", "speed")
_CHOSEN = flags.DEFINE_list("parts", list(_PARTS), "Those to run.")
_FILE = flags.DEFINE_enum("file", "gsq-iq3_xxs", list(DOWNLOADS), "The download to imitate.")
_EXPERTS = flags.DEFINE_integer("experts", None, "Written in a layer; else as fit the disk.", 10)
_KEEP = flags.DEFINE_string("keep", None, "A folder in which to keep the files for later runs.")
_SPARE_DISK = 8 * 2**30
_GIB = 2**30
_WARMING_STEPS = 4
_TITLES = {"prefill": "Prefill", "decode": "Decoding"}


def checks(path: Path) -> list[dict[str, Any]]:
  """The ends of the largest tensors, against their bytes as NumPy maps and decodes them."""
  weights = Checkpoint(path, dtype="float32").load(weights="mapped")
  config = weights.config
  params = weights.params
  opened = map(gguf_files.open_file, _trunk_files(path))
  stored = {name: blocks for file in opened for name, blocks in file.tensors.items()}
  generator: Any = np.random.default_rng(0)

  def compared(what: str, name: str, found: Any, x: np.ndarray | None = None) -> dict[str, Any]:
    kind, shape, rows = stored[name].kind, stored[name].shape, stored[name].rows
    data = np.memmap(rows.file.path, np.uint8, "r", rows.start, (rows.nbytes,))
    last = data.reshape(*shape[:-1], -1)[-1]
    expected = gguf_blocks.decode(kind, np.atleast_2d(last)).astype(np.float64).squeeze()
    expected = expected if x is None else expected @ x
    error = float(np.abs(np.asarray(found) - expected).max() / np.abs(expected).max())
    if not error < 1e-5:
      raise fnx.FnxError(f"{what} is wrong by {error:.1e} of its largest value")
    end = rows.start + rows.nbytes
    return {"check": what, "ends_at_gib": end / _GIB, "relative_error": f"{error:.0e}"}

  layer = len(config.layer_types) - 1
  last_expert = jnp.array([config.num_experts - 1])
  experts = params[f"layers_{layer}"]["mlp"]["experts"]
  x = generator.standard_normal(config.hidden_size, np.float32)
  hidden = generator.standard_normal(config.moe_intermediate_size, np.float32)
  gate, up = np.split(fnx.ops.expert_matmul(x[None], last_expert, experts["gate_up_proj"])[0], 2)
  down = fnx.ops.expert_matmul(hidden[None], last_expert, experts["down_proj"])[0]
  embedded = fnx.ops.embed(params["embed_tokens"]["weight"], jnp.array(config.vocab_size - 1))
  is_tied = config.tie_word_embeddings
  logit = fnx.ops.matmul(x, params["embed_tokens" if is_tied else "lm_head"]["weight"])[-1]
  table_row = weights.table.values(np.array([len(weights.table.stored[0]) - 1]))[0]
  return [
    compared("last expert, gate", f"blk.{layer}.ffn_gate_exps.weight", gate, x),
    compared("last expert, up", f"blk.{layer}.ffn_up_exps.weight", up, x),
    compared("last expert, down", f"blk.{layer}.ffn_down_exps.weight", down, hidden),
    compared("last token's embedding", "token_embd.weight", embedded),
    compared("last token's logit", "token_embd.weight" if is_tied else "output.weight", logit, x),
    compared("last table row", "per_layer_token_embd.weight", table_row),
  ]


def command(path: Path, flags_: list[str]) -> list[dict[str, Any]]:
  """`fnx generate` with drafts, and then without."""
  rows = []
  for extra in (["--depth=3"], ["--depth=0"]):
    line = ["generate", f"--model={path}", "--prompt=Why is the sky blue?", "--json", *flags_]
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "fnx", *line, *extra], stdout=subprocess.PIPE)
    if done.returncode:
      raise fnx.FnxError(f"fnx generate failed with status {done.returncode}")
    result = json.loads(done.stdout)
    shown = ("tokens", "drafted", "accepted", "compile_s", "decode_s", "expert_blocked_s")
    rows.append(
      {"command": " ".join(["generate", *extra]), "seconds": time.perf_counter() - began}
      | {name: result[name] for name in shown}
    )
  if rows[0]["tokens"] != rows[1]["tokens"] or not rows[0]["drafted"]:
    raise fnx.FnxError(f"drafted and serial decoding must give the same tokens: {rows}")
  return rows


@contextlib.contextmanager
def watched_memory() -> Iterator[Callable[[], int]]:
  """Yields a function that gives the peak bytes inside the `with`, of all but file pages."""
  peak = 0
  done = threading.Event()

  def watch() -> None:
    nonlocal peak
    while not done.wait(0.02):
      peak = max(peak, report.private_memory())

  threading.Thread(target=watch, daemon=True).start()
  try:
    yield lambda: peak
  finally:
    done.set()


def memory(path: Path, context: int, weights: str) -> list[dict[str, Any]]:
  """The peak from loading to the end of a drafted reply."""
  with watched_memory() as peak:
    checkpoint = Checkpoint(path)
    engine = fnx.load(checkpoint, weights=weights)
    prompt = _tokens(engine.config.vocab_size, context - 8, 0)
    result = engine.generate(prompt, 8, depth=3, stop_tokens=[])
  planned = plan(checkpoint, context, weights=weights)
  return [
    {
      "context": context,
      "peak_gib": peak() / _GIB,
      "planned_gib": planned.total / _GIB,
      "mapped_gib": planned.mapped / _GIB,
      "prefill_tok_s": result.prompt_tokens / result.prefill_s,
    }
  ]


def time_fnx(path: Path, prompt: np.ndarray, steps: int, weights: str) -> dict[str, float]:
  engine = fnx.load(path, weights=weights, draft_head=False)  # llama.cpp loads no head either
  # Sampling freely, so that a token's experts are as unrelated to the last one's as llama.cpp's.
  settings: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "stop_tokens": []}
  marks = [_mark()]
  result = engine.generate(
    prompt, 1 + _WARMING_STEPS + steps, 0, on_tokens=lambda _: marks.append(_mark()), **settings
  )
  # The first mark's time includes compiling, so the prefill's is the engine's own.
  return _costs(marks, steps) | {"prefill": result.prefill_s}


def time_llama_cpp(path: Path, prompt: np.ndarray, steps: int, _: str) -> dict[str, float]:
  runner = runners.LlamaCpp(path, machine.cores(), repacks=False)
  runner.reset(1)
  runner.feed(prompt[None, :1], True)  # pages in the dense matrices, which fnx has loaded by now
  runner.reset(1)
  marks = [_mark()]
  for tokens in (prompt, *prompt[::-1, None][: _WARMING_STEPS + steps]):
    runner.feed(tokens[None], True)
    marks.append(_mark())
  return _costs(marks, steps)


def speed(path: Path, vocabulary: int, length: int, steps: int, weights: str) -> dict[str, Any]:
  """Each pass is a new process that finds nothing of the files in memory."""
  files = _trunk_files(path)

  def arm(timer: Any, number: int) -> dict[str, float]:
    for file in files:
      with file.open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return harness.alone(timer, path, _tokens(vocabulary, length, number), steps, weights)

  arms: dict[str, harness.Arm] = {"fnx": functools.partial(arm, time_fnx)}
  if importlib.util.find_spec("llama_cpp"):
    arms["llama.cpp"] = functools.partial(arm, time_llama_cpp)
  else:
    print("llama-cpp-python is not installed, so it is left out.", file=sys.stderr)
  trials = harness.alternate(arms, 1, "timing")
  rows = [
    {
      "engine": name,
      "prefill_tok_s": length / trial.median("prefill"),
      "decode_tok_s": 1 / trial.median("decode"),
      "prefill_disk_gb": trial.median("prefill_bytes") / 1e9,
      "token_disk_gb": trial.median("decode_bytes") / 1e9,
      "passes": trial.passes,
    }
    for name, trial in trials.items()
  ]
  with report.plot("full_size", 2, sharey=True) as panels:
    for axes, key, count in zip(panels, ("prefill", "decode"), (length, 1), strict=True):
      for name, trial in trials.items():
        axes.barh(name, count / trial.median(key), color="C0" if name == "fnx" else "C7", alpha=0.7)
        axes.plot([count / seconds for seconds in trial.values(key)], [name] * 2, "k.")
      axes.set(xlabel="speed, tokens per second", title=_TITLES[key])
    panels[0].set_ylabel("engine (a dot is one pass)")
    panels[0].invert_yaxis()
  if len(trials) == 1:
    return {"speed": rows}
  return {
    "speed": rows,
    "ratios": [harness.ratios(trials["fnx"], trials["llama.cpp"], "prefill", "decode")],
  }


def _trunk_files(path: Path) -> list[Path]:
  return [file.path for file in Checkpoint(path, draft_head=False).found.opened]


def _tokens(vocabulary: int, count: int, seed: int) -> np.ndarray:
  return np.random.default_rng(seed).integers(vocabulary, size=count)


def _mark() -> tuple[float, int]:
  return time.perf_counter(), _bytes_read()


def _costs(marks: list[tuple[float, int]], steps: int) -> dict[str, float]:
  """The marks are at the start, after the prefill, and after each step."""
  prefill = np.subtract(marks[1], marks[0])
  step = np.subtract(marks[-1], marks[-1 - steps]) / steps
  names = "prefill", "prefill_bytes", "decode", "decode_bytes"
  return dict(zip(names, [*prefill.tolist(), *step.tolist()], strict=True))


def _bytes_read() -> int:
  return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


@contextlib.contextmanager
def random_model(config: fnx.Config) -> Iterator[tuple[Path, dict[str, Any]]]:
  """Its first file, and its sizes."""
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as scratch:
    folder = Path(_KEEP.value or scratch, _FILE.value).expanduser()
    download = DOWNLOADS[_FILE.value]
    size = functools.partial(published_gguf.written_bytes, config, download)
    folder.mkdir(parents=True, exist_ok=True)
    if not (note := folder / "written.json").exists():
      room = shutil.disk_usage(folder).free - _SPARE_DISK
      most = bisect.bisect_right(range(1, config.num_experts + 1), room, key=size)
      experts = _EXPERTS.value or most
      if not config.num_experts_per_tok <= experts <= most:
        raise fnx.FnxError(f"{folder} has room for {most} of {config.num_experts} experts a layer")
      path = published_gguf.write(folder, config, download, experts)
      note.write_text(json.dumps([str(path.relative_to(folder)), experts]))
    name, experts = json.loads(note.read_text())
    written = size(experts)
    sizes = {
      "size_gib": sum(file.stat().st_size for file in folder.rglob("*.gguf")) / _GIB,
      "written_gib": written / _GIB,
      "experts_written": experts,
      "experts_gib": (written - size(0)) / _GIB,
    }
    yield folder / name, sizes


@contextlib.contextmanager
def given_model() -> Iterator[tuple[Path, dict[str, Any]]]:
  generates = "command" in _CHOSEN.value
  checkpoint = report.checkpoint(
    tokenizer=generates, draft_head=generates, table="checks" in _CHOSEN.value
  )
  if checkpoint.layout != "GGUF":
    raise fnx.FnxError(f"{report.MODEL.value} is not GGUF, which this experiment's peers read")
  path = models.on_disk(checkpoint)
  yield path, {"size_gib": sum(file.stat().st_size for file in _trunk_files(path)) / _GIB}


def main() -> None:
  if unknown := set(_CHOSEN.value) - set(_PARTS):
    raise fnx.FnxError(f"{min(unknown)} is no part; choose from {', '.join(_PARTS)}")
  report.refuse_with_model(_FILE, _EXPERTS, _KEEP)
  config = PUBLISHED
  weights = "auto"
  context = 4096
  length = 512
  steps = 32
  if report.QUICK.value:
    config = dataclasses.replace(PRESETS["tiny"], ple_embed_dim=512, hidden_size=512)
    config = dataclasses.replace(config, layer_types=(LINEAR, SPARSE), ple_layer_ids=(1,))
    weights = "mapped"
    context = 64
    length = 32
    steps = 4
  with given_model() if report.MODEL.value else random_model(config) as (path, sizes):
    tables: dict[str, Any] = {"files": [sizes | {"memory_gib": residence.device_size() / _GIB}]}
    if "checks" in _CHOSEN.value:
      tables["checks"] = harness.alone(checks, path)
    if "command" in _CHOSEN.value:
      tables["command"] = command(path, ["--weights=mapped"] if report.QUICK.value else [])
    if "memory" in _CHOSEN.value:
      tables["memory"] = harness.alone(memory, path, context, weights)
    if "speed" in _CHOSEN.value:
      tables |= speed(path, Checkpoint(path).config.vocab_size, length, steps, weights)
  report.publish(tables)


if __name__ == "__main__":
  report.run(main)
