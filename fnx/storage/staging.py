"""Writing so that an interruption, a full disk or a second writer leaves a whole result.

A folder is replaced from the inside, so it may be a mount point or the working directory. New
entries are written under `.fnx.saving`. Renaming that to `.fnx.placing` commits the save: from then
on, whoever finds it there finishes moving the entries into place.
"""

import contextlib
import errno
import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import filelock
import humanize

from fnx.errors import FnxError, one_line

Result = TypeVar("Result")

_LOCK = ".fnx.lock"
_SAVING = ".fnx.saving"
_PLACING = ".fnx.placing"
_NO_CONTENT = (_LOCK, _SAVING, "lost+found", ".DS_Store")
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Busy(FnxError):
  """Another process holds a folder's lock."""


def is_unused(folder: Path) -> bool:
  """Whether it is absent or empty, but for what a killed save or the file system keeps there."""
  if not folder.is_dir():
    return not folder.exists()
  return all(entry.name in _NO_CONTENT for entry in folder.iterdir())


def current(folder: Path) -> Path:
  """The folder, once any save that has committed is in place."""
  folder = folder.resolve()
  while (folder / _PLACING).exists():
    with contextlib.suppress(Busy), locked(folder, wait=False):
      _place(folder)
    time.sleep(0.01)
  aside = _set_aside(folder)
  return aside if not folder.exists() and aside.is_dir() else folder


def read_whole(folder: Path, anchor: str, read: Callable[[], Result]) -> Result:
  """Reads again if a save commits meanwhile. Every save replaces the file named `anchor`."""

  def stamp() -> object:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
      status = (folder / anchor).stat()
      return status.st_ino, status.st_mtime_ns
    return None

  def is_unchanged() -> bool:
    current(folder)
    return stamp() == before

  while True:
    before = stamp()
    current(folder)
    try:
      result = read()
    except (FnxError, OSError):
      if is_unchanged():
        raise
    else:
      if is_unchanged():
        return result


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
  """Makes the folder if need be. It leaves no file behind, and no empty folder that it made."""
  path = folder / _LOCK
  is_new = not folder.exists()
  while True:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
      try:
        # The last holder removes the file, so the lock counts only if this one is still there.
        expected = os.fstat(held.enter_context(path.open("ab")).fileno())
        held.enter_context(_acquired(path, wait))
        if not os.path.samestat(expected, path.stat()):
          continue
      except FileNotFoundError:
        continue
      try:
        yield
      finally:
        path.unlink(missing_ok=True)
        if is_new:
          with contextlib.suppress(OSError):
            folder.rmdir()
      return


def _acquired(path: Path, wait: bool) -> contextlib.AbstractContextManager[object]:
  lock = filelock.FileLock(path)
  try:
    return lock.acquire(timeout=2 if wait else 0)
  except filelock.Timeout:
    if not wait:
      raise Busy(f"another process is writing to {path.parent}") from None
  logging.getLogger("fnx").warning("Waiting for another save to %s.", path.parent)
  return lock.acquire()


@contextlib.contextmanager
def replacing(folder: Path, is_superseded: Callable[[str], bool], nbytes: int) -> Iterator[Path]:
  """Yields an empty folder for about `nbytes`, whose entries then replace the superseded ones."""
  folder = folder.resolve()
  staged = folder / _SAVING
  with _explaining_errors(folder, nbytes):
    _restore_set_aside(folder, is_superseded)
    with locked(folder):
      _place(folder)
      shutil.rmtree(staged, ignore_errors=True)  # that of a save that was killed
      _check_room(folder, nbytes)
      try:
        for part in ("new", "superseded", "old"):
          (staged / part).mkdir(parents=True)
        yield staged / "new"
        for name in filter(is_superseded, os.listdir(folder)):
          if not (staged / "new" / name).exists():
            (staged / "superseded" / name).touch()
        for path in (*staged.rglob("*"), staged):
          _flush(path)
        staged.rename(folder / _PLACING)
        _place(folder)
      finally:
        shutil.rmtree(staged, ignore_errors=True)


