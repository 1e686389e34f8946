"""Loading the kernels, and registering them with XLA."""

import ctypes
import functools
import logging
import os
import re
from pathlib import Path

import jax

from fnx.errors import FnxError, check_integer
from fnx.kernels import build
from fnx.ops.arithmetic import Hashes
from fnx.storage.files import cache_folder
from fnx.system import machine

_HANDLERS = (
  "fnx_matmul",
  "fnx_decode",
  "fnx_mapped_matmul",
  "fnx_biased_product",
  "fnx_tokenwise",
  "fnx_call_host",
  "fnx_delta_rule",
  "fnx_advance_memory",
  "fnx_attention",
  "fnx_dense_attention",
  "fnx_select_blocks",
  "fnx_rms_norm",
  "fnx_gated_mean",
  "fnx_causal_conv",
  "fnx_draw",
  "fnx_log_probabilities",
)


@functools.cache
def _load() -> ctypes.CDLL | str:
  """The library, or why there is none. Sources that were edited since the install are rebuilt."""
  paths = [folder / build.library_name() for folder in (build.SOURCES, _cache())]
  try:
    if not (path := next(filter(os.path.exists, paths), None)):
      logging.getLogger("fnx").warning("Compiling the CPU kernels, once.")
      path = build.build(_cache())
    library = ctypes.CDLL(str(path))
  except (build.BuildError, OSError) as error:
    return str(error)
  library.fnx_supports.restype = ctypes.c_bool
  library.fnx_hashes.restype = ctypes.c_char_p
  for name in _HANDLERS:
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
  library.fnx_set_threads(_default_threads())
  return library


def _cache() -> Path:
  """Environments share the cache, and a build does not load in a jaxlib with an older FFI."""
  header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
  version = re.findall(r"#define XLA_FFI_API_M(?:AJOR|INOR) (\d+)", header)
  return cache_folder() / f"ffi-{'.'.join(version)}"


def loaded() -> ctypes.CDLL:
  if isinstance(library := _load(), str):
    raise FnxError(f"the CPU kernels are not built: {library}")
  return library


def is_built() -> bool:
  return not isinstance(_load(), str)


def supports(isa: str) -> bool:
  return bool(loaded().fnx_supports(isa.encode()))


@functools.cache
def hashes(isa: str) -> Hashes:
  """Of each op's results on fixed inputs."""
  lines = loaded().fnx_hashes(isa.encode()).decode().splitlines()
  return dict(line.split("\t") for line in lines)


def set_threads(count: int) -> None:
  """Sets the number of threads of the CPU kernels. It changes no bit."""
  check_integer("the number of threads", count, 1, 1024)
  loaded().fnx_set_threads(int(count))


def _default_threads() -> int:
  if given := os.environ.get("FNX_THREADS"):
    if not given.isdecimal() or not 1 <= int(given) <= 1024:
      raise FnxError(f"FNX_THREADS must be a number from 1 to 1024, not {given!r}")
    return int(given)
  return min(machine.cores(), 32)  # more only wait for memory
