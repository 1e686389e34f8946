"""How many programs does everyday work compile, and how long does it wait?

Each piece of work runs twice on the bundled model, in new processes that share a cache which starts
empty. The counts include JAX's own tiny programs. `--against` runs another clone too.
`mixed_load` is 40 requests that arrive at a batch of 8, `training_loop` updates an adapter 3 times,
and `one_round` only compiles a round of the published 48 layers.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from absl import flags
from tqdm import tqdm

import fnx
from experiments.support import compiling, published, report

_AGAINST = flags.DEFINE_string("against", None, "Another clone, to time in turn with this one.")
_ON_THE_BUNDLED_MODEL = "script", "second_engine", "chat", "mixed_load", "training_loop"


def run_in(clone: Path, cache: str, *work: str) -> dict[str, Any]:
  environment = os.environ | {"FNX_PROGRAM_CACHE": cache, "PYTHONPATH": str(clone.absolute())}
  environment.pop("JAX_COMPILATION_CACHE_DIR", None)
  began = time.perf_counter()
  command = [sys.executable, "-P", compiling.__file__, *work]
  done = subprocess.run(command, env=environment, capture_output=True, text=True)
  if done.returncode:
    raise fnx.FnxError(f"{work[0]} failed in {clone}: {done.stderr.splitlines()[-1]}")
  return {"seconds": time.perf_counter() - began} | json.loads(done.stdout)


def measure(clone: Path, *work: str) -> dict[str, Any]:
  with tempfile.TemporaryDirectory() as cache:
    first = run_in(clone, cache, *work)
    second = run_in(clone, cache, *work)
  return {
    "programs": len(first["compiles"]),
    "compile_s": sum(seconds for _, seconds in first["compiles"]),
    "first_run_s": first["seconds"],
    "programs_again": len(second["compiles"]),
    "second_run_s": second["seconds"],
    "compiles": first["compiles"],
  }


def main() -> None:
  works: list[tuple[str, ...]] = [("script",)]
  if report.MODEL.value:
    works = [("one_round", json.dumps(report.checkpoint(draft_head=True).config.to_dict()))]
  elif not report.QUICK.value:
    works = [(name,) for name in _ON_THE_BUNDLED_MODEL]
    works.append(("one_round", json.dumps(published.with_layers(48).to_dict())))
  clones = {"this": Path(__file__).parents[1]}
  if _AGAINST.value:
    clones["other"] = Path(_AGAINST.value).expanduser()
    if not (clones["other"] / "fnx").is_dir():
      raise fnx.FnxError(f"{_AGAINST.value} is not a clone of fnx")
  rows = [
    {"work": work[0], "clone": name, **measure(clone, *work)}
    for work in tqdm(works, "compiling", leave=False)
    for name, clone in clones.items()
  ]
  report.publish({"compiling": rows})
  with report.plot("compile_time") as (axes,):
    labels = [f"{row['work']}, {row['clone']} clone" for row in rows]
    for run, height in (("first", 0.8), ("second", 0.4)):
      axes.barh(labels, [row[f"{run}_run_s"] for row in rows], height, label=f"{run} run")
    axes.invert_yaxis()
    axes.set(title="What compiling costs", xlabel="time, s", ylabel="work")
    report.legend(axes)


if __name__ == "__main__":
  report.run(main)
