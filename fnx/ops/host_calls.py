"""Calling Python from a compiled program, through a library of kernels.

On jax 0.10.2 a program that holds one of JAX's own callbacks is never kept on disk. One that holds
this call is, since all that it knows of the function is a number.
"""

import ctypes
import itertools
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fnx.errors import FnxError

_numbers = itertools.count()
_functions: "weakref.WeakValueDictionary[int, HostFunction]" = weakref.WeakValueDictionary()


def require_host_device() -> None:
  """JAX's own callbacks put their arguments on the CPU, even when the program runs elsewhere."""
  try:
    jax.devices("cpu")
  except RuntimeError as error:
    raise FnxError(
      "JAX's callbacks need its CPU platform too; set JAX_PLATFORMS=cuda,cpu"
    ) from error


class PendingRows:
  """Table rows that the host has begun to read. XLA orders work only by its data."""

  def __init__(self, begun: jax.Array, wait: Callable[[jax.Array], tuple[Any, Any]]) -> None:
    self._begun = begun  # a count, from the call that began the read
    self._wait = wait
    self._gathered: tuple[Any, Any] | None = None

  def once_begun(self, tokens: jax.Array) -> jax.Array:
    """The same tokens, which no work can use before the read has begun."""
    return tokens + (self._begun < 0)

  def after(self, work: jax.Array) -> tuple[Any, Any]:
    """What a gather returns. The first call waits for it, once `work` is done."""
    self._gathered = self._gathered or self._wait(work.ravel()[:1].astype(np.float32))
    return self._gathered


class HostFunction:
  """A pure function of NumPy arrays. Programs can call it for as long as this object lives."""

  def __init__(
    self, function: Callable[..., Sequence[np.ndarray]], library: ctypes.CDLL, target: str
  ) -> None:
    self._function = function
    self._target = target
    self._number = next(_numbers)
    self._dtypes: list[np.dtype] = []  # of the arguments and then the results
    self._argument_count = 0
    _functions[self._number] = self
    library.fnx_set_host_dispatcher(_dispatch)

  def __call__(self, results: Sequence[jax.ShapeDtypeStruct], *arguments: jax.Array) -> Any:
    self._dtypes = [array.dtype for array in arguments] + [result.dtype for result in results]
    self._argument_count = len(arguments)
    call = jax.ffi.ffi_call(self._target, results)
    return tuple(call(*arguments, function=np.int64(self._number)))

  def run(self, described: Any) -> None:
    """Each buffer is described by its address, its size in bytes, its rank and its shape."""
    buffers = []
    at = 0
    for dtype in self._dtypes:
      address, size, rank = described[at : at + 3]
      memory = (ctypes.c_char * size).from_address(address)
      buffers.append(np.ndarray(described[at + 3 : at + 3 + rank], dtype, memory))
      at += 3 + rank
    # Copies, since the function may keep them after XLA has reused the memory.
    arguments = [buffer.copy() for buffer in buffers[: self._argument_count]]
    results = self._function(*arguments)
    for buffer, result in zip(buffers[self._argument_count :], results, strict=True):
      buffer[...] = result


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
def _dispatch(number: int, described: Any) -> bool:
  try:
    _functions[number].run(described)
  except BaseException:  # ctypes would print it, and let the program go on with unwritten results
    logging.getLogger("fnx").exception("A call from a compiled program failed.")
    return False
  return True
