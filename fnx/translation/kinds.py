"""How each dtype is held in a cell of 32 bits: a narrow one widened, and truth as 0 or 1."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnx.translation.instructions import Untranslatable

_KINDS = {
  **dict.fromkeys(("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"), "f"),
  **dict.fromkeys(("int32", "int16", "int8"), "i"),
  **dict.fromkeys(("uint32", "uint16", "uint8"), "u"),
  "bool": "b",
}
_HELD = {"f": np.float32, "i": np.int32, "u": np.uint32, "b": np.bool_}


def check(dtype: Any, user: str) -> None:
  if dtype.name not in _KINDS:
    raise Untranslatable(f"{user} of {dtype.name}")


def kind_of(dtype: Any) -> str:
  return _KINDS[dtype.name]


def held_as(dtype: Any) -> np.dtype:
  return np.dtype(_HELD[kind_of(dtype)])


def is_narrow(dtype: Any) -> bool:
  return dtype != held_as(dtype)


def conversion(old: Any, new: Any) -> str | None:
  """The instruction that converts a cell, if one does. The result may still need narrowing."""
  if kind_of(new) == "b":
    return None
  if (kind_of(old) == "f") == (kind_of(new) == "f"):
    return "copy"
  if kind_of(new) == "f":
    return None if old == np.uint32 else "from_integer"
  return "to_integer" if new == np.int32 else None


def narrowed(x: jax.Array, dtype: Any) -> jax.Array:
  """What `dtype` would hold of x. Integers wrap around, and floats go to the nearest."""
  spare = 32 - 8 * dtype.itemsize
  if kind_of(dtype) != "f":
    return x << spare >> spare
  limits = jnp.finfo(dtype)
  rounded = with_digits(x, limits.nmant, float(limits.tiny))
  overflow = np.nan if dtype.name.endswith("fn") else np.inf
  return jnp.where(jnp.abs(rounded) > float(limits.max), rounded * overflow, rounded)


def with_digits(x: jax.Array, digits: int, least_normal: float) -> jax.Array:
  """Rounded to that many binary digits after the leading one."""
  exponent = lax.bitcast_convert_type(x, np.int32) & 0x7F800000
  step = jnp.maximum(lax.bitcast_convert_type(exponent, np.float32), least_normal) / 2**digits
  return jnp.where(jnp.abs(x) < np.inf, jnp.round(x / step) * step, x)


def of_cells(cells: jax.Array, dtype: Any) -> jax.Array:
  """A kernel's result in its own dtype, which holds it exactly."""
  if dtype != jnp.bfloat16:
    return cells.astype(dtype)
  halves = (lax.bitcast_convert_type(cells, np.uint32) >> 16).astype(np.uint16)
  return lax.bitcast_convert_type(halves, dtype)  # a conversion could flush subnormals
