"""Compiling the kernels: with nvcc for one kind of card, or with C++ alone for the emulator."""

import concurrent.futures
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib

from fnx.errors import FnxError

SOURCES = Path(__file__).parent
EMULATED, SANITISED = "emulated", "sanitised"  # the targets that are no card, such as "sm_90"
_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
_WARNINGS = ["-Wall", "-Wextra", "-Wno-unknown-pragmas"]
# Only the heap is watched, where all buffers and shared memory are: a fibre's stack is its own.
_SANITISER = ["-DFNX_SANITISED", "-g1", "-fsanitize=address", "--param=asan-stack=0"]


def library_name(target: str, sources: Path = SOURCES) -> str:
  """It names the sources, and the jaxlib whose headers it is built with."""
  paths = [path for kind in ("*.h", "*.cc", "*.cu", "../*.h") for path in sources.glob(kind)]
  contents = b"".join(path.read_bytes() for path in (*sorted(paths), Path(__file__)))
  digest = hashlib.sha256(contents + jaxlib.__version__.encode()).hexdigest()
  return f"cuda-{target}-{platform.machine()}-{digest[:16]}.so"


def build(target: str, folder: Path, sources: Path = SOURCES) -> Path:
  """Beside the library it leaves a .log of what the compilers said, registers and spills too."""
  is_emulated = target in (EMULATED, SANITISED)
  cxx = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", *_HOST_FLAGS, *_WARNINGS]
  if is_emulated:
    cxx += ["-DFNX_EMULATED", "-ffp-contract=off", "-pthread"]
    watched = [*cxx, *_SANITISER] if target == SANITISED else cxx
    units = [[*watched, "-O2", "-x", "c++", "kernels.cu"], [*cxx, "-O2", "emulator.cc"]]
    linker = cxx = watched
  else:
    nvcc = find_nvcc()
    # No fused multiply-add but those that are written, so that two kernels can round alike.
    flags = ["-std=c++17", "-O3", f"-arch={target}", "--fmad=false", "-Xptxas=-v"]
    units = [[str(nvcc), *flags, f"-Xcompiler={','.join(_HOST_FLAGS)}", "kernels.cu"]]
    linker = [str(nvcc), f"-arch={target}", f"-L{nvcc.parents[1] / 'lib'}"]
  units.append([*cxx, "-O1", "-isystem", jax.ffi.include_dir(), "handlers.cc"])
  folder.mkdir(parents=True, exist_ok=True)
  library = folder / library_name(target, sources)
  with (
    tempfile.TemporaryDirectory(dir=folder.absolute(), prefix=".") as scratch,
    concurrent.futures.ThreadPoolExecutor() as pool,
  ):
    objects = [f"{scratch}/{i}.o" for i in range(len(units))]
    said = pool.map(lambda unit, out: _run([*unit, "-c", "-o", out], sources), units, objects)
    library.with_suffix(".log").write_text("".join(said))
    _run([*linker, "-shared", *objects, "-o", f"{scratch}/library"], sources)
    return Path(scratch, "library").replace(library)


def find_nvcc() -> Path:
  """That of the `cuda` extra's wheels, or else the one on the PATH."""
  wheels = importlib.util.find_spec("nvidia")
  roots = (wheels and wheels.submodule_search_locations) or ()
  found = [*(Path(root, "cu13/bin/nvcc") for root in roots), shutil.which("nvcc")]
  for nvcc in found:
    if nvcc and Path(nvcc).exists():
      return Path(nvcc).resolve()
  raise FnxError("the CUDA kernels need nvcc; install fnx with its `cuda` extra")


def _run(command: list[str], sources: Path) -> str:
  try:
    done = subprocess.run(command, cwd=sources, capture_output=True, text=True)
  except OSError as error:
    raise FnxError(f"the CUDA kernels need a compiler named {command[0]}") from error
  if done.returncode:
    errors = (line for line in done.stderr.splitlines() if "error" in line or "fatal" in line)
    cause = next(errors, f"{command[0]} failed with status {done.returncode}")
    raise FnxError(f"the CUDA kernels did not build: {cause}")
  return done.stderr
