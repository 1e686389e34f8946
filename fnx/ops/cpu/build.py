"""Compiling the kernels. The install runs this file on its own, so it imports nothing of fnx."""

import concurrent.futures
import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# In ascending order: where several objects define a library function, the linker keeps the first.
_ISAS = {"portable": [], "avx2": _AVX2, "avx512": [*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw"]}
_FLAGS = [
  "-std=c++17",
  "-fPIC",
  "-pthread",
  "-fvisibility=hidden",
  "-ffp-contract=off",
  "-fno-math-errno",
  "-fno-strict-aliasing",
  "-w",
]


class BuildError(Exception):
  pass


def library_name() -> str:
  """It names the sources, so a library never outlives an edit."""
  paths = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc"), Path(__file__)])
  digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
  return f"kernels-{platform.machine()}-{digest[:16]}.so"


def build(folder: Path) -> Path:
  jaxlib = importlib.util.find_spec("jaxlib")
  if not (jaxlib and jaxlib.origin):
    raise BuildError("jaxlib, which has XLA's headers, is not installed")
  isas = _ISAS if platform.machine() == "x86_64" else {"portable": []}
  units = [
    ["handlers.cc", "-O1", f"-I{Path(jaxlib.origin).parent / 'include'}"],
    ["threads.cc", "-O2"],
    *(["kernels.cc", "-O3", f"-DFNX_ISA={isa}", *flags] for isa, flags in isas.items()),
  ]
  folder.mkdir(parents=True, exist_ok=True)
  with (
    tempfile.TemporaryDirectory(dir=folder.absolute(), prefix=".") as scratch,
    concurrent.futures.ThreadPoolExecutor() as pool,
  ):
    objects = [f"{scratch}/{i}.o" for i in range(len(units))]
    list(pool.map(lambda unit, out: _compile("-c", *unit, "-o", out), units, objects))
    _compile("-shared", *objects, "-o", f"{scratch}/library")
    return Path(scratch, "library").replace(folder / library_name())


def _compile(*arguments: str) -> None:
  compiler = shlex.split(os.environ.get("CXX", "c++"))
  try:
    done = subprocess.run(
      [*compiler, *_FLAGS, *arguments], cwd=SOURCES, capture_output=True, text=True
    )
  except OSError as error:
    raise BuildError(f"there is no C++ compiler named {compiler[0]}") from error
  if done.returncode:
    errors = (line for line in done.stderr.splitlines() if "error" in line)
    raise BuildError(next(errors, f"{compiler[0]} failed with status {done.returncode}"))
