"""Does the contract hold on this GPU, and how fast is fnx there? It downloads nothing."""

import concurrent.futures
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from absl import flags

from experiments import report

_ANY_DEVICE = flags.DEFINE_bool("any_device", False, "Run without a GPU too, on the XLA back end.")
_MINUTES = flags.DEFINE_float("minutes", 7.5, "A step that runs past this is stopped, and fails.")
_SUITE = ["tests/test_ops.py", "tests/test_quantised.py"]
_DEVICE = (
  "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind, 'jax', jax.__version__)"
)


def run(name: str, arguments: list[str], deadline: float) -> dict[str, Any]:
  print(f"Running {name}.", file=sys.stderr)
  began = time.monotonic()
  # The steps share the GPU, so none may claim it all.
  environment = os.environ | {"FNX_BACKEND": "xla", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
  try:
    done = subprocess.run(
      [sys.executable, *arguments],
      env=environment,
      capture_output=True,
      timeout=max(deadline - began, 0.1),
    )
    outcome, output = (
      "FAIL" if done.returncode else "pass",
      done.stdout + done.stderr[-2000:] * bool(done.returncode),
    )
  except subprocess.TimeoutExpired as stopped:
    outcome, output = "FAIL: out of time", stopped.stdout or b""
  lines = output.decode(errors="replace").splitlines()
  return {"step": name, "outcome": outcome, "seconds": time.monotonic() - began, "output": lines}


def main() -> None:
  out, deadline = Path(str(report.OUT.value)), time.monotonic() + 60 * _MINUTES.value
  device = " ".join(run("JAX", ["-c", _DEVICE], deadline)["output"])
  if not (device.startswith("gpu") or _ANY_DEVICE.value):
    sys.exit(f"JAX sees no GPU, only: {device}. Install the `cuda` extra.")
  untimed = {
    "fnx check": ["-m", "fnx", "check"],
    "the back-end suite": ["-m", "pytest", "-q", "--tb=short", *_SUITE],
  }
  with concurrent.futures.ThreadPoolExecutor() as pool:
    steps = list(pool.map(run, untimed, untimed.values(), [deadline] * len(untimed)))
  speed = ["-m", "experiments.speed", f"--out={out / 'speed'}", "--engines=fnx-bf16", "--repeats=1"]
  steps.append(run("the benchmark", speed + ["--quick"] * report.QUICK.value, deadline))

  sections = [
    f"## {step['step']}: {step['outcome']}, {step['seconds']:.0f} s\n\n```\n"
    + "\n".join(step["output"])
    + "\n```\n"
    for step in steps
  ]
  (out / "report.md").write_text("\n".join([f"# fnx on {device}\n", *sections]))
  print(
    *(f"{step['outcome']:18}{step['step']}" for step in steps),
    f"See {out / 'report.md'}.",
    sep="\n",
  )
  sys.exit(any(step["outcome"] != "pass" for step in steps))


if __name__ == "__main__":
  report.run(main)