def _place(folder: Path) -> None:
  """It can be killed and run again at any point. Old entries are deleted last, as that is slow."""
  placing = folder / _PLACING
  if not placing.exists():
    return
  new, superseded, old = parts = [placing / part for part in ("new", "superseded", "old")]
  if any(path.is_symlink() or not path.is_dir() for path in (placing, *parts)):
    raise FnxError(f"{placing} is not what a save leaves behind; remove it")
  for name in (*os.listdir(superseded), *os.listdir(new)):
    if os.path.lexists(folder / name):
      (folder / name).rename(old / name)
  for name in os.listdir(new):
    (new / name).rename(folder / name)
  _flush(folder)
  shutil.rmtree(placing.rename(folder / _SAVING))


def _set_aside(folder: Path) -> Path:
  """Earlier releases renamed the folder itself, and if they were killed it lies here."""
  return folder.parent / f".{folder.name}.previous"


def _restore_set_aside(folder: Path, is_superseded: Callable[[str], bool]) -> None:
  if not (aside := _set_aside(folder)).is_dir():
    return
  if not folder.exists():
    aside.rename(folder)
    return
  for name in os.listdir(aside):
    if not is_superseded(name) and not (folder / name).exists():
      (aside / name).rename(folder / name)
  shutil.rmtree(aside)


@contextlib.contextmanager
def replacing_by_path(path: Path, nbytes: int) -> Iterator[Path]:
  """The same for one file. It yields a name to write to, for a library that wants one."""
  path = path.resolve()
  partial = path.with_name(f".{uuid.uuid4().hex}.partial")
  with _explaining_errors(path, nbytes):
    _check_room(path, nbytes)
    try:
      yield partial
      _flush(partial)
      partial.replace(path)
    finally:
      partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_file(path: Path, nbytes: int) -> Iterator[BinaryIO]:
  """On Linux the file has no name until it is whole, so a kill leaves nothing."""
  with replacing_by_path(path, nbytes) as partial:
    nameless = _nameless_file(partial.parent)
    with open(partial if nameless is None else nameless, "w+b") as file:
      yield file
      file.flush()
      if nameless is not None:
        os.fsync(nameless)
        # The unused `src_dir_fd` makes Python call linkat, which can follow the link in /proc.
        os.link(f"/proc/self/fd/{nameless}", partial, src_dir_fd=nameless, follow_symlinks=True)


def write_file(path: Path, content: bytes) -> None:
  with replacing_file(path, len(content)) as file:
    file.write(content)


def _nameless_file(folder: Path) -> int | None:
  if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
    with contextlib.suppress(OSError):  # not every file system has them
      return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
  return None


def _check_room(path: Path, nbytes: int) -> None:
  if nbytes > _free_bytes(path):
    raise FnxError(f"could not write {path}: {_sizes(path, nbytes)}")


@contextlib.contextmanager
def _explaining_errors(path: Path, nbytes: int) -> Iterator[None]:
  """It lies outside the clean-up, so the free space that it reports is what a retry would find."""
  try:
    yield
  except OSError as error:
    cause = error.strerror or one_line(error)
    if error.errno == errno.EBUSY:
      cause = "it is a mount point, which cannot be replaced; mount its folder instead"
    elif error.errno in (*NO_ROOM, None):  # libraries pass on only the words
      cause += f"; {_sizes(path, nbytes)}"
    raise FnxError(f"could not write {path}: {cause}") from error


@contextlib.contextmanager
def writing_temporary_files() -> Iterator[None]:
  """They have no names, so an error names their folder."""
  try:
    yield
  except OSError as error:
    if error.errno not in NO_ROOM:
      raise
    place = f"a temporary file in {tempfile.gettempdir()}"
    raise FnxError(f"could not write {place}: {error.strerror}; TMPDIR names another") from error


def _sizes(path: Path, nbytes: int) -> str:
  needed, free = map(humanize.naturalsize, (nbytes, _free_bytes(path)))
  return f"it needs {needed}, and its disk has {free} free"


def _free_bytes(path: Path) -> int:
  return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def _flush(path: Path) -> None:
  descriptor = os.open(path, os.O_RDONLY)
  try:
    os.fsync(descriptor)
  finally:
    os.close(descriptor)
