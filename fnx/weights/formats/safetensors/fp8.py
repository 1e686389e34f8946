"""FP8 modules: E4M3 codes, each multiplied by the scale of its block."""

import math

import numpy as np

from fnx.errors import FnxError
from fnx.storage.extents import in_files
from fnx.storage.forms import Format
from fnx.storage.quantised import Quantised
from fnx.weights.formats import foreign
from fnx.weights.formats.matrices import Matrix, Tensors, peek, reader, take
from fnx.weights.formats.safetensors import compressed_tensors

_BLOCK = 128


def take_module(tensors: Tensors, module: str, shape: tuple[int, ...]) -> Matrix:
  """A scale is kept for each row, so that experts and shares can be cut anywhere."""
  # Despite its name, the official scale is a factor too.
  name = f"{module}.weight_scale" + "_inv" * (f"{module}.weight_scale" not in tensors)
  tensors.pop(f"{module}.input_scale", None)
  if name.endswith("scale") and tensors[name].dtype.itemsize == 1:
    return compressed_tensors.take_microscaled(tensors, f"{module}.weight", shape, "mxfp8")
  if peek(tensors, name).dtype.itemsize == 1:
    foreign.refuse(name, "block FP8 with E8M0 scales")
  stored = take(tensors, name, tensors[name].shape)
  grid = stored.shape[:: 2 if stored.ndim == 4 else 1] if stored.size > 1 else (1, 1)
  if len(shape) != 2 or len(grid) != 2 or math.prod(grid) != stored.size:
    raise FnxError(f"tensor {name} has shape {list(stored.shape)}, which is no grid of blocks")
  rows, columns = shape
  height, width = (_block(name, *pair) for pair in zip(shape, grid, strict=True))
  weight = take(tensors, f"{module}.weight", shape, ["float8_e4m3fn"])
  codes = reader(weight, columns)
  format_ = Format(8, math.gcd(width, columns), "fp8")
  of_group = np.arange(0, columns, format_.group) // width

  def read(first: int, stop: int) -> Quantised:
    blocks = np.asarray(stored).reshape(grid) if stop > first else np.zeros(grid, stored.dtype)
    scales = blocks[np.arange(first, stop) // height][:, of_group]
    return Quantised(codes(first, stop).view(np.uint8), scales, None, None, format_)

  each = width // format_.group
  extents = in_files(rows, weight, stored, rows_per_scale=height, groups_per_scale=each)
  return Matrix(rows, columns, read, extents)


def _block(name: str, size: int, count: int) -> int:
  if count == -(-size // _BLOCK):
    return _BLOCK
  if not count or size % count:
    raise FnxError(f"tensor {name} has {count} scales along an axis of {size} values")
  return size // count
