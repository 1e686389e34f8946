"""How long does a round of the published 48 layers take to compile, here and in another clone?"""

import json
import os
import subprocess
import sys
from pathlib import Path

from absl import flags

import fnx
from experiments import compiling, published, report
from fnx.diagnostics import harness

_AGAINST = flags.DEFINE_string("against", None, "Another clone, to time in turn with this one.")


def in_clone(clone: Path, config: fnx.Config) -> dict[str, float]:
  timer = f"runpy.run_path({compiling.__file__!r})['seconds_to_compile']"
  script = f"import runpy; print({timer}({json.dumps(config.to_dict())!r}))"
  environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
  done = subprocess.run(
    [sys.executable, "-c", script], cwd=clone, env=environment, capture_output=True, text=True
  )
  if done.returncode:
    raise fnx.FnxError(f"compiling failed in {clone}: {done.stderr.splitlines()[-1]}")
  return {"seconds": float(done.stdout)}


def main() -> None:
  config = published.with_layers(4 if report.QUICK.value else 48)
  if report.MODEL.value:
    config = report.checkpoint(draft_head=True).config
  clones = {"this": Path(__file__).parents[1]}
  if _AGAINST.value:
    clones["other"] = Path(_AGAINST.value).expanduser()
    if not (clones["other"] / "fnx").is_dir():
      raise fnx.FnxError(f"{_AGAINST.value} is not a clone of fnx")
  arms: dict[str, harness.Arm] = {
    name: lambda _, clone=clone: in_clone(clone, config)  # type: ignore[misc]
    for name, clone in clones.items()
  }
  trials = harness.alternate(arms, 1, "compiling")
  rows = [
    {"clone": name, "seconds": trial.median("seconds"), "passes": trial.passes}
    for name, trial in trials.items()
  ]
  report.publish({"compiling": rows}, layers=len(config.layer_types))


if __name__ == "__main__":
  report.run(main)
