"""Arrays as places in memory. Slicing, transposing and broadcasting them moves nothing."""

import dataclasses
import math
from collections.abc import Sequence

from fnx.translation.instructions import SCRATCH

Shape = tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Cells:
  """Each has 32 bits."""

  size: int
  buffer: int = SCRATCH
  start: int = 0


@dataclasses.dataclass(frozen=True)
class Strided:
  cells: Cells
  shape: Shape
  strides: Shape
  offset: int = 0

  @classmethod
  def whole(cls, cells: Cells, shape: Sequence[int], offset: int = 0) -> "Strided":
    strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return cls(cells, tuple(shape), strides, offset)

  @classmethod
  def new(cls, shape: Sequence[int]) -> "Strided":
    return cls.whole(Cells(math.prod(shape)), shape)

  @property
  def is_contiguous(self) -> bool:
    return self._long_axes == Strided.whole(self.cells, self.shape)._long_axes

  @property
  def _long_axes(self) -> list[tuple[int, int]]:
    return [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]

  def cut(self, axis: int, start: int, size: int, step: int = 1) -> "Strided":
    shape = *self.shape[:axis], size, *self.shape[axis + 1 :]
    strides = *self.strides[:axis], step * self.strides[axis], *self.strides[axis + 1 :]
    return Strided(self.cells, shape, strides, self.offset + start * self.strides[axis])

  def at(self, axis: int, index: int) -> "Strided":
    others = [each for each in range(len(self.shape)) if each != axis]
    return self.cut(axis, index, 1).with_axes(others)

  def pieces(self, axis: int, sizes: Sequence[int]) -> list["Strided"]:
    return [self.cut(axis, int(sum(sizes[:i])), int(size)) for i, size in enumerate(sizes)]

  def with_axes(self, axes: Sequence[int]) -> "Strided":
    shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
    return Strided(self.cells, shape, strides, self.offset)

  def broadcast(self, shape: Shape, axes: Sequence[int] | None = None) -> "Strided":
    """Its own axes become `axes`, which are by default the last ones."""
    axes = range(len(shape) - len(self.shape), len(shape)) if axes is None else axes
    own = zip(axes, self.shape, self.strides, strict=True)
    strides = {axis: stride for axis, size, stride in own if size != 1}
    steps = tuple(strides.get(axis, 0) for axis in range(len(shape)))
    return Strided(self.cells, shape, steps, self.offset)

  def reshaped(self, shape: Shape) -> "Strided | None":
    """None if that takes a copy."""
    if self.is_contiguous:
      return Strided.whole(self.cells, shape, self.offset)
    if [size for size, _ in self._long_axes] != [size for size in shape if size != 1]:
      return None
    strides = (stride for _, stride in self._long_axes)
    steps = tuple(0 if size == 1 else next(strides) for size in shape)
    return Strided(self.cells, shape, steps, self.offset)
