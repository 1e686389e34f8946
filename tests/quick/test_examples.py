"""What a newcomer runs first."""

import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[2]


def test_the_notebook_runs_and_shows_its_plot():
  notebook = nbformat.read(ROOT / "examples/try_an_idea.ipynb", as_version=4)
  nbclient.execute(notebook, timeout=900)
  outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
  assert any("Bits: they differ" in output.get("text", "") for output in outputs)
  assert any("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.parametrize("page", ["training", "parts-that-learn", "editing-the-table", "export"])
def test_a_pages_scripts_print_what_their_comments_say(page, tmp_path):
  text = (ROOT / f"docs/{page}.md").read_text("utf-8")
  scripts = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
  runner = "import sys\nfor code in sys.argv[1:]: exec(code, {}); print('---')"
  command = [sys.executable, "-c", runner, *scripts]
  printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=900).split("---\n")
  for script, lines in zip(scripts, printed[:-1], strict=True):
    assert set(lines.splitlines()) == set(re.findall(r"print\(.*  # (.*)", script)), script
  if page == "parts-that-learn":
    idea = ROOT / "examples/ideas/learned_steering.py"
    flags = f"--idea={idea}", "--idea_params=steering.safetensors"
    command = [sys.executable, "-m", "fnx", "generate", *flags, "--prompt=return self", "--depth=0"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).startswith(".file")


def test_the_readmes_first_example_prints_what_the_readme_shows(tmp_path):
  def bits_and_quality(report):
    return re.sub(r"ran on \S+", "", report.split("Speed")[0])

  readme = (ROOT / "README.md").read_text("utf-8")
  code, shown = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", readme, re.DOTALL).groups()
  command = [sys.executable, "-c", code]
  printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=900)
  assert bits_and_quality(printed) == bits_and_quality(shown)
