"""The header of a GGUF file.

The `gguf` library's reader maps the whole file, believes every count, and takes many seconds over
a real vocabulary, so the header is parsed here.
"""

import collections
import contextlib
import dataclasses
import math
import struct
import sys
from typing import Any

import gguf
import numpy as np

from fnx.errors import FnxError, one_line
from fnx.storage import gguf_blocks
from fnx.storage.files import OpenFile, unfinished
from fnx.storage.lazy import FileTensor
from fnx.storage.remote import Location, open_location

_MOST_ENTRIES = 2**21  # of an array. The published vocabulary has 248,320.
_MOST_KEYS = 2**16  # and tensors
_MOST_AXES = 8
_LONGEST_STRING = 2**26
# Each read doubles what is held, so that a remote header takes few requests and few spare bytes.
_SMALLEST_READ = 2**13
_LARGEST_READ = 2**21
_LENGTH = struct.Struct("<Q")
_NUMBERS = {
  "UINT8": "B",
  "INT8": "b",
  "UINT16": "H",
  "INT16": "h",
  "UINT32": "I",
  "INT32": "i",
  "UINT64": "Q",
  "INT64": "q",
  "FLOAT32": "f",
  "FLOAT64": "d",
  "BOOL": "?",
}


@dataclasses.dataclass(frozen=True)
class Blocks:
  kind: str  # GGUF's name, such as "Q4_K"
  shape: tuple[int, ...]  # in values, row-major
  rows: (
    FileTensor  # [all but the last axis, bytes], or for floats [..., values]; empty if unreadable
  )


@dataclasses.dataclass(frozen=True)
class GgufFile:
  file: OpenFile
  metadata: dict[str, Any]
  tensors: dict[str, Blocks]


@dataclasses.dataclass(frozen=True)
class _Entry:
  name: str
  shape: tuple[int, ...]
  kind: str
  offset: int  # from the end of the header


class _Cursor:
  """Reads one value after another, and of the file little more than those."""

  def __init__(self, file: OpenFile) -> None:
    self.file = file
    self.data = b""
    self.at = 0

  def reach(self, end: int) -> None:
    held = len(self.data)
    if end > self.file.size:
      raise EOFError
    if end > held:
      ahead = held + min(max(held, _SMALLEST_READ), _LARGEST_READ)
      self.data += self.file.read(held, min(max(end, ahead), self.file.size) - held)

  def numbers(self, code: str, count: int) -> list[Any]:
    layout = struct.Struct(f"<{count}{code}")
    self.reach(self.at + layout.size)
    self.at += layout.size
    return list(layout.unpack_from(self.data, self.at - layout.size))

  def number(self, code: str) -> Any:
    return self.numbers(code, 1)[0]

  def count(self, most: int, code: str = "Q") -> int:
    if (count := self.number(code)) > most:
      raise ValueError(f"it claims a size of {count}, past the limit of {most}")
    return count

  def string(self) -> str:
    size = self.count(_LONGEST_STRING)
    self.reach(self.at + size)
    self.at += size
    return self.data[self.at - size : self.at].decode()

  def strings(self, count: int) -> list[str]:
    """A vocabulary has half a million, so those that are already held take a shorter way."""
    found: list[str] = []
    while len(found) < count:
      found.append(self.string())
      data = self.data
      at = self.at
      with contextlib.suppress(struct.error):  # the next length is not held
        for _ in range(count - len(found)):
          end = at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0]
          if end > len(data):
            break
          found.append(data[at + _LENGTH.size : end].decode())
          at = end
      self.at = at
    return found

  def value(self) -> Any:
    return self._values(self._kind(), 1)[0]

  def _values(self, kind: str, count: int) -> list[Any]:
    if kind == "STRING":
      return self.strings(count)
    if kind == "ARRAY":
      return [self._values(self._kind(), self.count(_MOST_ENTRIES)) for _ in range(count)]
    return self.numbers(_NUMBERS[kind], count)

  def _kind(self) -> str:
    return gguf.GGUFValueType(self.number("I")).name

  def entry(self) -> _Entry:
    name = self.string()
    shape = tuple(reversed(self.numbers("Q", self.count(_MOST_AXES, "I"))))
    number = self.number("I")
    kind = gguf_blocks.NAMES.get(number, f"type-{number}")
    return _Entry(name, shape or (1,), kind, self.number("Q"))


def open_file(path: Location) -> GgufFile:
  file = open_location(path)
  file.refuse_lfs_pointer()
  try:
    return _parse(file)
  except FnxError:
    raise
  except EOFError as error:
    raise unfinished(f"{path} is cut off, or its header claims more than it holds") from error
  except (ValueError, RecursionError) as error:
    raise FnxError(f"{path} is not a GGUF file that fnx can read: {one_line(error)}") from error


def _parse(file: OpenFile) -> GgufFile:
  cursor = _Cursor(file)
  if file.size < 4 or bytes(cursor.numbers("B", 4)) != b"GGUF":
    raise ValueError("it does not begin as one")
  version = cursor.number("I")
  if not version & 0xFFFF or sys.byteorder != "little":
    raise FnxError(f"{file.path} has another byte order than this machine")
  if version not in (2, 3):
    raise ValueError(f"it has version {version}")
  tensor_count = cursor.count(_MOST_KEYS)
  pairs = [(cursor.string(), cursor.value()) for _ in range(cursor.count(_MOST_KEYS))]
  entries = [cursor.entry() for _ in range(tensor_count)]
  _refuse_repeats([key for key, _ in pairs])
  _refuse_repeats([entry.name for entry in entries])

  metadata = dict(pairs)
  alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
  if not isinstance(alignment, int) or alignment < 1:
    raise ValueError(f"its alignment is {alignment!r}")
  start = cursor.at + -cursor.at % alignment
  return GgufFile(file, metadata, {entry.name: _blocks(file, entry, start) for entry in entries})


def _refuse_repeats(names: list[str]) -> None:
  for name, count in collections.Counter(names).items():
    if count > 1:
      raise ValueError(f"it holds {name} twice")


def _blocks(file: OpenFile, entry: _Entry, data_start: int) -> Blocks:
  if not gguf_blocks.is_readable(entry.kind):  # it is refused only if it is needed
    return Blocks(entry.kind, entry.shape, FileTensor(file, data_start, (0, 0), np.uint8))
  dtype = gguf_blocks.FLOATS.get(entry.kind, np.dtype(np.uint8))
  values, size = gguf_blocks.block_size(entry.kind)
  if not all(entry.shape) or entry.shape[-1] % values:
    raise ValueError(
      f"tensor {entry.name} of shape {list(entry.shape)} fills no {entry.kind} blocks"
    )
  shape = math.prod(entry.shape[:-1]), entry.shape[-1] // values * size // dtype.itemsize
  rows = FileTensor(file, data_start + entry.offset, shape, dtype)
  if (lacking := rows.start + rows.nbytes - file.size) > 0:
    raise unfinished(
      f"{file.path} is cut off: tensor {entry.name} ends {lacking} bytes past its end"
    )
  return Blocks(entry.kind, entry.shape, rows)
