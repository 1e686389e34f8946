"""Loading a build of the kernels, and registering it with XLA."""

import ctypes
import dataclasses
import functools
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax

from fnx.errors import FnxError
from fnx.kernels import build
from fnx.storage.files import cache_folder


class Layout(NamedTuple):
  size: int
  fields: dict[str, Any]  # as `kernels/cuda/fields.h` describes them
  kind: int  # as a step of a sequence, or -1 if it cannot be one


@dataclasses.dataclass(frozen=True)
class Library:
  path: Path
  functions: ctypes.CDLL = dataclasses.field(repr=False)

  def target(self, handler: str) -> str:
    """XLA's name for a handler. It names the build, so a program on disk never outlives an edit."""
    return f"fnx_{handler}_{self.path.stem.replace('-', '_')}"

  @functools.cached_property
  def layouts(self) -> dict[str, Layout]:
    """Of each kernel, and of the other structs that Python fills."""
    self.functions.fnx_layouts.restype = ctypes.c_char_p
    return {name: Layout(*x) for name, x in json.loads(self.functions.fnx_layouts()).items()}

  def call(self, function: str, failure: str, *arguments: Any) -> None:
    """For those that return what went wrong."""
    native = self.functions[function]
    native.restype = ctypes.c_char_p
    if error := native(*arguments):
      raise FnxError(f"{failure}: {error.decode()}")

  def load_onto(self, device: Any) -> None:
    """It also makes that this thread's current card."""
    failure = f"the CUDA kernels do not load on the {device.device_kind}"
    self.call("fnx_load_kernels", failure, device.local_hardware_id)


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
