"""Noticing that traced code was patched in memory, which compiled programs would never do."""

import functools
import importlib
import uuid

import jax
from flax import linen as nn

from fnx import ops
from fnx.errors import FnxError
from fnx.ops import selection
from fnx.system import sources

_LIBRARIES = jax.lax, jax.nn, jax.numpy, nn
_STOCK_BLOCK_SCORES = selection.block_scores


class Code:
  """The functions, classes and constants that programs are traced from, as they are now."""

  def __init__(self) -> None:
    modules = [importlib.import_module(name) for name in sources.MODULES]
    self._classes = [
      value
      for module in modules
      for value in vars(module).values()
      if isinstance(value, type) and value.__module__ == module.__name__
    ]
    self._entries = [
      (vars(owner), name, value)
      for owner in (*modules, *self._classes, *_LIBRARIES)
      for name, value in vars(owner).items()
      if callable(value) or not name.startswith("__")
    ]
    self._methods = self._count_methods()

  def was_patched(self) -> bool:
    is_replaced = any(space.get(name) is not value for space, name, value in self._entries)
    return is_replaced or self._count_methods() != self._methods

  def _count_methods(self) -> int:
    """A patch to an inherited method adds one."""
    return sum(callable(value) for each in self._classes for value in vars(each).values())


@functools.cache
def as_imported() -> tuple[Code, str | None]:
  """And what it is called in the names of programs, if it may be. `import fnx` calls this last."""
  code = Code()
  # These show a library that was patched even earlier.
  functions = (value for each in _LIBRARIES for value in vars(each).values())
  files = sorted({each.__code__.co_filename for each in functions if hasattr(each, "__code__")})
  return code, f"{sources.BEFORE_IMPORT} {files}" if sources.are_vouched_for() else None


_latest = functools.cache(Code)


def current() -> Code:
  """The same object until something is patched."""
  if _latest().was_patched():
    _latest.cache_clear()
    jax.clear_caches()  # the ops keep their own traces
  return _latest()


def name_of_the_code() -> str | None:
  """None if tracing might run anything but fnx's own files."""
  code, name = as_imported()
  is_intercepted = len(nn.module._global_interceptor_stack)  # Flax has no public way to ask
  return None if is_intercepted or code.was_patched() else name


def fingerprint() -> str:
  """For stored states. It never recurs while the code differs from its files."""
  return uuid.uuid4().hex if as_imported()[0].was_patched() else ""


def refuse_patches_that_kernels_would_miss() -> None:
  if not (ops.block_scores is selection.block_scores is _STOCK_BLOCK_SCORES):
    raise FnxError("the kernels have their own block_scores; give fnx.Parts a selector instead")
