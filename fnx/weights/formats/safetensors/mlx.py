"""MLX's modules: affine ones, which MTPLX and `fnx convert --bits` write too, and small floats."""

from fnx.errors import FnxError
from fnx.storage import affine, small_floats
from fnx.storage.forms import Format
from fnx.weights.formats.matrices import Matrix, Tensors, coded, peek, take


def take_module(tensors: Tensors, module: str, shape: tuple[int, ...]) -> Matrix:
  """Bits and group follow from the shapes, since widths are mixed and configs omit some."""
  columns = shape[-1]
  weight, scales, biases = (f"{module}.{part}" for part in ("weight", "scales", "biases"))
  words, groups = ((peek(tensors, name).shape or (0,))[-1] for name in (weight, scales))
  per_group = (*shape[:-1], groups)

  def misfit(kind: str) -> FnxError:
    return FnxError(
      f"tensor {weight} has {words} words and {groups} scales a row, which is no {kind} code"
      f" for the {columns} inputs that config.json implies"
    )

  if (scale_dtype := tensors[scales].dtype).itemsize == 1:
    if not (mode := small_floats.mode_of(columns, words, groups)):
      raise misfit(" or ".join(small_floats.MODES))
    format_, meant = small_floats.MODES[mode]
    codes = take(tensors, weight, (*shape[:-1], words), ["uint32"])
    stored = take(tensors, scales, per_group, [scale_dtype.name])
    return coded(format_, codes, stored, scale_dtype=meant)

  bits = words * 32 / columns
  if bits not in affine.WIDTHS or not groups or columns % groups:
    raise misfit("affine")
  codes = take(tensors, weight, (*shape[:-1], words), ["uint32"])
  format_ = Format(int(bits), columns // groups)
  return coded(format_, codes, take(tensors, scales, per_group), take(tensors, biases, per_group))
