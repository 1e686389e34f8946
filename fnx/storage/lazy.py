"""Arrays that are too large to hold, and so are read or computed a few rows at a time."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnx.storage.files import OpenFile


class Lazy:
  """`rows(start, stop)` gives a range of the first axis. `np.asarray` gives them all."""

  def __init__(
    self, shape: tuple[int, ...], dtype: Any, rows: Callable[[int, int], np.ndarray]
  ) -> None:
    self.shape = shape
    self.dtype = np.dtype(dtype)
    self._rows = rows
    self.ndim = len(shape)
    self.size = math.prod(shape)
    self.nbytes = self.size * self.dtype.itemsize

  def __len__(self) -> int:
    return self.shape[0]

  def __getitem__(self, index: int | slice) -> np.ndarray:
    chosen = range(len(self))[index]
    if isinstance(chosen, int):
      return self._rows(chosen, chosen + 1)[0]
    if chosen.step != 1:
      raise IndexError("a lazy array takes only consecutive rows")
    return self._rows(chosen.start, chosen.start + len(chosen))

  def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.asarray(self._rows(0, len(self) if self.shape else 1).reshape(self.shape), dtype)


class FileTensor(Lazy):
  """It is read, not mapped, so its pages never count as this process's memory."""

  def __init__(self, file: OpenFile, start: int, shape: tuple[int, ...], dtype: Any) -> None:
    row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize

    def rows(first: int, stop: int) -> np.ndarray:
      data = file.read_array(start + first * row_bytes, (stop - first) * row_bytes)
      return data.view(dtype).reshape(stop - first, *shape[1:])

    super().__init__(shape, dtype, rows)
    self.file = file
    self.start = start


Tensor = np.ndarray | Lazy


def split_rows(tensor: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
  """Consecutive parts of the first axis. Nothing is read or copied."""

  def part(start: int, stop: int) -> Tensor:
    if isinstance(tensor, np.ndarray):
      return tensor[start:stop]
    shape = len(range(len(tensor))[start:stop]), *tensor.shape[1:]
    return Lazy(shape, tensor.dtype, lambda first, last: tensor[start + first : start + last])

  return tuple(itertools.starmap(part, itertools.pairwise([0, *itertools.accumulate(sizes)])))
