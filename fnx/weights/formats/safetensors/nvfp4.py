"""NVFP4 modules: 4-bit floats, an FP8 scale for every 16, and one more for them all."""

import numpy as np

from fnx.errors import FnxError
from fnx.storage.extents import in_files
from fnx.storage.forms import Format
from fnx.storage.lazy import Tensor
from fnx.storage.quantised import Quantised
from fnx.weights.formats.matrices import Matrix, Tensors, flat_shape, peek, reader, take

_FORMAT = Format(4, 16, "fp4")


def take_module(tensors: Tensors, module: str, shape: tuple[int, ...]) -> Matrix:
  """Under ModelOpt's names."""
  if f"{module}.weight_scale_2" not in tensors:
    raise FnxError(f"tensor {module}.weight is uint8, but has no weight_scale_2 as in NVFP4")
  tensors.pop(f"{module}.input_scale", None)  # it is for quantised activations
  return take_parts(tensors, f"{module}.weight", f"{module}.weight_scale_2", shape)


def take_parts(
  tensors: Tensors, name: str, overall_name: str, shape: tuple[int, ...], divides: bool = False
) -> Matrix:
  """`name` is that of the codes. In compressed-tensors, the overall scale `divides`."""
  rows, columns = flat_shape(shape)

  def part(name: str, per_element: int, dtype: str) -> Tensor:
    return take(tensors, name, (*shape[:-1], -(-columns // per_element)), [dtype])

  scales_name = name.rpartition(".")[0] + ".weight_scale"
  stored = part(name, 2, "uint8"), part(scales_name, _FORMAT.group, "float8_e4m3fn")
  codes, scales = (reader(tensor, tensor.shape[-1]) for tensor in stored)
  overall = take(tensors, overall_name, (1,) if peek(tensors, overall_name).ndim else ())

  def row_scale() -> float:
    value = np.asarray(overall, np.float32)
    return (np.float32(1) / value if divides else value).item()

  def read(first: int, stop: int) -> Quantised:
    row_scales = np.full((stop - first, 1), row_scale() if stop > first else 0, "f4")
    return Quantised(codes(first, stop), scales(first, stop), None, row_scales, _FORMAT)

  return Matrix(rows, columns, read, in_files(rows, *stored, row_scale=row_scale))
