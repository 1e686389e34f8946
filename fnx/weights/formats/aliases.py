"""Stored tensors under their published names, when two of them may have the same one."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from fnx.errors import FnxError
from fnx.weights.formats.matrices import Matrix

T = TypeVar("T")


def renamed(stored: Mapping[str, T], published: Callable[[str], str]) -> dict[str, T]:
  """Two for one name must be copies, since engines differ in which they would read."""
  chosen: dict[str, str] = {}
  for name in stored:
    rival = chosen.setdefault(published(name), name)
    if rival != name and not _are_copies(stored[rival], stored[name]):
      first, second = sorted((rival, name))
      raise FnxError(f"tensors {first} and {second} stand for one parameter, but differ")
  return {target: stored[name] for target, name in chosen.items()}


def _are_copies(*tensors: Any) -> bool:
  one, other = (np.asarray(x.read(0, x.rows) if isinstance(x, Matrix) else x) for x in tensors)
  return (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes())
