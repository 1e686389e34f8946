"""Storage of append-only caches.

XLA's CPU back end widens a whole bfloat16 array to update one row, so such a cache holds uint16.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from fnx.ops.backend import Choice
from fnx.ops.gradients import differentiable
from fnx.ops.shapes import check_shapes


def cache_dtype(dtype: DTypeLike) -> DTypeLike:
  return jnp.uint16 if jnp.dtype(dtype) == jnp.bfloat16 else jnp.float32


def write_cache(
  cache: jax.Array,
  slots: jax.Array,
  values: jax.Array,
  *,
  backend: Choice = "auto",
) -> jax.Array:
  """Stores values [B, T, ...] at slots [B, T] of cache [B, C, ...]; slots past C are dropped."""
  each = len(cache), slots.shape[-1]
  check_shapes("the cache", (slots, each), (values, (*each, *cache.shape[2:])))
  return differentiable("write_cache", backend)(cache, slots, values)


def as_cached(values: jax.Array, stored: DTypeLike) -> jax.Array:
  """Float32 values as a cache holds them. On some machines XLA's rounding flushes subnormals."""
  if stored != jnp.uint16:
    return values
  bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.uint32)
  nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
  return jnp.where(jnp.isnan(values), 0x7FC0, nearest).astype(jnp.uint16)


def read_cache(stored: jax.Array) -> jax.Array:
  """The float32 values of a cache, or of a part of one."""
  if stored.dtype == jnp.uint16:
    return lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
  return stored
