"""A run's folder: `run.json`, which ties it to one text and one recipe, and its checkpoints."""

import contextlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fnx.errors import FnxError
from fnx.storage import staging
from fnx.validation.json_files import Fields, read_json, read_versioned
from fnx.weights.formats import orbax_tree
from fnx.weights.tree import nbytes

Arrays = dict[str, np.ndarray]  # by their dotted names

_RUN = "run.json"
_VERSION = 2
_CHECKPOINTS = "checkpoints"
_ARRAYS = "default"
_MANIFEST = "manifest.json"
_KEPT = 2


class Run(Fields):
  settings: dict[str, Any]
  tokenizer: str = ""  # of a run from scratch
  before: dict[str, float] = {}  # a tuning run's held-out losses at its start


@contextlib.contextmanager
def opened(folder: Path, settings: dict[str, Any], **earlier: Any) -> Iterator[Run | None]:
  """Yields the folder's run, or None if it has none yet. A second process is refused.

  `earlier` are any of these same settings, as earlier releases recorded them.
  """
  is_resumed = (folder / _RUN).exists()
  entries = (entry for entry in folder.glob("[!.]*") if entry.name != "lost+found")
  if not is_resumed and (folder.is_file() or any(entries)):
    raise FnxError(f"{folder} is not empty and holds no training run; choose another --out")
  with staging.locked(folder, wait=False):
    yield _stored(folder, settings, earlier) if (folder / _RUN).exists() else None


def _stored(folder: Path, settings: dict[str, Any], earlier: dict[str, Any]) -> Run:
  run = read_versioned(Run, (folder / _RUN).read_bytes(), folder / _RUN, _VERSION)
  settings = json.loads(json.dumps(settings))  # as it reads back: tuples become lists
  if "text" not in run.settings:
    raise FnxError(f"{folder / _RUN} is damaged at settings.text: it is missing")
  if settings.get("only") != run.settings.get("only"):
    raise FnxError(f"{folder} was started with another --only; choose another --out")
  settings |= {name: value for name, value in earlier.items() if value == run.settings.get(name)}
  if changed := [name for name, old in run.settings.items() if _differs(old, settings.get(name))]:
    raise FnxError(
      f"{folder} was started with another {' and '.join(changed)}; choose another --out"
    )
  return run


def _differs(stored: Any, given: Any) -> bool:
  """A run knows nothing of the settings that later versions added, at any depth."""
  if isinstance(stored, dict) and isinstance(given, dict):
    return any(_differs(value, given.get(name)) for name, value in stored.items())
  return bool(stored != given)


def start(folder: Path, run: Run) -> Run:
  stored = {"version": _VERSION, **run.model_dump(exclude_defaults=True)}
  staging.write_file(folder / _RUN, json.dumps(stored).encode())
  return run


def write_report(folder: Path, report: dict[str, Any]) -> None:
  staging.write_file(folder / "report.json", (json.dumps(report, indent=2) + "\n").encode())


def save_checkpoint(folder: Path, step: int, tree: Any) -> None:
  target = folder / _CHECKPOINTS / str(step)
  with staging.replacing(target, lambda name: name[0] != ".", nbytes(tree)) as staged:
    manifest = orbax_tree.write_tree(staged, _ARRAYS, tree)
    (staged / _MANIFEST).write_text(manifest.model_dump_json())
  saved = _checkpoints(folder)
  kept = [each for each in saved if each <= step][:_KEPT]  # any later one was found damaged
  for each in saved.keys() - kept:
    shutil.rmtree(saved[each])


def resume(folder: Path, restore: Callable[[Arrays], None]) -> int:
  """Restores the latest checkpoint that is whole, and returns its step. With none, that is 0."""
  places = [(step, path, _ARRAYS) for step, path in _checkpoints(folder).items()]
  if (only_one := staging.current(folder / "checkpoint")).is_dir():  # a version 1 tuning run's
    places.append((0, only_one, "state"))
  log = logging.getLogger("fnx")
  for step, path, name in places:
    try:
      arrays = _read(path, name)
      step = step or int(arrays["steps"])
      restore(arrays)
    except (FnxError, KeyError) as error:
      cause = f"it lacks {error}" if isinstance(error, KeyError) else error
      if path == places[-1][1]:
        raise FnxError(f"no checkpoint is whole; remove {path} to start again: {cause}") from error
      log.warning("Falling back from the checkpoint %s: %s.", path, cause)
    else:
      log.warning("Resuming from step %d.", step)
      return step
  return 0


def _checkpoints(folder: Path) -> dict[int, Path]:
  """By step, the latest first."""
  numbered = (path for path in (folder / _CHECKPOINTS).glob("*") if path.name.isdecimal())
  used = {int(x.name): x for x in numbered if not staging.is_unused(staging.current(x))}
  return dict(sorted(used.items(), reverse=True))


def _read(path: Path, name: str) -> Arrays:
  listed = (path / _MANIFEST).read_bytes() if (path / _MANIFEST).exists() else b"{}"
  stored = orbax_tree.open_arrays(
    path, name, read_json(orbax_tree.Manifest, listed, path / _MANIFEST)
  )
  return {".".join(keys): array.read() for keys, array in stored.items()}
