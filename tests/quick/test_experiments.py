"""Every experiment's --quick run, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tools.figures_page import experiments

ROOT = Path(__file__).parents[2]
EXPERIMENTS = list(experiments())
NEEDS_LINUX = ("full_size", "image_speed", "lora_step", "serve_load")  # they read /proc
FLAGS = {"gpu_check": ["--emulated"]}
WITHOUT_A_PLOT = ("gpu_check", "image_speed", "lora_step")


def run(name, *flags):
  command = [sys.executable, "-m", "tests.quick.with_labels", f"experiments.{name}", "--quick"]
  return subprocess.run([*command, *flags], cwd=ROOT, capture_output=True, text=True, timeout=900)


# `make gpu-plan` runs that one, in the environment that it needs.
@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name != "gpu_plan"])
def test_a_quick_run_writes_its_results_and_a_labelled_plot(name, tmp_path):
  if name in NEEDS_LINUX and sys.platform != "linux":
    pytest.skip("it needs Linux")
  done = run(name, f"--out={tmp_path}", *FLAGS.get(name, ()))
  assert done.returncode == 0, done.stdout + done.stderr
  results = json.loads((tmp_path / "results.json").read_text())
  assert results["quick"]
  plots = sorted(tmp_path.glob("*.png"))
  assert bool(plots) == (name not in WITHOUT_A_PLOT)
  assert all(plot.with_suffix(".pdf").read_bytes().startswith(b"%PDF") for plot in plots)
  if name in ("serve_load", "soak"):
    (soak,) = results["soak"]
    assert soak["differing"] == 0 and soak["tokens"] > 0
  if name == "planted_faults":
    assert results["summary"] == [{"planted": 2, "found": 2, "right_runs": 1, "false_alarms": 0}]


def test_no_experiment_ignores_the_model_that_it_is_given(tmp_path):
  flags = "--quick", f"--out={tmp_path}", f"--model={tmp_path}/absent"
  command = [sys.executable, "-m", "tests.quick.exits", json.dumps(EXPERIMENTS), *flags]
  done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
  assert done.returncode == 0, done.stderr
  exits = json.loads(done.stdout.splitlines()[-1])
  assert [name for name in EXPERIMENTS if f"{tmp_path}/absent" not in exits[name]] == []
