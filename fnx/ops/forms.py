"""How a stack of matrices is stored, as the integers of `Form` in `vocabulary.h`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnx.ops.shapes import check_shapes
from fnx.ops.weights import Narrow
from fnx.storage.block_quantised import BlockQuantised
from fnx.storage.extents import Extents
from fnx.storage.quantised import Format, Quantised

FLOATS = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e8m0fnu")
_LEVELS = ("unsigned", "centred", "fp8", "fp4", "iq4")
_ENCODINGS = (
  *("plain", "packed", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
  *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
)


def has_kernels(weight: Any) -> bool:
  return weight.dtype in (np.float32, jnp.bfloat16)


def held(weight: Any) -> tuple[list[Any], np.ndarray]:
  """A resident weight's data, scales, biases and row scales, with None for any that it lacks.

  Also returns its form.
  """
  stored = weight.values if isinstance(weight, Narrow) else weight
  parts: list[Any] = [stored, None, None, None]
  if isinstance(weight, BlockQuantised):
    parts[0] = weight.blocks
  elif isinstance(weight, Quantised):
    *rows, columns = weight.shape
    check_shapes(
      "matmul",
      (weight.codes, (*rows, columns * weight.format.bits // 8)),
      (weight.biases, weight.scales.shape),
      (weight.row_scales, (*rows, 1)),
    )
    stored = _with_one_float_type(weight)
    parts = [stored.codes, stored.scales, stored.biases, stored.row_scales]
  return parts, form(weight.shape, stored, weight.dtype)


def runs(weight: Any) -> tuple[int, ...]:
  """The order of its columns, as `BlockQuantised` defines it. Empty if it is the usual one."""
  return weight.runs if isinstance(weight, BlockQuantised) else ()


def in_stored_order(x: jax.Array, weight: Any) -> jax.Array:
  """Inputs [N, in], with their columns in the order in which `weight` keeps its own."""
  if not (order := runs(weight)):
    return x
  return x.reshape(len(x), len(order), -1)[:, np.argsort(order)].reshape(x.shape)


def in_usual_order(x: jax.Array, weight: Any) -> jax.Array:
  """Undoes `in_stored_order`."""
  if not (order := runs(weight)):
    return x
  return x.reshape(len(x), len(order), -1)[:, np.array(order)].reshape(x.shape)


def form(shape: tuple[int, ...], stored: Any, dtype: Any, parts: Extents = ()) -> np.ndarray:
  """`stored` is any number of rows as they are held, and `dtype` is what products round to.

  `parts` are those of one expert of a mapped stack.
  """
  encoding = "plain"
  format_ = Format(0, 1)
  data = stored
  floats = stored.dtype
  if isinstance(stored, BlockQuantised):
    encoding = stored.gguf_type
    data = stored.blocks
    floats = np.dtype(np.float16)
  elif isinstance(stored, Quantised):
    encoding = "packed"
    format_ = stored.format
    data = stored.codes
    floats = stored.scales.dtype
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


def _with_one_float_type(weight: Quantised) -> Quantised:
  dtypes = {leaf.dtype.name for leaf in (weight.scales, weight.biases) if leaf is not None}
  if len(dtypes) == 1 and dtypes.pop() in FLOATS:
    return weight
  return weight.map(lambda leaf: leaf if leaf is weight.codes else leaf.astype(np.float32))
