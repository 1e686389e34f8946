"""Handing what taps have read to the host, and refusing a tap that met nothing."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from fnx.errors import FnxError
from fnx.model.parts import Parts, Read

COLLECTION = "taps"


def deliver(
  parts: Parts,
  sown: Mapping[str, Any],
  length: jax.Array,
  counts: jax.Array | None,
  width: int,
  of_head: bool,
) -> None:
  """`sown` has each tapped activation [B, T, ...], or [B, 1, ...] if only the last was computed."""
  tapped = {
    path[-1]: x for path, (x,) in traverse_util.flatten_dict(sown.get(COLLECTION, {})).items()
  }
  met = {pattern for name in tapped for pattern in parts.taps_at(name)}
  for pattern in parts.taps.keys() - met:
    if pattern.startswith("mtp.") == of_head:
      raise FnxError(f"no activation is named {pattern}; docs/porting.md lists the names")
  for name, values in tapped.items():
    counts = jnp.full(len(length), width) if counts is None else counts
    is_whole = values.shape[1] == width
    first = length if is_whole else length + counts - 1
    real = counts if is_whole else jnp.minimum(counts, 1)
    for tap in parts.taps_at(name).values():
      if isinstance(tap, Read):
        jax.debug.callback(functools.partial(_read, tap, name), first, real, values)


def _read(tap: Read, name: str, *arrays: Any) -> None:
  for first, count, values in zip(*map(np.asarray, arrays), strict=True):
    if count:
      tap.function(name, np.arange(first, first + count), values[:count].copy())
