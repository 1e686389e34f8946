"""ModelOpt's NVFP4 modules: 4-bit floats, an FP8 scale for every 16, and one more for them all."""

import numpy as np

from fnx.errors import FnxError
from fnx.storage.extents import in_files
from fnx.storage.lazy import Tensor
from fnx.storage.quantised import Format, Quantised
from fnx.weights.matrices import Matrix, Tensors, flat_shape, peek, reader, take

_FORMAT = Format(4, 16, "fp4")


def take_module(tensors: Tensors, module: str, shape: tuple[int, ...]) -> Matrix:
  if f"{module}.weight_scale_2" not in tensors:
    raise FnxError(f"tensor {module}.weight is uint8, but has no weight_scale_2 as in NVFP4")
  rows, columns = flat_shape(shape)

  def part(name: str, per_element: int, dtype: str) -> Tensor:
    return take(tensors, f"{module}.{name}", (*shape[:-1], -(-columns // per_element)), [dtype])

  stored = part("weight", 2, "uint8"), part("weight_scale", _FORMAT.group, "float8_e4m3fn")
  codes, scales = (reader(tensor, tensor.shape[-1]) for tensor in stored)
  name = f"{module}.weight_scale_2"
  overall = take(tensors, name, (1,) if peek(tensors, name).ndim else ())
  tensors.pop(f"{module}.input_scale", None)  # it is for quantised activations

  def row_scale() -> float:
    return np.asarray(overall).item()

  def read(first: int, stop: int) -> Quantised:
    row_scales = np.full((stop - first, 1), row_scale() if stop > first else 0, "f4")
    return Quantised(codes(first, stop), scales(first, stop), None, row_scales, _FORMAT)

  return Matrix(rows, columns, read, in_files(rows, *stored, row_scale=row_scale))
