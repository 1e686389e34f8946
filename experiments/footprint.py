"""Does `fnx plan` foresee the memory of a run?

Sizes are in GiB, with drafts on `slice`. With a batch, a prompt that fills the context joins the
others. The plan's `runtime` allowance was set from the first two rows, so those do not test it.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import fnx
from experiments.support import models, report
from fnx.diagnostics import harness
from fnx.engine import plan
from fnx.weights import Checkpoint

_GIB = 2**30


def memory(path: Path, context: int, batch: int) -> dict[str, Any]:
  checkpoint = Checkpoint(path)
  planned = plan(checkpoint, context, batch)
  engine = fnx.load(checkpoint)
  loaded = report.peak_memory()
  running = engine.batch(batch)
  generator = np.random.default_rng(0)
  # The worst case: the longest prompt joins a batch whose other rows are all decoding.
  lengths = [*[16] * (batch - 1), context - 16]
  tickets = [
    running.submit(
      generator.integers(engine.config.vocab_size, size=n), context - n, stop_tokens=[]
    )
    for n in lengths
  ]
  assert tickets[-1].result().tokens
  return {
    "model": path.name,
    "context": context,
    "batch": batch,
    "weights_gib": planned.weights / _GIB,
    "peak_loading_gib": loaded / _GIB,
    "planned_gib": planned.total / _GIB,
    "peak_gib": report.peak_memory() / _GIB,
    "plan_over_peak": planned.total / report.peak_memory(),
  }


def starts(path: Path, folder: Path) -> list[dict[str, Any]]:
  """From the start of `fnx generate` to its first token, before and after programs are cached."""
  np.save(folder / "prompt.npy", np.arange(16))
  command = [
    sys.executable,
    "-m",
    "fnx",
    "generate",
    f"--model={path}",
    f"--tokens={folder}/prompt.npy",
    "--max_tokens=1",
  ]
  environment = os.environ | {"FNX_PROGRAM_CACHE": str(folder / "programs")}
  rows = []
  for start in ("first", "second"):
    began = time.perf_counter()
    with subprocess.Popen(
      command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
      assert run.stdout
      printed = run.stdout.read(1)
      seconds = time.perf_counter() - began
      _, errors = run.communicate()
    if not printed:
      raise fnx.FnxError(f"fnx generate failed: {errors.decode().splitlines()[-1]}")
    rows.append({"start": start, "seconds_to_first_token": seconds})
  return rows


def draw(peaks: list[dict[str, Any]], started: list[dict[str, Any]]) -> None:
  with report.plot("footprint", 2, size=(9, 3.8)) as (sizes, times):
    places = np.arange(len(peaks))
    sizes.bar(places - 0.2, [row["planned_gib"] for row in peaks], 0.4, label="planned")
    sizes.bar(places + 0.2, [row["peak_gib"] for row in peaks], 0.4, label="measured")
    labels = [f"{row['model']}\n{row['batch']} x {row['context']:,}" for row in peaks]
    sizes.set(xticks=places, xticklabels=labels, xlabel="model, and requests x tokens")
    sizes.set(ylabel="memory, GiB", title="Peak memory")
    report.legend(sizes)
    times.bar(*zip(*(row.values() for row in started), strict=True), color="C7")
    times.set(xlabel="start of the command", ylabel="time, s", title="To the first token")


def main() -> None:
  report.refuse_with_model(models.FOLDER)
  given = models.on_disk(report.checkpoint()) if report.MODEL.value else None
  cases = [("bf16", 1024, 1), ("4bit", 4096, 1), ("4bit", 16_384, 1), ("4bit", 16_384, 8)]
  if report.QUICK.value:
    cases = [("4bit", 64, 1)]
  with models.folder() as folder, tempfile.TemporaryDirectory(dir=report.OUT.value) as scratch:
    peaks = [
      harness.alone(memory, given or models.written(folder, form), context, batch)
      for form, context, batch in tqdm(cases, "measuring memory", leave=False)
    ]
    started = starts(given or models.written(folder, "bf16"), Path(scratch))
  report.publish({"memory": peaks, "starts": started})
  draw(peaks, started)


if __name__ == "__main__":
  report.run(main)
