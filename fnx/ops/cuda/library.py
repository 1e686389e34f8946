"""Loading a build of the kernels, and registering it with XLA."""

import concurrent.futures
import ctypes
import dataclasses
import functools
import json
import logging
from pathlib import Path
from typing import Any

import jax

from fnx.errors import FnxError
from fnx.kernels import build
from fnx.storage.files import cache_folder


@dataclasses.dataclass(frozen=True)
class Library:
  path: Path
  functions: ctypes.CDLL

  def target(self, handler: str) -> str:
    """XLA's name for a handler. It names the build, so a program on disk never outlives an edit."""
    return f"fnx_{handler}_{self.path.stem.replace('-', '_')}"

  @functools.cached_property
  def layouts(self) -> dict[str, Any]:
    """Each kernel's size and fields, as `kernels/cuda/fields.h` describes them."""
    self.functions.fnx_layouts.restype = ctypes.c_char_p
    return json.loads(self.functions.fnx_layouts())

  def load_onto(self, device: Any) -> None:
    self.functions.fnx_load_kernels.restype = ctypes.c_char_p
    # In a thread of its own, since it changes that thread's current card.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
      error = pool.submit(self.functions.fnx_load_kernels, device.local_hardware_id).result()
    if error:
      raise FnxError(f"the CUDA kernels do not load on the {device.device_kind}: {error.decode()}")


@functools.cache
def load(target: str, sources: Path) -> Library:
  path = cache_folder() / build.library_name(target, sources)
  if not path.exists():
    logging.getLogger("fnx").warning("Compiling the CUDA kernels (%s), once.", target)
    try:
      build.build(path.parent, target, sources)
    except build.BuildError as error:
      raise FnxError(f"the CUDA kernels did not build: {error}") from error
  library = Library(path, ctypes.CDLL(str(path)))
  platform = "cpu" if target in (build.EMULATED, build.SANITISED) else "CUDA"
  for handler in ("launch", "call_host"):
    capsule = jax.ffi.pycapsule(getattr(library.functions, f"fnx_{handler}"))
    jax.ffi.register_ffi_target(library.target(handler), capsule, platform=platform)
  return library
