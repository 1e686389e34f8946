"""Noticing that the model's code was patched, which compiled programs would never do."""

import sys
import uuid
from typing import Any

from fnx import ops
from fnx.errors import FnxError
from fnx.ops import selection

_TRACED = ("fnx.model", "fnx.speculative", "fnx.ops")
_STOCK_BLOCK_SCORES = selection.block_scores


class Code:
  """The functions and classes that programs are traced from, as they are now."""

  def __init__(self) -> None:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_TRACED)]
    owners: list[Any] = list(modules)
    for module in modules:
      classes = (value for value in vars(module).values() if isinstance(value, type))
      owners += [each for each in classes if each.__module__ == module.__name__]
    self._entries = [
      (vars(owner), name, value)
      for owner in owners
      for name, value in vars(owner).items()
      if callable(value) or isinstance(value, staticmethod | classmethod)
    ]

  def was_patched(self) -> bool:
    return any(space.get(name) is not value for space, name, value in self._entries)


_AS_IMPORTED = Code()


def fingerprint() -> str:
  """For stored states. It never recurs while the code differs from its files."""
  return uuid.uuid4().hex if _AS_IMPORTED.was_patched() else ""


def refuse_patches_that_kernels_would_miss() -> None:
  if not (ops.block_scores is selection.block_scores is _STOCK_BLOCK_SCORES):
    raise FnxError("the kernels have their own block_scores; give fnx.Parts a selector instead")
