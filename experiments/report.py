"""What every experiment shares: its two flags, its table, its results file and its plot."""

import contextlib
import json
import platform
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from absl import app, flags, logging
from matplotlib.figure import Figure

import fnx
from fnx.system.machine import cores

OUT = flags.DEFINE_string("out", None, "The folder for results.json and the plot.", required=True)
QUICK = flags.DEFINE_bool("quick", False, "A small run, to see that the experiment works.")


def run(experiment: Callable[[], None]) -> None:
  def main(argv: Sequence[str]) -> None:
    if argv[1:]:
      sys.exit(f"unexpected argument {argv[1]!r}")
    if not flags.FLAGS["verbosity"].present:
      logging.set_verbosity(logging.WARNING)  # each request logs a line at INFO
    try:
      _folder().mkdir(parents=True, exist_ok=True)
      experiment()
    except (fnx.FnxError, OSError) as error:
      sys.exit(str(error))

  app.run(main)


def show(rows: list[dict[str, Any]]) -> None:
  """Prints a table's scalar columns."""
  columns = [name for name, value in rows[0].items() if not isinstance(value, list)]
  cells = [columns] + [[_show(row[name]) for name in columns] for row in rows]
  widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
  print()
  for line in cells:
    print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


def publish(tables: dict[str, list[dict[str, Any]]], **context: Any) -> None:
  """Shows each table, and writes everything to results.json."""
  for rows in tables.values():
    show(rows)
  machine = {
    "jax": jax.__version__,
    "backend": jax.default_backend(),
    "platform": platform.platform(),
    "cores": cores(),
  }
  results = {"machine": machine, "quick": QUICK.value, **context, **tables}
  (_folder() / "results.json").write_text(json.dumps(results, indent=2) + "\n")


@contextlib.contextmanager
def plot(name: str, panels: int = 1) -> Iterator[Any]:
  figure = Figure(figsize=(3.2 * max(panels, 2), 3.6), dpi=120, layout="constrained")
  figure.subplots(1, panels)
  for axes in figure.axes:
    axes.spines[["top", "right"]].set_visible(False)
  yield figure.axes
  figure.savefig(_folder() / f"{name}.png")


def peak_memory() -> int:
  """This process's largest resident size so far, in bytes."""
  status = Path("/proc/self/status")
  if status.exists():  # on Linux, ru_maxrss starts at the parent's size
    return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
  return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _folder() -> Path:
  return Path(str(OUT.value))


def _show(value: Any) -> str:
  if value is None:
    return "-"
  return f"{value:.2f}" if isinstance(value, float) else str(value)
