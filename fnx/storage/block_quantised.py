"""A matrix that stays in GGUF's own blocks, and so takes the memory that it takes on disk."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fnx.storage import affine, gguf_blocks
from fnx.storage.quantised import Format, Quantised, UnpackedOnDemand


class BlockQuantised(UnpackedOnDemand):
  """Its one array is `blocks`, uint8 [..., out, bytes].

  Blocks cannot be cut, so a matrix whose columns are stored in another order keeps that order:
  of equal runs of columns, run i is stored at place `runs[i]`.
  """

  blocks: Any
  gguf_type: str
  runs: tuple[int, ...]
  row_scales = None

  def __init__(
    self, blocks: Any, gguf_type: str, runs: tuple[int, ...] = (), dtype: Any = np.float32
  ) -> None:
    vars(self).update(blocks=blocks, gguf_type=gguf_type, runs=runs, dtype=np.dtype(dtype))

  def __repr__(self) -> str:
    return f"BlockQuantised({self.gguf_type}, {self.blocks!r})"

  @property
  def format(self) -> Format:  # type: ignore[override]
    return gguf_blocks.LOSSLESS[self.gguf_type][0]

  @property
  def shape(self) -> tuple[int, ...]:
    values, size = gguf_blocks.block_size(self.gguf_type)
    return *self.blocks.shape[:-1], self.blocks.shape[-1] // size * values

  @property
  def leaves(self) -> dict[str, Any]:
    return {"blocks": self.blocks}

  @property
  def kind(self) -> tuple[Any, ...]:
    return self.gguf_type, self.runs

  def with_leaves(self, **leaves: Any) -> Self:
    return type(self)(leaves["blocks"], self.gguf_type, self.runs, self.dtype)

  def astype(self, dtype: Any) -> Self:
    return type(self)(self.blocks, self.gguf_type, self.runs, dtype)

  def fields(self, unpack: Callable[[Any, int], Any] = affine.unpack) -> tuple[Any, Any, Any]:
    """It works on JAX's arrays too."""
    size = gguf_blocks.block_size(self.gguf_type)[1]
    codes, scales, biases = gguf_blocks.LOSSLESS[self.gguf_type][1](self.blocks.reshape(-1, size))
    *rows, columns = self.shape

    def in_order(field: Any, width: int) -> Any:
      if self.runs:
        field = field.reshape(*rows, len(self.runs), width // len(self.runs))
        field = field[..., np.array(self.runs), :]
      return field.reshape(*rows, width)

    groups = columns // self.format.group
    biases = None if biases is None else in_order(biases, groups)
    return in_order(codes, columns), in_order(scales, groups), biases

  def unpacked(self) -> Quantised:
    codes, scales, biases = self.map(np.asarray).fields()
    packed = affine.pack(codes, self.format.bits)
    return Quantised(packed, scales, biases, None, self.format, self.dtype)


def of_gguf(gguf_type: str, data: np.ndarray) -> Quantised:
  """Rows of blocks [N, bytes]. Types outside `LOSSLESS` are quantised again, to 8 bits."""
  if gguf_type in gguf_blocks.LOSSLESS:
    return BlockQuantised(data, gguf_type)
  return Quantised.of(gguf_blocks.decode(gguf_type, data), 8, 32)
