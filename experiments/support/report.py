"""What every experiment shares: its three flags, its table, its results file and its plot."""

import contextlib
import json
import platform
import resource
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
from absl import app, flags, logging

import fnx
from fnx.diagnostics import plots
from fnx.storage.staging import write_file
from fnx.system.machine import cores, processor
from fnx.weights import Checkpoint

OUT = flags.DEFINE_string("out", None, "The folder for results.json and the plot.", required=True)
QUICK = flags.DEFINE_bool("quick", False, "A small run, to see that the experiment works.")
MODEL = flags.DEFINE_string(
  "model", None, "A folder, a .gguf file or a Hugging Face id; else the experiment's own model."
)


Tables = dict[str, list[dict[str, Any]]]


def run(experiment: Callable[[], None]) -> None:
  def main(argv: Sequence[str]) -> None:
    if argv[1:]:
      sys.exit(f"unexpected argument {argv[1]!r}")
    if MODEL.value == "":
      sys.exit("--model is empty")
    if not flags.FLAGS["verbosity"].present:
      logging.set_verbosity(logging.WARNING)  # each request logs a line at INFO
    try:
      _folder().mkdir(parents=True, exist_ok=True)
      experiment()
    except (fnx.FnxError, OSError) as error:
      sys.exit(str(error))

  app.run(main)


def refuse_with_model(*others: flags.FlagHolder[Any]) -> None:
  """For flags that concern only the experiment's own model."""
  for other in others:
    if MODEL.value is not None and other.present:
      raise fnx.FnxError(f"--{other.name} and --model exclude each other")


def model_flag() -> list[str]:
  """What hands --model on to another command."""
  return [] if MODEL.value is None else [f"--model={MODEL.value}"]


def checkpoint(
  *, tokenizer: bool = False, draft_head: bool = False, table: bool = False, **options: Any
) -> Checkpoint:
  """--model or the bundled one, not loaded yet. It is refused if it lacks a part asked for."""
  opened = Checkpoint(MODEL.value, **options)
  lacks = {
    "tokenizer": tokenizer and "tokenizer.json" not in opened.files,
    "draft head": draft_head and not opened.config.mtp_num_hidden_layers,
    "n-gram table": table and not opened.config.ple_layer_ids,
  }
  if missing := [part for part, is_missing in lacks.items() if is_missing]:
    raise fnx.FnxError(
      f"{MODEL.value} has no {' and no '.join(missing)}, which this experiment needs"
    )
  return opened


def show(rows: list[dict[str, Any]]) -> None:
  """Prints a table's scalar columns."""
  columns = [name for name, value in rows[0].items() if not isinstance(value, list)]
  cells = [columns] + [[_show(row[name]) for name in columns] for row in rows]
  widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
  print()
  for line in cells:
    print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


def crossed(cells: Iterable[tuple[Any, Any, Any]], title: str) -> list[dict[str, Any]]:
  """A short table from (row, column, value). `title` heads the rows' names."""
  rows: dict[Any, dict[str, Any]] = {}
  for row, column, value in cells:
    rows.setdefault(row, {title: row})[column] = value
  return list(rows.values())


def publish(tables: Tables, **context: Any) -> None:
  """Shows each table, and writes everything to results.json."""
  for rows in tables.values():
    show(rows)
  machine = {
    "jax": jax.__version__,
    "backend": fnx.ops.resolve_backend(),
    "arithmetic": fnx.ops.find_backend("auto").arithmetic,
    "platform": platform.platform(),
    "processor": processor().partition(" flags")[0].rpartition(": ")[2],
    "cores": cores(),
  }
  started: Any = sys.modules["__main__"].__spec__
  experiment = started and started.name.removeprefix("experiments.").removesuffix(".__main__")
  results = {
    "experiment": experiment,
    "machine": machine,
    "flags": sys.argv[1:],
    "quick": QUICK.value,
    "model": MODEL.value,
    **context,
    **tables,
  }
  write_file(_folder() / "results.json", (json.dumps(results, indent=2) + "\n").encode())


def plot(
  name: str, panels: int = 1, size: tuple[float, float] | None = None, **shared: Any
) -> contextlib.AbstractContextManager[list[Any]]:
  """A row of axes, saved in --out as a PNG and a PDF. `shared` may hold sharex and sharey."""
  paths = [_folder() / f"{name}{suffix}" for suffix in plots.SUFFIXES]
  return plots.figure(paths, panels, size, **shared)


def legend(*panels: Any, columns: int = 4) -> None:
  """One for these panels, below the whole figure, where it can cover no data."""
  entries: dict[str, Any] = {}
  for axes in panels:
    handles, labels = axes.get_legend_handles_labels()
    entries.update(zip(labels, handles, strict=True))
  panels[0].figure.legend(
    entries.values(), entries.keys(), loc="outside lower center", ncols=columns, frameon=False
  )


def peak_memory() -> int:
  """This process's largest resident size so far, in bytes."""
  status = Path("/proc/self/status")
  if status.exists():  # on Linux, ru_maxrss starts at the parent's size
    return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
  return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def private_memory() -> int:
  """The bytes that this process holds now, without file pages. Beyond Linux, `peak_memory`."""
  status = Path("/proc/self/status")
  if not status.exists():
    return peak_memory()
  text = status.read_text()
  kinds = "RssAnon:", "RssShmem:", "VmPTE:"
  return sum(1024 * int(text.split(kind)[1].split()[0]) for kind in kinds)


def _folder() -> Path:
  return Path(str(OUT.value))


def _show(value: Any) -> str:
  if value is None:
    return "-"
  return f"{value:.2f}" if isinstance(value, float) else str(value)
