"""The header of a GGUF file. The `gguf` library parses it; this file bounds what it will try."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from fnx.errors import FnxError, one_line
from fnx.storage import gguf_blocks
from fnx.storage.files import OpenFile, unfinished
from fnx.storage.lazy import FileTensor

_MOST_ENTRIES = 2**21  # of an array. The published vocabulary has 248,320.
_MOST_KEYS = 2**16  # and tensors
_LONGEST_STRING = 2**26


@dataclasses.dataclass(frozen=True)
class Blocks:
  kind: str  # GGUF's name, such as "Q4_K"
  shape: tuple[int, ...]  # in values, row-major
  rows: FileTensor  # [all but the last axis, bytes], or for floats [..., values]


@dataclasses.dataclass(frozen=True)
class GgufFile:
  file: OpenFile
  metadata: dict[str, Any]
  tensors: dict[str, Blocks]


class _Reader(gguf.GGUFReader):
  """The library believes every count, and reads empty slices past the end for ever."""

  def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
    self.data = np.asarray(self.data)  # type: ignore[assignment]  # slicing a memmap is slow
    if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
      raise EOFError
    return super()._get(offset, dtype, count, override_order)

  def _get_str(self, offset: int) -> Any:
    _bound(self._get(offset, np.uint64)[0], _LONGEST_STRING)
    return super()._get_str(offset)

  def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
    if raw_type == gguf.GGUFValueType.ARRAY:
      _bound(self._get(orig_offs + 4, np.uint64)[0], _MOST_ENTRIES)
    return super()._get_field_parts(orig_offs, raw_type)

  def _build_fields(self, offs: int, count: int) -> int:
    for claimed in (count, self.fields["GGUF.tensor_count"].contents()):
      _bound(claimed, _MOST_KEYS)
    return super()._build_fields(offs, count)


def _bound(count: int, most: int) -> None:
  if count > most:
    raise ValueError(f"it claims a size of {count}, past the limit of {most}")


def open_file(path: Path) -> GgufFile:
  file = OpenFile(path)
  file.refuse_lfs_pointer()
  try:
    reader = _Reader(path)
    metadata = {name: field.contents() for name, field in reader.fields.items()}
  except EOFError as error:
    raise unfinished(f"{path} is cut off, or its header claims more than it holds") from error
  except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
    raise FnxError(f"{path} is not a GGUF file that fnx can read: {one_line(error)}") from error
  if reader.byte_order != "I":
    raise FnxError(f"{path} has another byte order than this machine")
  return GgufFile(file, metadata, {tensor.name: _blocks(file, tensor) for tensor in reader.tensors})


def _blocks(file: OpenFile, tensor: gguf.ReaderTensor) -> Blocks:
  kind, shape = tensor.tensor_type.name, tuple(reversed(tensor.shape.tolist())) or (1,)
  dtype = gguf_blocks.FLOATS.get(kind, np.dtype(np.uint8))
  values, size = gguf_blocks.block_size(kind)
  try:
    gguf_blocks.decode(kind, np.zeros((1, size), np.uint8))
  except NotImplementedError as error:
    raise FnxError(f"tensor {tensor.name} is {kind}, which fnx cannot read") from error
  rows = math.prod(shape[:-1]), shape[-1] // values * size // dtype.itemsize
  return Blocks(kind, shape, FileTensor(file, int(tensor.data_offset), rows, dtype))
