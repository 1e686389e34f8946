"""compressed-tensors' packed modules: integers, with or without zero points, NVFP4 and MXFP4."""

import dataclasses
from typing import Any

import numpy as np

from fnx.errors import FnxError
from fnx.storage import affine, small_floats
from fnx.storage.extents import in_files
from fnx.storage.forms import Format
from fnx.storage.lazy import Lazy, Tensor
from fnx.storage.quantised import Quantised
from fnx.weights.formats import foreign
from fnx.weights.formats.matrices import Matrix, Tensors, coded, peek, reader, take
from fnx.weights.formats.safetensors import nvfp4

# A repeat of the shape, and scales for activations, which fnx does not quantise.
_UNUSED = ("weight_shape", "input_global_scale", "input_scale", "input_zero_point")


def take_module(tensors: Tensors, module: str, shape: tuple[int, ...]) -> Matrix:
  name = f"{module}.weight_packed"
  for part in _UNUSED:
    tensors.pop(f"{module}.{part}", None)
  if f"{module}.weight_g_idx" in tensors:
    foreign.refuse(name, "compressed-tensors activation-ordered (g_idx)")
  if f"{module}.weight_global_scale" in tensors:
    return nvfp4.take_parts(tensors, name, f"{module}.weight_global_scale", shape, divides=True)
  packed = peek(tensors, name)
  scales = peek(tensors, f"{module}.weight_scale")
  if packed.dtype == np.int32:
    return _take_integers(tensors, module, shape)
  if scales.dtype == "float8_e4m3fn":
    peek(tensors, f"{module}.weight_global_scale")  # NVFP4 needs it
  if packed.shape[-1:] != (shape[-1] // 2,) or scales.dtype.itemsize != 1:
    foreign.refuse(name, f"compressed-tensors packed {packed.dtype.name}")
  return _take_mxfp4(tensors, name, shape)


def _take_mxfp4(tensors: Tensors, name: str, shape: tuple[int, ...]) -> Matrix:
  """Its scales are powers of two. `name` is that of the codes."""
  format_, scale_dtype = small_floats.MODES["mxfp4"]
  if shape[-1] % format_.group:
    foreign.refuse(name, "padded mxfp4")
  row_bytes = shape[-1] * format_.bits // 8
  codes = take(tensors, name, (*shape[:-1], row_bytes), ["uint8"])
  scales_name = name.rpartition(".")[0] + ".weight_scale"
  per_group = (*shape[:-1], shape[-1] // format_.group)
  scales = take(tensors, scales_name, per_group, ["uint8", scale_dtype])
  return coded(format_, codes, scales, scale_dtype=scale_dtype)


def _take_integers(tensors: Tensors, module: str, shape: tuple[int, ...]) -> Matrix:
  """A code is its signed value plus half the range, and the lowest bits come first."""
  names = f"{module}.weight_packed", f"{module}.weight_scale"
  words, groups = ((peek(tensors, name).shape or (0,))[-1] for name in names)
  columns = shape[-1]
  bits = words * 32 / columns
  if bits not in affine.WIDTHS or not groups or columns % groups:
    raise FnxError(
      f"tensor {names[0]} has {words} words and {groups} scales a row, which is no"
      f" compressed-tensors code that fnx reads for the {columns} inputs that config.json implies"
    )
  codes = take(tensors, names[0], (*shape[:-1], words), ["int32"])
  scales = take(tensors, names[1], (*shape[:-1], groups))
  symmetric = coded(Format(int(bits), columns // groups, "centred"), codes, scales)
  if (name := f"{module}.weight_zero_point") not in tensors:
    return symmetric
  if peek(tensors, name).dtype == np.int8:
    zeros = take(tensors, name, scales.shape, ["int8"])
    rows_per_bias = 1.0
  else:
    packed_rows = -(-shape[-2] * int(bits) // 32)
    zeros = take(tensors, name, (*shape[:-2], packed_rows, groups), ["int32"])
    rows_per_bias = 32 / bits
  matrix = _with_zero_points(symmetric, _unpacked(zeros, scales.shape, int(bits)))
  if rows_per_bias % 1 or shape[-2] % rows_per_bias:  # a word would straddle rows or experts
    return matrix
  extents = in_files(matrix.rows, codes, scales, zeros, rows_per_bias=int(rows_per_bias))
  return dataclasses.replace(matrix, extents=extents)


def _unpacked(zeros: Tensor, shape: tuple[int, ...], bits: int) -> Tensor:
  """The code that stands for 0 in each group. These are packed down the columns."""

  def rows(first: int, stop: int) -> np.ndarray:
    stored = zeros[first:stop] if len(shape) > 2 else np.asarray(zeros)
    if zeros.dtype == np.int8:
      codes = stored.astype(np.int16) + 2 ** (bits - 1)
    else:
      data = np.ascontiguousarray(stored.swapaxes(-1, -2)).view(np.uint8)
      whole = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, -data.shape[-1] % bits)])
      codes = affine.unpack(whole, bits)[..., : shape[-2]].swapaxes(-1, -2)
    return (codes if len(shape) > 2 else codes[first:stop]).astype(np.float32)

  return Lazy(shape, np.float32, rows)


def _with_zero_points(symmetric: Matrix, zeros: Tensor) -> Matrix:
  """The biases are float32, in which the product of a scale and a code is exact."""
  read_zeros = reader(zeros, zeros.shape[-1])

  def read(*span: int) -> Quantised:
    stored: Any = symmetric.read(*span)
    scales = stored.scales.astype(np.float32)
    format_ = Format(stored.format.bits, stored.format.group)
    return Quantised(stored.codes, scales, -scales * read_zeros(*span), None, format_)

  return Matrix(symmetric.rows, symmetric.columns, read)
