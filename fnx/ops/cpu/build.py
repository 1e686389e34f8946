"""Compiling the kernels. The install runs this file on its own, so it imports nothing of fnx."""

import concurrent.futures
import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
# The table's gather shares this library, since a process has one handler for lost pages.
GATHER_SOURCES = SOURCES.parents[1] / "ple/native"
_AVX2 = ["-DFNX_AVX2", "-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-DFNX_AVX512", "-mavx512f", "-mavx512vl", "-mavx512bw"]
_X86 = {
  "avx2": _AVX2,
  "avxvnni": [*_AVX2, "-DFNX_VNNI", "-mavxvnni"],
  "avx512": _AVX512,
  "avx512vnni": [*_AVX512, "-DFNX_VNNI", "-mavx512vnni"],
  "amx": [*_AVX512, "-mavx512dq", "-mavx512bf16", "-mamx-tile", "-mamx-bf16"],
}
_OWN_SOURCES = {"amx": "amx.cc"}
_ARM = {"neon": ["-DFNX_NEON", "-march=armv8.2-a+dotprod"]}
# In ascending order: where several objects define a library function, the linker keeps the first.
ISAS = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}
_FLAGS = [
  "-std=c++17",
  "-fPIC",
  "-pthread",
  "-fvisibility=hidden",
  "-ffp-contract=off",
  "-fno-math-errno",
  "-fno-strict-aliasing",
  "-Wall",
  "-Wextra",
]


class BuildError(Exception):
  pass


def library_name() -> str:
  """It names the sources, so a library never outlives an edit."""
  folders = SOURCES, SOURCES.parent, GATHER_SOURCES
  paths = sorted(path for each in folders for kind in ("*.h", "*.cc") for path in each.glob(kind))
  paths.append(Path(__file__))
  digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
  return f"kernels-{platform.machine()}-{digest[:16]}.so"


def build(folder: Path) -> Path:
  jaxlib = importlib.util.find_spec("jaxlib")
  if not (jaxlib and jaxlib.origin):
    raise BuildError("jaxlib, which has XLA's headers, is not installed")
  # Its headers are a system's, so that only fnx's own warnings show.
  handlers = ["handlers.cc", "-O1", "-isystem", str(Path(jaxlib.origin).parent / "include")]
  offered = ISAS.get(platform.machine(), {}).items()
  isas = {isa: flags for isa, flags in offered if _is_accepted(flags)}
  units = [handlers, ["mappings.cc", "-O2"], *gather_units(), *kernel_units(isas)]
  folder.mkdir(parents=True, exist_ok=True)
  with (
    tempfile.TemporaryDirectory(dir=folder.absolute(), prefix=".") as scratch,
    concurrent.futures.ThreadPoolExecutor() as pool,
  ):
    objects = [f"{scratch}/{i}.o" for i in range(len(units))]
    said = pool.map(lambda unit, out: compile_("-c", *unit, "-o", out), units, objects)
    sys.stderr.writelines(said)
    compile_("-shared", *objects, "-o", f"{scratch}/library")
    return Path(scratch, "library").replace(folder / library_name())


def gather_units() -> list[list[str]]:
  return [["guarded_file.cc", "-O2"], [str(GATHER_SOURCES / "gather.cc"), "-O3"]]


def kernel_units(isas: dict[str, list[str]]) -> list[list[str]]:
  """The sources that need nothing of XLA, each with its flags."""
  every_isa = {"portable": [], **isas}.items()
  return [
    ["threads.cc", "-O2"],
    ["agreement.cc", "-O1"],
    ["isas.cc", "-O1", *(f"-DFNX_HAS_{isa}" for isa in isas)],
    *(
      [_OWN_SOURCES.get(isa, "kernels.cc"), "-O3", f"-DFNX_ISA={isa}", *flags]
      for isa, flags in every_isa
    ),
  ]


def compile_(*arguments: str) -> str:
  """Returns the compiler's warnings."""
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
  return done.stderr


def _is_accepted(flags: list[str]) -> bool:
  """An older compiler lacks the newest instruction sets."""
  try:
    compile_(*flags, "-fsyntax-only", "-x", "c++", os.devnull)
  except BuildError:
    return False
  return True
