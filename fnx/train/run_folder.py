"""`run.json`, which ties a folder to the settings and the text of one run."""

import json
from pathlib import Path
from typing import Any

from fnx.errors import FnxError, check_version, parse_json_object
from fnx.storage.staging import replacing_file

_FILE = "run.json"
_VERSION = 1


def stored(folder: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
  """The folder's run, or None if it has none yet. One with other settings is refused."""
  if not (folder / _FILE).exists():
    if folder.exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
      raise FnxError(f"{folder} is not empty and holds no training run; choose another --out")
    return None
  run = parse_json_object((folder / _FILE).read_bytes(), str(folder / _FILE))
  check_version(folder, run.get("version"), _VERSION)
  settings = json.loads(json.dumps(settings))  # as it reads back: tuples become lists
  if settings.get("only") != run["settings"].get("only"):
    raise FnxError(f"{folder} was started with another --only; choose another --out")
  if changed := [name for name, value in run["settings"].items() if settings[name] != value]:
    raise FnxError(
      f"{folder} was started with another {' and '.join(changed)}; choose another --out"
    )
  return run


def start(folder: Path, settings: dict[str, Any], **more: Any) -> dict[str, Any]:
  run = {"version": _VERSION, "settings": settings, **more}
  folder.mkdir(parents=True, exist_ok=True)
  with replacing_file(folder / _FILE) as file:
    file.write(json.dumps(run).encode())
  return run
