"""A file that stays open for reads at any offset, from any thread."""

import functools
import mmap
import os
import stat
import weakref
from pathlib import Path

import numpy as np

from fnx.errors import FnxError

CAN_ADVISE = hasattr(os, "posix_fadvise")  # macOS cannot


def cache_folder() -> Path:
  """For what fnx can make again: compiled kernels and programs."""
  return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fnx").expanduser()


def unfinished(fault: str) -> FnxError:
  return FnxError(f"{fault}; is its download finished?")


class OpenFile:
  """It keeps its contents if the path is replaced. A change in place is an error."""

  def __init__(self, path: Path, descriptor: int | None = None) -> None:
    self.path = path
    try:
      flags = os.O_RDONLY | os.O_NONBLOCK  # opening a pipe would wait for its writer
      self.descriptor = os.open(path, flags) if descriptor is None else os.dup(descriptor)
    except OSError as error:
      raise FnxError(f"{path} cannot be opened: {error.strerror}") from error
    weakref.finalize(self, os.close, self.descriptor)
    self.status = os.fstat(self.descriptor)
    self.size = self.status.st_size
    if not stat.S_ISREG(self.status.st_mode):
      raise FnxError(f"{path} is read in place, so it must be a file, not a pipe or a folder")

  def read(self, start: int, size: int) -> bytes:
    """For a few rows. `read_array` takes any size."""
    try:
      data = os.pread(self.descriptor, size, start)
    except OSError as error:
      raise self.unreadable(start, error) from error
    if len(data) < size:
      raise self.cut_off(start + size)
    return data

  def read_array(self, start: int, size: int) -> np.ndarray:
    out = np.empty(size, np.uint8)
    done = 0
    while done < size:  # one call moves at most 2 GiB
      try:
        moved = os.preadv(self.descriptor, [out[done : done + 2**30].data], start + done)
      except OSError as error:
        raise self.unreadable(start + done, error) from error
      if not moved:
        raise self.cut_off(start + size)
      done += moved
    return out

  @functools.cached_property
  def mapped(self) -> np.ndarray:
    self.check_unchanged()
    return np.frombuffer(mmap.mmap(self.descriptor, self.size, access=mmap.ACCESS_READ), np.uint8)

  def refuse_lfs_pointer(self) -> None:
    if self.read(0, min(self.size, 64)).startswith(b"version https://git-lfs"):
      raise FnxError(f"{self.path} is a Git LFS pointer, not the file; run `git lfs pull`")

  def check_unchanged(self) -> None:
    now = os.fstat(self.descriptor)
    if now.st_size < self.size:
      raise FnxError(f"{self.path} was cut from {self.size} to {now.st_size} bytes while open")
    if now.st_mtime_ns != self.status.st_mtime_ns:
      raise self.changed()

  def changed(self) -> FnxError:
    return FnxError(f"{self.path} was changed while open; load it again")

  def unreadable(self, start: int, error: OSError) -> FnxError:
    return FnxError(f"{self.path} cannot be read at byte {start}: {error.strerror or error}")

  def cut_off(self, end: int) -> FnxError:
    return FnxError(f"{self.path} is cut off: it ends before byte {end}")
