"""Each codec as the `RowFormat` of `kernels/host/gather.cc`: a row of one of the weights' forms."""

from typing import Any, NamedTuple

import numpy as np

from fnx.kernels.formats import table
from fnx.ple.formats.codecs import Affine, Floats, GgufBlocks, Nvfp4, RowFormat, SmallFloats
from fnx.storage import small_floats
from fnx.storage.forms import Form, Format


class Encoding(NamedTuple):
  """Places are bytes from a record's start, or 0 for what it lacks."""

  form: Form
  scales_at: int = 0
  biases_at: int = 0
  rounds_to_bfloat16: bool = False
  overall_scale: float = 1.0

  @property
  def fields(self) -> tuple[Any, ...]:
    return *self.form.fields, *self[1:]


def encoding_of(codec: RowFormat) -> Encoding | None:
  """None for a codec that only Python can decode, such as a subclass."""
  shape = 1, codec.width
  if type(codec) is Floats and np.dtype(codec.dtype).name in table.FLOATS:
    form = Form(shape, codec.record_bytes, "plain", codec.dtype)
    return Encoding(form, overall_scale=float(codec.scale))
  if type(codec) is Affine and np.dtype(codec.dtype).name in table.FLOATS:
    packed = _packed(codec, Format(codec.bits, codec.group), codec.dtype)
    biases_at = (packed.scales_at + codec.record_bytes) // 2
    return packed._replace(biases_at=biases_at, rounds_to_bfloat16=codec.rounded)
  if type(codec) is Nvfp4:
    return _packed(codec, *small_floats.MODES["nvfp4"])
  if type(codec) is SmallFloats:
    return _packed(codec, *small_floats.MODES[codec.mode])
  if type(codec) is GgufBlocks:
    return Encoding(Form(shape, codec.record_bytes, codec.blocks, "float16"))
  return None


def _packed(codec: Affine | Nvfp4 | SmallFloats, format_: Format, scales: str) -> Encoding:
  size = codec.width * format_.bits // 8
  form = Form((1, codec.width), size, "packed", scales, format=format_)
  return Encoding(form, scales_at=size, overall_scale=float(codec.scale))
