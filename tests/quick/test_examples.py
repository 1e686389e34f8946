"""What a newcomer runs first."""

import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).parents[2]


def test_the_notebook_runs_and_shows_its_plot():
  notebook = nbformat.read(ROOT / "examples/try_an_idea.ipynb", as_version=4)
  nbclient.execute(notebook, timeout=900)
  outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
  assert any("Bits: they differ" in output.get("text", "") for output in outputs)
  assert any("image/png" in output.get("data", ()) for output in outputs)


def test_the_manuals_script_sees_the_samplers_probabilities():
  (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
  assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=900) == "True\n"


def test_the_readmes_first_example_prints_what_the_readme_shows(tmp_path):
  def bits_and_quality(report):
    return re.sub(r"ran on \S+", "", report.split("Speed")[0])

  readme = (ROOT / "README.md").read_text("utf-8")
  code, shown = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", readme, re.DOTALL).groups()
  command = [sys.executable, "-c", code]
  printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=900)
  assert bits_and_quality(printed) == bits_and_quality(shown)
