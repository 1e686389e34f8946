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
  staged = _sibling(folder, "saving")
  aside = _sibling(folder, "previous")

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
  """The same for one file. On Linux it has no name until it is whole, so a kill leaves nothing."""
  path = path.resolve()
  partial = _sibling(path, f"{os.getpid()}.partial")
  nameless = _nameless_file(path.parent)
  try:
    with open(partial if nameless is None else nameless, "w+b") as file:
      yield file
      file.flush()
      os.fsync(file.fileno())
      if nameless is not None:
        # The unused `src_dir_fd` makes Python call linkat, which can follow the link in /proc.
        os.link(f"/proc/self/fd/{nameless}", partial, src_dir_fd=nameless, follow_symlinks=True)
    partial.replace(path)
  finally:
    partial.unlink(missing_ok=True)


def _nameless_file(folder: Path) -> int | None:
  if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
    with contextlib.suppress(OSError):  # not every file system has them
      return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
  return None


def _sibling(folder: Path, purpose: str) -> Path:
  return folder.parent / f".{folder.name}.{purpose}"


def _flush(path: Path) -> None:
  descriptor = os.open(path, os.O_RDONLY)
  try:
    os.fsync(descriptor)
  finally:
    os.close(descriptor)
