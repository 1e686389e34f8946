"""How a stack of matrices is stored, as the integers of `Form` in `kernels.h`."""

from typing import Any

import numpy as np

from fnx.storage.block_quantised import BlockQuantised
from fnx.storage.extents import Extents
from fnx.storage.quantised import Format, Quantised

FLOATS = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e8m0fnu")
_LEVELS = ("unsigned", "centred", "fp8", "fp4", "iq4")
_ENCODINGS = (
  *("plain", "packed", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
  *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
)


def form(shape: tuple[int, ...], stored: Any, dtype: Any, parts: Extents = ()) -> np.ndarray:
  """`stored` is any number of rows as they are held, and `dtype` is what products round to.

  `parts` are those of one expert of a mapped stack.
  """
  encoding, format_, data, floats = "plain", Format(0, 1), stored, stored.dtype
  if isinstance(stored, BlockQuantised):
    encoding, data, floats = stored.gguf_type, stored.blocks, np.dtype(np.float16)
  elif isinstance(stored, Quantised):
    encoding, format_, data, floats = "packed", stored.format, stored.codes, stored.scales.dtype
  fields = (
    *(1, *shape)[-3:],
    data.shape[-1] * data.dtype.itemsize,
    _ENCODINGS.index(encoding),
    FLOATS.index(floats.name),
    dtype != np.float32,
    format_.bits,
    format_.group,
    _LEVELS.index(format_.levels),
    *((parts[0].rows_per_scale, parts[0].groups_per_scale, len(parts)) if parts else (1, 1, 1)),
  )
  return np.array(fields, np.int64)
