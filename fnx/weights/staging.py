"""Replacing a folder so that an interruption leaves a whole checkpoint, the old or the new."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO


def current(folder: Path) -> Path:
  """The folder, or where it was set aside if a save was killed between its two renames."""
  folder = folder.resolve()
  aside = _sibling(folder, "previous")
  return aside if not folder.exists() and aside.is_dir() else folder


@contextlib.contextmanager
def replacing(folder: Path, is_superseded: Callable[[str], bool]) -> Iterator[Path]:
  """Yields an empty folder that replaces `folder` on success. Entries not superseded move over."""
  folder = folder.resolve()
  staged, aside = _sibling(folder, "saving"), _sibling(folder, "previous")

  def settle() -> None:
    shutil.rmtree(staged, ignore_errors=True)
    if aside.exists() and not folder.exists():
      aside.rename(folder)
    elif aside.exists():
      for entry in aside.iterdir():
        if not is_superseded(entry.name) and not (folder / entry.name).exists():
          entry.rename(folder / entry.name)
      shutil.rmtree(aside)

  settle()
  try:
    staged.mkdir(parents=True)
    yield staged
    for path in (*staged.rglob("*"), staged):
      _flush(path)
    if folder.exists():
      folder.rename(aside)
    staged.rename(folder)
  finally:
    settle()


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[BinaryIO]:
  """The same for one file."""
  partial = _sibling(path.resolve(), str(os.getpid()))
  try:
    with partial.open("wb") as file:
      yield file
    partial.replace(path.resolve())
  finally:
    partial.unlink(missing_ok=True)


def _sibling(folder: Path, purpose: str) -> Path:
  return folder.parent / f".{folder.name}.{purpose}"


def _flush(path: Path) -> None:
  descriptor = os.open(path, os.O_RDONLY)
  try:
    os.fsync(descriptor)
  finally:
    os.close(descriptor)
