"""Figures in one style, each saved as a PNG to look at and a PDF to publish."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnx.storage.staging import write_file

SUFFIXES = (".png", ".pdf")


@contextlib.contextmanager
def figure(
  path: Path, panels: int = 1, size: tuple[float, float] | None = None, **shared: bool
) -> Iterator[list[Any]]:
  """A row of axes, saved under both suffixes. `shared` may hold sharex and sharey."""
  from matplotlib.figure import Figure  # slow to import

  drawing = Figure(figsize=size or (3.4 * max(panels, 2), 3.6), dpi=120, layout="constrained")
  row = list(drawing.subplots(1, panels, squeeze=False, **shared)[0])
  for axes in row:
    axes.spines[["top", "right"]].set_visible(False)
  yield row
  for suffix in SUFFIXES:
    drawn = io.BytesIO()
    drawing.savefig(drawn, format=suffix[1:])
    write_file(path.with_suffix(suffix), drawn.getvalue())
