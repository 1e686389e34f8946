"""Rewrites of the primitives that read or write at places which are data, in terms of `take`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from fnx.translation.instructions import Untranslatable

TAKE: Final = "fnx_take"
_MOST_SCATTERED = 256  # windows, each of which costs a pass over the whole array

_take = core.Primitive(TAKE)
_take.def_abstract_eval(lambda x, places: jax.core.ShapedArray(places.shape, x.dtype))

Combine = Callable[[Array, Array], Array]


def padded(x: Array, value: Array, padding_config: Any) -> Array:
  for axis, (before, after, between) in enumerate(padding_config):
    if between or min(before, after) < 0:
      raise Untranslatable("pad with gaps or negative widths")
    shapes = ((*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in (before, after))
    first, last = (jnp.broadcast_to(value, shape) for shape in shapes)
    x = jnp.concatenate([first, x, last], axis)
  return x


def gathered(
  x: Array, indices: Array, dimension_numbers: Any, slice_sizes: Any, mode: Any, **given: Any
) -> Array:
  numbers = dimension_numbers
  batch = indices.shape[:-1]
  starts = dict(zip(numbers.start_index_map, jnp.unstack(indices, axis=-1), strict=True))
  pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
  starts |= {axis: lax.broadcasted_iota(np.int32, batch, own) for axis, own in pairs}
  window = range(len(batch), len(batch) + x.ndim)
  widened = [
    jnp.expand_dims(starts.get(i, jnp.zeros(batch, np.int32)), window) for i in range(x.ndim)
  ]
  values = _windows(x, widened, slice_sizes)
  if mode == lax.GatherScatterMode.FILL_OR_DROP:
    fill = jnp.asarray(given["fill_value"], x.dtype)
    values = jnp.where(_fits(x, widened, slice_sizes), values, fill)
  dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
  values = values.squeeze([len(batch) + axis for axis in dropped])
  return jnp.moveaxis(values, range(len(batch), values.ndim), numbers.offset_dims)


def sliced(x: Array, *starts: Array, slice_sizes: Any) -> Array:
  return _windows(x, [jnp.expand_dims(start, range(x.ndim)) for start in starts], slice_sizes)


def with_slice(x: Array, window: Array, *starts: Array) -> Array:
  return _with_window(lambda _, new: new, x, window, _clamped(x, starts, window.shape), True)


def scattered(
  combine: Combine, x: Array, indices: Array, updates: Array, dimension_numbers: Any, **given: Any
) -> Array:
  numbers = dimension_numbers
  count = math.prod(indices.shape[:-1])
  if numbers.operand_batching_dims or count > _MOST_SCATTERED:
    raise Untranslatable(f"scatter in batches, or to more than {_MOST_SCATTERED} places")
  own = numbers.update_window_dims
  updates = jnp.moveaxis(updates, own, range(updates.ndim - len(own), updates.ndim))
  updates = updates.reshape(count, *updates.shape[updates.ndim - len(own) :])
  for place, update in zip(*map(jnp.unstack, (indices.reshape(count, -1), updates)), strict=True):
    window = jnp.expand_dims(update, numbers.inserted_window_dims)
    by_axis = dict(zip(numbers.scatter_dims_to_operand_dims, jnp.unstack(place), strict=True))
    starts = [by_axis.get(axis, jnp.int32(0)) for axis in range(x.ndim)]
    counts = given["mode"] == lax.GatherScatterMode.CLIP or _fits(x, starts, window.shape)
    x = _with_window(combine, x, window, _clamped(x, starts, window.shape), counts)
  return x


def _clamped(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
  each = zip(starts, x.shape, sizes, strict=True)
  return [jnp.clip(start.astype(np.int32), 0, whole - size) for start, whole, size in each]


def _fits(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array:
  pairs = zip(starts, _clamped(x, starts, sizes), strict=True)
  return jnp.stack([start.astype(np.int32) == clamped for start, clamped in pairs]).all(0)


def _counting(size: int, axis: int, rank: int) -> Array:
  return lax.broadcasted_iota(np.int32, [size if i == axis else 1 for i in range(rank)], axis)


def _windows(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array:
  """Each start has any leading axes, and then one of size 1 for each of x's."""
  places: Any = 0
  for axis, (start, size) in enumerate(zip(_clamped(x, starts, sizes), sizes, strict=True)):
    along = start + _counting(size, start.ndim - x.ndim + axis, start.ndim)
    places = places * x.shape[axis] + along
  return _take.bind(x, places)


def _with_window(
  combine: Combine, x: Array, window: Array, starts: Sequence[Array], counts: Any
) -> Array:
  is_inside = counts
  places: Any = 0
  for axis, (start, size) in enumerate(zip(starts, window.shape, strict=True)):
    along = _counting(x.shape[axis], axis, x.ndim) - start
    places = places * size + along
    if size < x.shape[axis]:
      is_inside &= (along >= 0) & (along < size)
  repeats = all(size in (1, whole) for size, whole in zip(window.shape, x.shape, strict=True))
  return jnp.where(is_inside, combine(x, window if repeats else _take.bind(window, places)), x)
