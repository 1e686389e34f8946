"""The primitives that have no instruction, in terms of those that have.

A rewrite gets its operands as they are held, and the primitive's parameters as keywords.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnx.translation import indexing, kinds
from fnx.translation.instructions import Untranslatable

FUSED = "_rounded_once"
_LONGEST_RUNNING_SUM = 2048  # it takes the square of that in scratch


@jax.jit
def _rounded_once(a: Array, b: Array, c: Array) -> Array:
  return a * b + c


def fused_multiply_add(a: Any, b: Any, c: Any) -> Array:
  """a * b + c in float32. The kernels round it once, and XLA may round it twice."""
  with jax.disable_jit(False):  # the translator knows the call by its name
    return _rounded_once(*(jnp.asarray(x, np.float32) for x in (a, b, c)))


def _keys(x: Array) -> Array:
  """Signed integers in the order in which JAX sorts x."""
  if x.dtype == np.uint32:
    return (x ^ np.uint32(2**31)).astype(np.int32)
  if x.dtype != np.float32:
    return x.astype(np.int32)
  bits = lax.bitcast_convert_type(x + 0.0, np.int32)
  return jnp.where(x != x, 2**31 - 1, bits ^ (bits >> 31 & 2**31 - 1))


def _opposite(x: Array) -> Array:
  """Reverses the order."""
  return -x if x.dtype == np.float32 else ~x


def _converted(x: Array, new_dtype: Any, **_: Any) -> Array:
  if new_dtype == np.bool_:
    return x != 0
  if x.dtype == np.uint32:
    high, low = (half.astype(np.int32).astype(np.float32) for half in (x >> 16, x & 0xFFFF))
    return high * 2**16 + low
  if new_dtype == np.uint32:
    raise Untranslatable("convert_element_type from a float to uint32")
  return jnp.clip(x.astype(np.int32), np.iinfo(new_dtype).min, np.iinfo(new_dtype).max)


def _integer_power(x: Array, y: int) -> Array:
  if y < 0:
    return 1 / _integer_power(x, -y)
  if y < 2:
    return x if y else jnp.ones_like(x)
  even = _integer_power(x * x, y // 2)
  return even * x if y % 2 else even


def _rounded_away(x: Array, **_: Any) -> Array:
  whole = jnp.floor(jnp.abs(x))
  return jnp.sign(x) * (whole + (jnp.abs(x) - whole >= 0.5))


def _exp_minus_one(x: Array, **_: Any) -> Array:
  """Near 0, the logarithm has the same error as the difference, and so cancels it."""
  power = jnp.exp(x)
  near = jnp.where(power == 1, x, (power - 1) * x / jnp.log(power))
  return jnp.where(jnp.abs(x) < 1, near, power - 1)


def _reduced_precision(x: Array, exponent_bits: int, mantissa_bits: int) -> Array:
  rounded = kinds.with_digits(x, min(mantissa_bits, 23), 1 / 2**126)
  if exponent_bits >= 8:
    return rounded
  beyond = 2**2 ** (exponent_bits - 1)
  rounded = jnp.where(jnp.abs(rounded) < 4 / beyond, rounded * 0, rounded)
  return jnp.where(jnp.abs(rounded) >= float(beyond), rounded * np.inf, rounded)


def _place_of_largest(x: Array, axes: tuple[int], **_: Any) -> Array:
  is_best = (x == x.max(axes, keepdims=True)) | (x != x)
  return jnp.where(is_best, lax.broadcasted_iota(np.int32, x.shape, *axes), 2**31 - 1).min(axes)


def _running_sum(x: Array, axis: int, reverse: bool) -> Array:
  if (size := x.shape[axis]) > _LONGEST_RUNNING_SUM:
    raise Untranslatable(f"cumsum of more than {_LONGEST_RUNNING_SUM} values")
  own, other = (lax.broadcasted_iota(np.int32, (size, size), each) for each in (0, 1))
  counts = other >= own if reverse else other <= own
  terms = jnp.moveaxis(x, axis, -1)[..., None, :]
  return jnp.moveaxis(
    jnp.where(jnp.expand_dims(counts, range(x.ndim - 1)), terms, 0).sum(-1), -1, axis
  )


def _sorted(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
  """By the last key first, since each pass keeps ties in their order."""
  moved = [jnp.moveaxis(x, dimension, -1) for x in arrays]
  for key in reversed(range(num_keys)):
    order = lax.top_k(~_keys(moved[key]), moved[key].shape[-1])[1]
    moved = [jnp.take_along_axis(x, order, -1, mode="clip") for x in moved]
  return [jnp.moveaxis(x, -1, dimension) for x in moved]


def _tiled(x: Array, reps: tuple[int, ...]) -> Array:
  for axis, count in enumerate(reps):
    x = jnp.concatenate([x] * count, axis)
  return x


def _without_parameters(rewrite: Callable[..., Any]) -> Callable[..., Any]:
  return lambda *operands, **_: rewrite(*operands)


# By the kinds of first operand that they serve. An empty string stands for all.
_SIMPLE: dict[tuple[str, str], Callable[..., Any]] = {
  ("gt", ""): lambda a, b: b < a,
  ("ge", ""): lambda a, b: b <= a,
  ("square", ""): lambda x: x * x,
  ("add_any", ""): operator.add,
  ("clamp", ""): lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
  ("ceil", "f"): lambda x: -jnp.floor(-x),
  ("is_finite", "f"): lambda x: jnp.abs(x) < np.inf,
  ("pow", "f"): lambda x, y: lax.pow(x, y.astype(np.float32)),
  ("exp2", "f"): lambda x: lax.pow(jnp.full_like(x, 2), x),
  ("tan", "f"): lambda x: jnp.sin(x) / jnp.cos(x),
  ("lt", "u"): lambda a, b: _keys(a) < _keys(b),
  ("le", "iub"): lambda a, b: ~(b < a),
  ("ne", "iub"): lambda a, b: ~(a == b),
  ("not", "iub"): lambda x: x ^ ~np.zeros((), x.dtype),
  ("max", "iub"): lambda a, b: jnp.where(a < b, b, a),
  ("min", "iub"): lambda a, b: jnp.where(a < b, a, b),
  ("neg", "iu"): lambda x: 0 - x,
  ("abs", "i"): lambda x: jnp.where(x < 0, -x, x),
  ("sign", "iu"): lambda x: (x > 0).astype(x.dtype) - (x < 0),
  ("rem", "iu"): lambda a, b: a - lax.div(a, b) * b,
}
_REWRITES: dict[tuple[str, str], Callable[..., Any]] = {
  **{key: _without_parameters(rewrite) for key, rewrite in _SIMPLE.items()},
  ("convert_element_type", ""): _converted,
  ("integer_pow", ""): _integer_power,
  ("round", "f"): _rounded_away,
  ("expm1", "f"): _exp_minus_one,
  ("reduce_precision", "f"): _reduced_precision,
  ("reduce_max", "u"): lambda x, axes, **_: _keys(x).max(axes).astype(np.uint32) ^ np.uint32(2**31),
  ("reduce_min", ""): lambda x, axes, **_: _opposite(_opposite(x).max(axes)),
  ("reduce_and", "b"): lambda x, axes, **_: ~(~x).any(axes),
  ("argmax", ""): _place_of_largest,
  ("argmin", ""): lambda x, axes, **_: _place_of_largest(_opposite(x), axes),
  ("cumsum", ""): _running_sum,
  ("sort", ""): _sorted,
  ("stack", ""): lambda *xs, axis: jnp.concatenate([jnp.expand_dims(x, axis) for x in xs], axis),
  ("tile", ""): _tiled,
  ("pad", ""): indexing.padded,
  ("gather", ""): indexing.gathered,
  ("dynamic_slice", ""): indexing.sliced,
  ("dynamic_update_slice", ""): indexing.with_slice,
  ("scatter", ""): functools.partial(indexing.scattered, lambda _, new: new),
  ("scatter-add", ""): functools.partial(indexing.scattered, operator.add),
  ("scatter-mul", ""): functools.partial(indexing.scattered, operator.mul),
  ("scatter-max", ""): functools.partial(indexing.scattered, jnp.maximum),
  ("scatter-min", ""): functools.partial(indexing.scattered, jnp.minimum),
}


def find(name: str, kind: str, params: Any) -> Callable[..., Any]:
  for (own, served), rewrite in _REWRITES.items():
    if own == name and kind in (served or kind):
      return functools.partial(rewrite, **params)
  raise Untranslatable(name)
