"""Writing instructions, which loop over rows and columns, for arrays of any rank."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fnx.kernels.opcodes import ELEMENTWISE
from fnx.translation.instructions import (
  CONSTANTS,
  SCRATCH,
  Instruction,
  Memory,
  Program,
  Untranslatable,
  View,
)
from fnx.translation.views import Cells, Shape, Strided

_RUN = 32  # `kShortRun` of `spec/delta.h`
_MOST_INSTRUCTIONS = 2**16


class _Axis(NamedTuple):
  size: int
  strides: Shape  # in each of an instruction's arrays


class Writer:
  def __init__(self) -> None:
    self._instructions: list[Instruction] = []
    self._numbers: dict[Cells, int] = {}
    self._constants = [np.zeros(1, np.int32)]  # an attribute cannot be empty

  @property
  def program(self) -> Program:
    memories = (Memory(x.size, x.buffer, x.start) for x in self._numbers)
    return Program(tuple(self._instructions), tuple(memories))

  @property
  def constants(self) -> np.ndarray:
    return np.concatenate(self._constants)

  def constant(self, value: Any) -> Strided:
    array = np.asarray(value)
    is_integer = array.dtype.kind in "biu"
    words = array.astype(np.int32) if is_integer else array.astype(np.float32).view(np.int32)
    cells = Cells(array.size, CONSTANTS, sum(map(len, self._constants)))
    self._constants.append(words.ravel())
    return Strided.whole(cells, array.shape)

  def apply(self, op: str, *inputs: Strided, out: Strided | None = None) -> Strided:
    """An elementwise instruction. Its inputs are broadcast."""
    out = out or Strided.new(np.broadcast_shapes(*(x.shape for x in inputs)))
    self._emit(op, out.shape, [out, *inputs])
    return out

  def reshaped(self, x: Strided, shape: Shape) -> Strided:
    return x.reshaped(shape) or Strided.whole(self.apply("copy", x).cells, shape)

  def along_rows(self, op: str, *inputs: Strided) -> Strided:
    """A reduction of the last axis."""
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    out = Strided.new(shape[:-1])
    self._emit(op, shape, [self.reshaped(out, (*out.shape, 1)), *inputs])
    return out

  def down_columns(self, a: Strided, b: Strided, axis: int) -> Strided:
    """`spec::sum_in_runs` of two arrays' products. They have one shape."""
    zero = self.constant(0.0).broadcast(a.at(axis, 0).shape)
    total = zero
    for first in range(0, a.shape[axis], _RUN):
      chain = Strided.new(zero.shape)
      for k in range(first, min(first + _RUN, a.shape[axis])):
        self.apply("fused", a.at(axis, k), b.at(axis, k), chain if k > first else zero, out=chain)
      total = self.apply("add", total, chain)
    return total

  def best(self, keys: Strided, count: int) -> Strided:
    """The places of each row's highest integers. Ties go to the earlier."""
    out = Strided.new((*keys.shape[:-1], count))
    if count:
      self._emit("best", keys.shape, [out.cut(len(out.shape) - 1, 0, 1), keys], count)
    return out

  def take(self, source: Strided, places: Strided) -> Strided:
    """The places count through all of the source's cells."""
    size = math.prod(source.shape)
    source = source if source.is_contiguous else self.apply("copy", source)
    out = Strided.new(places.shape)
    self._emit("take", out.shape, [out, places, Strided(source.cells, (), (), source.offset)], size)
    return out

  def write(self, x: Strided, output: Strided) -> None:
    """A result that fills its own scratch is computed in the output's place instead."""
    if x.cells.buffer == SCRATCH and x.is_contiguous and x.cells.size == output.cells.size:
      x.cells.buffer = output.cells.buffer
    else:
      self.apply("copy", x, out=output)

  def _emit(self, op: str, shape: Shape, arrays: Sequence[Strided], size: int = 0) -> None:
    if 0 in shape and 0 not in arrays[0].shape:
      raise Untranslatable("a reduction of no values")
    strides = zip(*(x.broadcast(shape).strides for x in arrays), strict=True)
    axes = list(map(_Axis, shape, strides))
    keeps_columns = op not in (*ELEMENTWISE, "take")
    *unrolled, rows, columns = _fewest(axes, keeps_columns, len(arrays))
    for indices in itertools.product(*(range(axis.size) for axis in unrolled)):
      views = []
      for i, x in enumerate(arrays):
        offset = sum(at * axis.strides[i] for at, axis in zip(indices, unrolled, strict=True))
        number = self._numbers.setdefault(x.cells, len(self._numbers))
        views.append(View(number, x.offset + offset, rows.strides[i], columns.strides[i]))
      if rows.size and columns.size:
        self._instructions.append(Instruction(op, rows.size, columns.size, size, tuple(views)))
      if len(self._instructions) > _MOST_INSTRUCTIONS:
        raise Untranslatable(f"more than {_MOST_INSTRUCTIONS:,} instructions")


def _fewest(axes: list[_Axis], keeps_columns: bool, arrays: int) -> list[_Axis]:
  """The same cells as at least two axes, of which the rows are the longest but for the columns."""
  kept = axes[-1:] if keeps_columns else []
  free = [axis for axis in axes[: len(axes) - len(kept)] if axis.size != 1]
  for i in reversed(range(len(free) - 1)):
    outer, inner = free[i : i + 2]
    follows = outer.strides == tuple(inner.size * stride for stride in inner.strides)
    if follows and len(free) + len(kept) > 2:
      free[i : i + 2] = [_Axis(outer.size * inner.size, inner.strides)]
  *others, columns = [_Axis(1, (0,) * arrays)] * (2 - len(free) - len(kept)) + free + kept
  return [*sorted(others), columns]
