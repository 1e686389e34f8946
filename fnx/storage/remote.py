"""Files on a server, which are read by byte range until they have been downloaded."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Protocol, TypeVar

import numpy as np
from tqdm import tqdm

from fnx.storage.files import OpenFile

_FIRST_BYTES = 64  # enough to tell the kind of file and the length of its header
_READS_AT_ONCE = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


class Server(Protocol):
  names: frozenset[str]  # of every file, with its folders
  cache: Path  # the folder that downloads go to

  def read(self, name: str, start: int, size: int) -> tuple[bytes, int]:
    """Those bytes, or fewer at the end of the file, and the size of the whole file."""

  def download(self, name: str) -> Path: ...


@dataclasses.dataclass(frozen=True)
class RemotePath:
  """The part of `pathlib.Path` that the readers of checkpoints use."""

  server: Server
  inside: PurePosixPath = dataclasses.field(default_factory=PurePosixPath)

  def __str__(self) -> str:
    return "/".join([str(self.server), *self.inside.parts])

  def __truediv__(self, name: str) -> "RemotePath":
    return RemotePath(self.server, self.inside / name)

  @property
  def name(self) -> str:
    return self.inside.name

  @property
  def suffix(self) -> str:
    return self.inside.suffix

  @property
  def parent(self) -> "RemotePath":
    return RemotePath(self.server, self.inside.parent)

  def is_file(self) -> bool:
    return str(self.inside) in self.server.names

  def is_dir(self) -> bool:
    return any(self.inside in PurePosixPath(name).parents for name in self.server.names)

  def exists(self) -> bool:
    return self.is_file() or self.is_dir()

  def glob(self, pattern: str) -> list["RemotePath"]:
    """Only files are listed, and `**` is not understood."""
    depth = len(PurePosixPath(pattern).parts)
    return [
      RemotePath(self.server, path)
      for path in map(PurePosixPath, self.server.names)
      if path.parents[depth - 1 : depth] == (self.inside,) and path.match(pattern)
    ]

  def read_bytes(self) -> bytes:
    return self.server.download(str(self.inside)).read_bytes()


Location = Path | RemotePath


class RemoteFile(OpenFile):
  """`download` turns it into a local file in place, so tensors that point into it stay valid."""

  def __init__(self, location: RemotePath) -> None:
    self.server = location.server
    self.name = str(location.inside)
    self.path = Path(str(location))
    self.is_downloaded = False
    if on_disk(location).is_file():
      self.download()
    else:
      self._first_bytes, self.size = self.server.read(self.name, 0, _FIRST_BYTES)

  def download(self) -> None:
    if not self.is_downloaded:
      super().__init__(self.server.download(self.name))
      self.is_downloaded = True

  @functools.cached_property
  def descriptor(self) -> int:  # type: ignore[override]
    self.download()
    return vars(self)["descriptor"]

  @functools.cached_property
  def status(self) -> os.stat_result:  # type: ignore[override]
    return os.fstat(self.descriptor)

  def read(self, start: int, size: int) -> bytes:
    if self.is_downloaded:
      return super().read(start, size)
    if not size or start + size <= len(self._first_bytes):
      return self._first_bytes[start : start + size]
    data, _ = self.server.read(self.name, start, size)
    if len(data) < size:
      raise self.cut_off(start + size)
    return data

  def read_array(self, start: int, size: int) -> np.ndarray:
    if self.is_downloaded:
      return super().read_array(start, size)
    return np.frombuffer(self.read(start, size), np.uint8).copy()


def open_location(location: Location) -> OpenFile:
  return OpenFile(location) if isinstance(location, Path) else RemoteFile(location)


def on_disk(location: Location) -> Path:
  """Where it lies, or will lie after its download."""
  return location if isinstance(location, Path) else location.server.cache / location.inside


def read_each(read: Callable[[Item], Result], items: Sequence[Item], label: str) -> list[Result]:
  """Several at once, since a small read from a server is nearly all waiting."""
  with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
    return list(tqdm(pool.map(read, items), label, len(items), delay=2, leave=False))


def listed(folder: Location, pattern: str) -> list[Location]:
  """The files that match, in the order of their names."""
  return sorted(folder.glob(pattern), key=str)
