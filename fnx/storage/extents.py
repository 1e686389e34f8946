"""Where a matrix's rows lie in a checkpoint's files, so that kernels can read them there."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fnx.storage.files import OpenFile
from fnx.storage.lazy import FileTensor, Tensor


class Extent(NamedTuple):
  """Consecutive rows of stored tensors, whose bytes are those that the matrix has in memory.

  All axes of a tensor but the last count as rows.
  """

  first: int
  rows: int
  data: FileTensor  # floats, codes or GGUF blocks
  scales: FileTensor | None = None
  biases: FileTensor | None = None  # or zero points, if they are integers
  row_scale: Callable[[], float] | None = None  # reads the one that all these rows have
  rows_per_scale: int = 1  # FP8 stores a row of scales for each block of rows
  groups_per_scale: int = 1  # and its blocks are wider than a group, if the last one is cut short
  rows_per_bias: int = 1  # zero points are packed down the columns

  def part(self, start: int, rows: int) -> "Extent":
    return Extent(self.first + start, rows, *self[2:])

  @property
  def tensors(self) -> list[FileTensor]:
    return [tensor for tensor in (self.data, self.scales, self.biases) if tensor is not None]

  @property
  def form(self) -> tuple[Any, ...]:
    """Once they are loaded, matrices of one format may still have been stored in several."""
    factors = [tensor.dtype for tensor in self.tensors[1:]]
    return self.rows_per_scale, self.groups_per_scale, self.rows_per_bias, *factors

  @property
  def stored_rows(self) -> int:
    return math.prod(self.data.shape[:-1])


Extents = tuple[Extent, ...]


def in_files(
  rows: int,
  *tensors: Tensor,
  row_scale: Callable[[], float] | None = None,
  rows_per_scale: int = 1,
  groups_per_scale: int = 1,
  rows_per_bias: int = 1,
) -> Extents:
  """For whole tensors: the data, then any scales and biases. Empty unless all lie in files."""
  stored = [tensor for tensor in tensors if isinstance(tensor, FileTensor)]
  if len(stored) < len(tensors):
    return ()
  data, scales, biases = [*stored, None, None][:3]
  assert data is not None
  sharing = rows_per_scale, groups_per_scale, rows_per_bias
  return (Extent(0, rows, data, scales, biases, row_scale, *sharing),)


def cut(extents: Sequence[Extent], start: int, rows: int) -> Extents:
  kept = []
  for extent in extents:
    low = max(start, 0)
    high = min(start + rows, extent.rows)
    if low < high:
      kept.append(extent.part(low, high - low))
    start -= extent.rows
  return tuple(kept)


def by_expert(extents: Sequence[Extent], count: int, rows: int) -> list[Extents]:
  """Cuts a stack into its experts. It gives none unless each lies in equal parts of one form."""
  size = min([rows, *(extent.rows for extent in extents)])
  parts = [extent.part(start, size) for extent in extents for start in range(0, extent.rows, size)]
  if rows % size or len(parts) * size != count * rows:
    return []
  if len({extent.form for extent in extents}) > 1:
    return []
  if any(part.first % part.rows_per_scale or part.first % part.rows_per_bias for part in parts):
    return []
  each = rows // size
  return [tuple(parts[start : start + each]) for start in range(0, len(parts), each)]


def spans(extent: Extent) -> list[tuple[OpenFile, int, int]]:
  """The file, start and size in bytes of the data, and then of any scales and biases."""
  found = []
  steps = 1, extent.rows_per_scale, extent.rows_per_bias
  for tensor, step in zip(extent.tensors, steps, strict=False):
    row_bytes = tensor.nbytes // -(-extent.stored_rows // step)
    start = tensor.start + extent.first // step * row_bytes
    found.append((tensor.file, start, -(-extent.rows // step) * row_bytes))
  return found
