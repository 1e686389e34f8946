"""Figures in one style, as a PNG to look at or a PDF to publish."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fnx.errors import FnxError
from fnx.storage.paths import UserPath, user_path
from fnx.storage.staging import write_file

SUFFIXES = (".png", ".pdf")


def checked_path(given: UserPath, name: str = "a plot's path") -> Path:
  if (path := user_path(given)).suffix not in SUFFIXES:
    raise FnxError(f"{name} must name a .png or .pdf file, not {given}")
  return path


@contextlib.contextmanager
def figure(
  paths: Sequence[Path], panels: int = 1, size: tuple[float, float] | None = None, **shared: Any
) -> Iterator[list[Any]]:
  """A row of axes, saved in each of `paths`. `shared` may hold sharex and sharey."""
  from matplotlib.figure import Figure  # slow to import

  drawing = Figure(figsize=size or (3.4 * max(panels, 2), 3.6), dpi=120, layout="constrained")
  row = list(drawing.subplots(1, panels, squeeze=False, **shared)[0])
  for axes in row:
    axes.spines[["top", "right"]].set_visible(False)
  yield row
  for path in paths:
    drawn = io.BytesIO()
    drawing.savefig(drawn, format=path.suffix[1:])
    write_file(path, drawn.getvalue())
