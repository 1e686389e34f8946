"""MLX's affine modules, which MTPLX's packs and `fnx convert --bits` use too."""

import numpy as np

from fnx.errors import FnxError
from fnx.storage import affine
from fnx.storage.extents import in_files
from fnx.storage.quantised import Format, Quantised
from fnx.weights.matrices import Matrix, Tensors, flat_shape, peek, reader, take


def take_module(tensors: Tensors, module: str, shape: tuple[int, ...]) -> Matrix:
  """Bits and group follow from the shapes, since widths are mixed and configs omit some."""
  (rows, columns), names = (
    flat_shape(shape),
    [f"{module}.{p}" for p in ("weight", "scales", "biases")],
  )
  words, groups = ((peek(tensors, name).shape or (0,))[-1] for name in names[:2])
  bits = words * 32 / columns
  if bits not in affine.WIDTHS or not groups or columns % groups:
    raise FnxError(
      f"tensor {names[0]} has {words} words and {groups} scales a row, which is no affine code"
      f" for the {columns} inputs that config.json implies"
    )
  stored = [take(tensors, names[0], (*shape[:-1], words), ["uint32"])]
  stored += [take(tensors, name, (*shape[:-1], groups)) for name in names[1:]]
  codes, scales, biases = (reader(tensor, tensor.shape[-1]) for tensor in stored)
  format_ = Format(int(bits), columns // groups)

  def read(*span: int) -> Quantised:
    return Quantised(codes(*span).view(np.uint8), scales(*span), biases(*span), None, format_)

  return Matrix(rows, columns, read, in_files(rows, *stored))
