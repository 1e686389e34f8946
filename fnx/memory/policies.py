"""What a pool reserves when no idle block is large enough."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from fnx.errors import check_choice
from fnx.memory.size_classes import size_class

_ALIGNMENT = 256
_LARGE = 4 * 2**20


@dataclasses.dataclass(frozen=True)
class Miss:
  """A policy's answer: the bytes to reserve, and the idle blocks to free first."""

  reserve: int
  free: Sequence[int] = ()  # the sizes of idle blocks to free first


# Takes the request, and the sizes of the idle blocks in ascending order: all are too small.
Policy = Callable[[int, Sequence[int]], int | Miss]


def named(name: str, growth: float) -> Policy:
  policies: dict[str, Policy] = {
    "best_fit": _best_fit,
    "pow2": functools.partial(_gated, growth),
    "pow2_always": lambda nbytes, _: size_class(nbytes, growth),
    "free_superseded": _free_superseded,
  }
  check_choice("policy", name, tuple(policies))
  return policies[name]


def _best_fit(nbytes: int, idle: Sequence[int]) -> int:
  return -(-int(1.05 * nbytes) // _ALIGNMENT) * _ALIGNMENT


def _is_growing(nbytes: int, idle: Sequence[int]) -> bool:
  """A large request that just misses an idle block is likely that block's buffer, grown."""
  return nbytes > _LARGE and bool(idle) and idle[-1] >= nbytes - nbytes // 4


def _gated(growth: float, nbytes: int, idle: Sequence[int]) -> int:
  return size_class(nbytes, growth) if _is_growing(nbytes, idle) else _best_fit(nbytes, idle)


def _free_superseded(nbytes: int, idle: Sequence[int]) -> Miss:
  """It strands little, and breaks every captured graph that holds the freed block."""
  return Miss(_best_fit(nbytes, idle), idle[-1:])
