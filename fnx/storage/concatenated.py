"""A stack of experts whose gate and up projections differ in format, and each keep their own."""

from typing import Any, Self

import numpy as np

from fnx.storage.quantised import Quantised, UnpackedOnDemand, joined, unifier


class Concatenated(UnpackedOnDemand):
  """Its `parts` [E, out, in] follow each other along the outputs. Indexing gives one format."""

  parts: tuple[Any, ...]

  def __init__(self, *parts: Any) -> None:
    vars(self).update(parts=parts)

  def __repr__(self) -> str:
    return f"Concatenated{self.parts!r}"

  dtype = property(lambda self: self.parts[0].dtype)
  format = property(lambda self: self[0].format)

  @property
  def shape(self) -> tuple[int, ...]:
    count, _, inputs = self.parts[0].shape
    return count, sum(part.shape[1] for part in self.parts), inputs

  @property
  def leaves(self) -> dict[str, Any]:
    return self.unpacked().leaves

  def with_leaves(self, **leaves: Any) -> Any:
    return self.unpacked().with_leaves(**leaves)

  def astype(self, dtype: Any) -> Self:
    return type(self)(*(part.astype(dtype) for part in self.parts))

  def unpacked(self) -> Quantised:
    return self[:]

  def __getitem__(self, index: Any) -> Any:
    if not isinstance(index, int | np.integer | slice):
      return self.unpacked()[index]
    pieces = [part[index].map(np.asarray) for part in self.parts]
    return joined(list(map(unifier(pieces), pieces)), axis=-2).astype(self.dtype)

  def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.concatenate([np.asarray(part, dtype) for part in self.parts], axis=1)
