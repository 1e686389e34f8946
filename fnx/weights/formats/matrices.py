"""A parameter that is still on disk, as a matrix whose rows can be read in any range."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnx.errors import FnxError
from fnx.storage.extents import Extents, cut, in_files
from fnx.storage.forms import Format
from fnx.storage.lazy import Tensor
from fnx.storage.quantised import Quantised, Values, are_alike, joined, unifier

FLOATS = ("bfloat16", "float16", "float32")
_PIECE_VALUES = 2**22


@dataclasses.dataclass(frozen=True)
class Matrix:
  """All axes but the last are flattened into rows.

  `extents` say where the rows lie, if `read` only copies them. Kernels can then read them there.
  """

  rows: int
  columns: int
  read: Callable[[int, int], Values]
  extents: Extents = ()
  parts: tuple["Matrix", ...] = ()  # of differing formats, which `read` widens to a common one

  @classmethod
  def of(cls, tensor: Tensor, rows: int, columns: int) -> "Matrix":
    return cls(rows, columns, reader(tensor, columns), in_files(rows, tensor))

  @functools.cached_property
  def empty(self) -> Values:
    """No rows, which shows the format and reads nothing."""
    return self.read(0, 0)

  def cut(self, start: int, rows: int) -> "Matrix":
    def read(first: int, stop: int) -> Values:
      return self.read(start + first, start + stop)

    return Matrix(rows, self.columns, read, cut(self.extents, start, rows))

  def map(self, change: Callable[[Any], Values], columns: int | None = None) -> "Matrix":
    """`change` must treat each row on its own."""
    return Matrix(self.rows, columns or self.columns, lambda *span: change(self.read(*span)))

  def floats(self) -> "Matrix":
    return self.map(lambda values: np.asarray(values, np.float32))

  def spans(self, start: int, stop: int) -> list[tuple[int, int]]:
    """Ranges of rows of some megabytes each."""
    step = max(1, _PIECE_VALUES // self.columns)
    return [(first, min(first + step, stop)) for first in range(start, stop, step)]


Tensors = dict[str, Any]  # by published name: a `Tensor`, or a `Matrix` that a layout has made


def flat_shape(shape: tuple[int, ...]) -> tuple[int, int]:
  return math.prod(shape[:-1]), shape[-1]


def reader(tensor: Tensor, columns: int, transposed: bool = False) -> Callable[[int, int], Any]:
  """Reads `tensor` as rows of `columns`, or with `transposed` each of its matrices turned."""
  whole_rows, remainder = divmod(math.prod(tensor.shape[1:]), columns)

  def read(first: int, stop: int) -> np.ndarray:
    if first == stop:
      return np.zeros((0, columns), tensor.dtype)
    if remainder or not tensor.shape:
      return np.asarray(tensor).reshape(-1, columns)[first:stop]
    block = tensor[first // whole_rows : -(-stop // whole_rows)]
    block = block.swapaxes(1, 2) if transposed else block
    return block.reshape(-1, columns)[first % whole_rows :][: stop - first]

  return read


def coded(
  format_: Format,
  codes: Tensor,
  scales: Tensor,
  biases: Tensor | None = None,
  scale_dtype: str | None = None,
) -> Matrix:
  """From tensors that are stored as a `Quantised` holds them. `scale_dtype` relabels bytes."""
  stored = [codes, scales] if biases is None else [codes, scales, biases]
  readers = [reader(tensor, tensor.shape[-1]) for tensor in stored]
  rows, groups = flat_shape(scales.shape)

  def read(*span: int) -> Quantised:
    words, factors, *offsets = (rows_of(*span) for rows_of in readers)
    factors = factors.view(scale_dtype or factors.dtype)
    return Quantised(words.view(np.uint8), factors, offsets[0] if offsets else None, None, format_)

  return Matrix(rows, groups * format_.group, read, in_files(rows, *stored))


def stacked(parts: Sequence[Matrix]) -> Matrix:
  if len(widths := {part.columns for part in parts}) > 1:
    raise FnxError(f"tensors that make up one matrix have rows of {min(widths)} and {max(widths)}")
  samples = [part.empty for part in parts]
  unify = unifier(samples)
  starts = [0, *itertools.accumulate(part.rows for part in parts)]

  def read(first: int, stop: int) -> Values:
    touched = range(bisect.bisect_right(starts, first) - 1, bisect.bisect_left(starts, stop))
    pieces = [
      parts[i].read(max(first - starts[i], 0), min(stop - starts[i], parts[i].rows))
      for i in touched
    ]
    return joined([unify(piece) for piece in pieces or [parts[0].empty]])

  is_as_stored = are_alike(samples) and all(part.extents for part in parts)
  extents = tuple(extent for part in parts for extent in part.extents) if is_as_stored else ()
  return Matrix(starts[-1], parts[0].columns, read, extents)


def concatenated(parts: Sequence[Matrix]) -> Matrix:
  """Projections of one input, each of which keeps its own format when it is loaded."""
  is_mixed = not are_alike([part.empty for part in parts])
  return dataclasses.replace(stacked(parts), parts=tuple(parts) if is_mixed else ())


def interleaved(parts: Sequence[Matrix], run: int) -> Matrix:
  """`run` rows of each of these equal matrices in turn: each expert's gate, and then its up."""
  whole = concatenated(parts)
  each = parts[0].rows
  starts = [part * each + first for first in range(0, each, run) for part in range(len(parts))]

  def read(first: int, stop: int) -> Values:
    pieces = []
    for number in range(first // run, -(-stop // run)):
      low = max(first - number * run, 0)
      high = min(stop - number * run, run)
      pieces.append(whole.read(starts[number] + low, starts[number] + high))
    return joined(pieces or [whole.empty])

  extents = tuple(extent for start in starts for extent in cut(whole.extents, start, run))
  return Matrix(whole.rows, whole.columns, read, extents, whole.parts)


def peek(tensors: Tensors, name: str) -> Any:
  if name not in tensors:
    raise FnxError(f"tensor {name} is missing from the checkpoint")
  return tensors[name]


def take(
  tensors: Tensors, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS
) -> Tensor:
  tensor = peek(tensors, name)
  if tensor.shape != shape:
    raise FnxError(
      f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
    )
  if tensor.dtype.name not in dtypes:
    raise FnxError(f"tensor {name} is {tensor.dtype.name}, not {' or '.join(dtypes)}")
  return tensors.pop(name)
