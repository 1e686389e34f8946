"""Writes docs/figures.md from each experiment's docstring and its results in docs/results."""

import ast
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/figures.md"
RESULTS = ROOT / "docs/results"
_MOST_ROWS = 19  # a longer table stays in the run's own results
_UNITS = {"tok_s": "tok/s", "gb_s": "GB/s", "percent": "%", "s": "s", "ms": "ms", "us": "µs"}
_UNITS |= {"gb": "GB", "mb": "MB", "gib": "GiB", "mib": "MiB", "kib": "KiB"}
_HEAD = """\
# Figures

Each section is an experiment that you can run in a clone: `python -m experiments.NAME --out=DIR`.
It prints its tables, and writes `results.json` and any plots to `--out`. `--quick` makes a small
run, and `--model` runs it on a model of yours. `tiny` and `slice` are
[random models](porting.md#fnx-init): a very small one, and 4 layers of the published widths.

The machines are virtual and noisy, so trust [ratios within one run](performance.md#timing) more
than absolute times. Nothing was measured on a GPU. Each run's short tables are kept in
`docs/results`, and `make docs RUN=DIR` puts another run's in their place.
"""


def experiments() -> dict[str, str]:
  """Each experiment's docstring, which gives its question and its method."""
  folder = ROOT / "experiments"
  sources = {path.stem: path for path in folder.glob("[!_]*.py")}
  for path in folder.glob("*/__main__.py"):
    sources[path.parent.name] = path.with_name("__init__.py")
  trees = {name: ast.parse(sources[name].read_text("utf-8")) for name in sorted(sources)}
  return {name: ast.get_docstring(tree) or "" for name, tree in trees.items()}


def keep(run: Path, results: Path = RESULTS) -> None:
  """Replaces an experiment's kept results with those of a run."""
  whole = json.loads((run / "results.json").read_text("utf-8"))
  if whole["quick"] or whole["model"]:
    raise app.UsageError(f"{run} was run with --quick or --model, which the page does not describe")
  tables = {name: list(map(_scalars, rows)) for name, rows in whole.items() if _is_table(rows)}
  machine = {key: whole["machine"][key] for key in ("processor", "cores", "jax")}
  machine["processor"] += f", on `{whole['machine']['backend']}`"
  # Paths are the machine's, and a list only chooses rows.
  own = [flag for flag in whole["flags"] if re.fullmatch(r"--(?!out=)\w+(=[^/,]*)?", flag)]
  text = json.dumps({"machine": machine, "flags": own, "tables": tables}, indent=1)
  (results / f"{whole['experiment']}.json").write_text(text + "\n", "utf-8")


def page(results: Path = RESULTS) -> str:
  sections = [_HEAD]
  for name, docstring in experiments().items():
    if (path := results / f"{name}.json").exists():
      kept = json.loads(path.read_text("utf-8"))
      machine = "Machine: {processor}; {cores} cores; jax {jax}.".format(**kept["machine"])
      machine = machine.replace("; 1 cores", "; 1 core")
      machine += f" With `{' '.join(kept['flags'])}`." if kept.get("flags") else ""
      question, _, method = docstring.partition("\n\n")
      sections += [f"## {name}\n", f"**{question}** {method} *{machine}*\n"]
      for title, rows in kept["tables"].items():
        caption = [f"{title[0].upper() + _label(title)[1:]}:\n"] if len(kept["tables"]) > 1 else []
        sections += [*caption, _table(rows)]
  return "\n".join(sections)


def _is_table(value: Any) -> bool:
  return isinstance(value, list) and 0 < len(value) <= _MOST_ROWS and isinstance(value[0], dict)


def _scalars(row: dict[str, Any]) -> dict[str, Any]:
  return {name: value for name, value in row.items() if not isinstance(value, list | dict)}


def _label(key: str) -> str:
  key = re.sub(rf"(?<!_per)_({'|'.join(_UNITS)})$", lambda unit: f", {_UNITS[unit[1]]}", key)
  return key if "`" in key else key.replace("_", " ")


def _table(rows: list[dict[str, Any]]) -> str:
  columns = [name for name in rows[0] if any(row.get(name) is not None for row in rows)]
  lines = [list(map(_label, columns)), ["---"] * len(columns)]
  lines += [[_cell(row.get(name)) for name in columns] for row in rows]
  return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cell(value: Any) -> str:
  if isinstance(value, float):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
  if isinstance(value, bool):
    return "yes" if value else "no"
  if isinstance(value, int):
    return f"{value:,}"
  return "" if value is None else str(value)


def main(_: Sequence[str]) -> None:
  for run in flags.FLAGS.keep:
    keep(Path(run))
  PAGE.write_text(page(), "utf-8")


if __name__ == "__main__":
  flags.DEFINE_multi_string("keep", [], "An experiment's --out, whose results go on the page.")
  app.run(main)
