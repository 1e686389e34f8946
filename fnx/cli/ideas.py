"""`--set` and `--idea`: changes to the model from the command line."""

import json
import runpy
import traceback
from collections.abc import Sequence
from typing import Any

from absl import flags

from fnx.errors import FnxError, one_line
from fnx.model import Parts
from fnx.storage.paths import seekable


def define_set_flag(values: flags.FlagValues) -> None:
  flags.DEFINE_multi_string("set", None, "KEY=VALUE to change in the config; repeatable.", values)


def define_idea_flag(values: flags.FlagValues) -> None:
  flags.DEFINE_string("idea", None, "A Python file to run, which sets `parts`.", values)
  flags.DEFINE_string("idea_params", None, "Their parameters, as Parts.save wrote them.", values)


def overrides(assignments: Sequence[str] | None) -> dict[str, Any]:
  """A value is JSON, or else a string."""
  changes = {}
  for assignment in assignments or ():
    key, equals, value = assignment.partition("=")
    if not equals:
      raise FnxError(f"--set takes KEY=VALUE, not {assignment}")
    try:
      changes[key] = json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
      changes[key] = value
  return changes


def given(values: flags.FlagValues) -> Parts | None:
  return parts(values.idea, values.idea_params)


def parts(path: str | None, params: str | None = None) -> Parts | None:
  if path is None:
    if params is not None:
      raise FnxError("--idea_params holds no code, so it needs --idea")
    return None
  with seekable(path) as file:
    try:
      names = runpy.run_path(str(file))
    except Exception as error:  # it is the user's own code
      frames = traceback.extract_tb(error.__traceback__)
      lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
      cause = f"{type(error).__name__}: {one_line(error)}"
      raise FnxError(f"{path}{''.join(lines[-1:])}: {cause}") from error
  if not isinstance(names.get("parts"), Parts):
    raise FnxError(f"{path} must set parts = fnx.Parts(...)")
  return names["parts"] if params is None else names["parts"].load(params)
