"""Calling Python from a compiled program.

A program that holds one of JAX's own callbacks cannot be kept on disk. One that calls through a
library of kernels can, since all that it holds is a digest of the function's name.
"""

import ctypes
import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from fnx.errors import FnxError

# By XLA's numbers.
_DTYPES = {
  1: "bool",
  2: "int8",
  4: "int32",
  6: "uint8",
  10: "float16",
  11: "float32",
  16: "bfloat16",
  20: "float8_e4m3fn",
}
_functions: dict[int, Callable[..., Sequence[Any]]] = {}


def require_host_device() -> None:
  """JAX's own callbacks put their arguments on the CPU, even when the program runs elsewhere."""
  try:
    jax.devices("cpu")
  except RuntimeError as error:
    raise FnxError(
      "JAX's callbacks need its CPU platform too; set JAX_PLATFORMS=cuda,cpu"
    ) from error


@dataclasses.dataclass(frozen=True)
class HostFunction:
  """A module's function of NumPy arrays, with plain constants as its first arguments.

  Programs call it with (result shapes, *arguments). It holds no state: what it needs to find, such
  as a request or a file, is among the arguments as a number.
  """

  function: functools.partial[Any]
  target: str | None  # XLA's name for the library's handler. Without one, JAX calls back.

  @classmethod
  def through(cls, library: ctypes.CDLL, target: str, function: Any) -> "HostFunction":
    library.fnx_set_host_dispatcher(_dispatch)
    _functions[_number_of(function)] = function
    return cls(function, target)

  def __call__(self, results: Any, *arguments: jax.Array, has_effects: bool = False) -> Any:
    """XLA may drop a call without effects, or merge two."""
    if self.target is None:
      call_back = io_callback if has_effects else jax.pure_callback
      return call_back(self.function, tuple(results), *arguments)
    call = jax.ffi.ffi_call(
      self.target, results, has_side_effect=has_effects, vmap_method="sequential"
    )
    return tuple(call(*arguments, function=np.int64(_number_of(self.function))))


def _number_of(function: functools.partial[Any]) -> int:
  name = f"{function.func.__module__}.{function.func.__qualname__}{function.args}"
  return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


def _run(function: Callable[..., Sequence[Any]], described: Any) -> None:
  """After the counts of arguments and results come each buffer's address, dtype, rank and shape."""
  argument_count, result_count = described[:2]
  buffers = []
  at = 2
  for _ in range(argument_count + result_count):
    address, kind, rank = described[at : at + 3]
    shape = described[at + 3 : at + 3 + rank]
    dtype = np.dtype(_DTYPES[kind])
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    buffers.append(np.ndarray(shape, dtype, memoryview(memory)))
    at += 3 + rank
  # Copies, since the function may keep them after XLA has reused the memory.
  results = function(*(buffer.copy() for buffer in buffers[:argument_count]))
  for buffer, result in zip(buffers[argument_count:], results, strict=True):
    buffer[...] = result


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
def _dispatch(number: int, described: Any) -> bool:
  try:
    _run(_functions[number], described)
  except BaseException:  # ctypes would print it, and let the program go on with unwritten results
    logging.getLogger("fnx").exception("A call from a compiled program failed.")
    return False
  return True
