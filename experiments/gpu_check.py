"""Does the contract hold on this GPU, and how fast is fnx there? It needs no download."""

import concurrent.futures
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
from absl import flags

from experiments.support import report

_EMULATED = flags.DEFINE_bool("emulated", False, "Rehearse on the emulator, timing a tiny model.")
_MINUTES = flags.DEFINE_float("minutes", 9.5, "A step that runs past this is stopped, and fails.")
_SUITE = [
  f"tests/test_{name}.py" for name in ("ops", "products", "tokenwise", "joining", "expert_cache")
]
_DEVICE = (
  "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind, 'jax', jax.__version__)"
)
_FIRST_CONTACT = "import fnx; print(fnx.ops.resolve_backend())"


def run(name: str, arguments: list[str], deadline: float, is_alone: bool = True) -> dict[str, Any]:
  print(f"Running {name}.", file=sys.stderr)
  began = time.monotonic()
  environment = os.environ | {"FNX_BACKEND": "cuda-emulated" if _EMULATED.value else "cuda"}
  if not is_alone:
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
  try:
    done = subprocess.run(
      [sys.executable, *arguments],
      env=environment,
      capture_output=True,
      timeout=max(deadline - began, 0.1),
    )
    outcome = "FAIL" if done.returncode else "pass"
    output = done.stdout + done.stderr[-2000:] * bool(done.returncode)
  except subprocess.TimeoutExpired as stopped:
    outcome = "FAIL: out of time"
    output = stopped.stdout or b""
  lines = output.decode(errors="replace").splitlines()
  return {"step": name, "outcome": outcome, "seconds": time.monotonic() - began, "output": lines}


def main() -> None:
  jax.config.update("jax_platforms", "cpu")  # the card's memory is for the steps' processes
  if report.MODEL.value:
    report.checkpoint(draft_head=True)
  out = Path(str(report.OUT.value))
  deadline = time.monotonic() + 60 * _MINUTES.value
  device = " ".join(run("JAX", ["-c", _DEVICE], deadline)["output"])
  if not (device.startswith("gpu") or _EMULATED.value):
    sys.exit(f"JAX sees no GPU, only: {device}. Install the `cuda` extra.")
  steps = [run("building and first contact", ["-c", _FIRST_CONTACT], deadline)]
  untimed = {
    "the bundled hashes and the contract": ["-m", "fnx", "check", *report.model_flag()],
    "the ops' suite": ["-m", "pytest", "-q", "--tb=short", *_SUITE, "-k", "cuda"],
  }
  timed = {"speed": "--exact", "speed in 12 GB": "--capped", "speed with exact=False": "--noexact"}
  if report.QUICK.value:
    print("--quick only builds the kernels and times a tiny model.", file=sys.stderr)
    untimed = {}
    del timed["speed with exact=False"]
  with concurrent.futures.ThreadPoolExecutor() as pool:
    steps += pool.map(lambda name: run(name, untimed[name], deadline, is_alone=False), untimed)
  for name, flag in timed.items():
    arguments = ["-m", "experiments.support.gpu_speed", flag, f"--out={out / flag.strip('-')}"]
    arguments += report.model_flag()
    steps.append(
      run(name, arguments + ["--quick"] * (report.QUICK.value or _EMULATED.value), deadline)
    )

  sections = [
    f"## {step['step']}: {step['outcome']}, {step['seconds']:.0f} s\n\n```\n"
    + "\n".join(step["output"])
    + "\n```\n"
    for step in steps
  ]
  (out / "report.md").write_text("\n".join([f"# fnx on {device}\n", *sections]))
  report.publish({"steps": steps}, device=device)
  print(f"See {out / 'report.md'}.")
  sys.exit(any(step["outcome"] != "pass" for step in steps))


if __name__ == "__main__":
  report.run(main)
