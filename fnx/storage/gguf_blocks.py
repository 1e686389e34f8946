"""GGUF's types of tensor, and the matrix that stays in a type's own blocks."""

from collections.abc import Callable
from typing import Any, Self

import gguf
import ml_dtypes
import numpy as np

from fnx.kernels.formats.gguf_types import TYPES
from fnx.storage import affine
from fnx.storage.forms import Form, Format
from fnx.storage.quantised import Quantised

FLOATS = {"F32": np.dtype("f4"), "F16": np.dtype("f2"), "BF16": np.dtype(ml_dtypes.bfloat16)}
# The library's own list names the types that are refused.
NUMBERS = {kind.name: kind.value for kind in gguf.GGMLQuantizationType}
NUMBERS |= {name: type_.number for name, type_ in TYPES.items()}
NAMES = {number: name for name, number in NUMBERS.items()}


def is_readable(kind: str) -> bool:
  return kind in FLOATS or kind in TYPES


def block_size(kind: str) -> tuple[int, int]:
  """In values and in bytes."""
  return (1, FLOATS[kind].itemsize) if kind in FLOATS else (TYPES[kind].values, TYPES[kind].size)


def decode(kind: str, data: np.ndarray) -> np.ndarray:
  """Maps rows of bytes [N, bytes] to float32 [N, values]."""
  data = np.ascontiguousarray(data)
  stored = data.view(FLOATS[kind]) if kind in FLOATS else BlockQuantised(data, kind)
  return np.asarray(stored, np.float32)


class BlockQuantised(Quantised):
  """Its one array is `blocks`, uint8 [..., out, bytes], so it takes the memory that its file does.

  Blocks cannot be cut, so a matrix whose columns are stored in another order keeps that order:
  of equal runs of columns, run i is stored at place `runs[i]`.
  """

  blocks: Any
  gguf_type: str
  row_scales = None
  codes = property(lambda self: self.unpacked().codes)
  scales = property(lambda self: self.unpacked().scales)
  biases = property(lambda self: self.unpacked().biases)

  def __init__(
    self, blocks: Any, gguf_type: str, runs: tuple[int, ...] = (), dtype: Any = np.float32
  ) -> None:
    vars(self).update(blocks=blocks, gguf_type=gguf_type, runs=runs, dtype=np.dtype(dtype))

  def __repr__(self) -> str:
    return f"BlockQuantised({self.gguf_type}, {self.blocks!r})"

  @property
  def format(self) -> Format:  # type: ignore[override]
    return Format(*TYPES[self.gguf_type].format)

  @property
  def format_name(self) -> str:
    return self.gguf_type

  @property
  def shape(self) -> tuple[int, ...]:
    values, size = block_size(self.gguf_type)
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
    type_ = TYPES[self.gguf_type]
    codes, scales, biases = type_.fields(self.blocks.reshape(-1, type_.size))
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

  def for_kernels(self) -> tuple[list[Any], Form]:
    row_bytes = self.shape[-1] // TYPES[self.gguf_type].values * TYPES[self.gguf_type].size
    form = Form(self.shape, row_bytes, self.gguf_type, "float16", self.dtype != np.float32)
    return [self.blocks, None, None, None], form
