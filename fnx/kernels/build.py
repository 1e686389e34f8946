"""Compiling the kernels: for this processor, for one kind of card, or for a card's emulator."""

import concurrent.futures
import functools
import hashlib
import importlib.metadata
import importlib.util
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import opcodes
from .formats import table

SOURCES = Path(__file__).parent
CPU = "cpu"
EMULATED = "emulated"  # every other target is CUDA's: these two, or a card such as "sm_90"
SANITISED = "sanitised"
_AVX2 = ["-DFNX_AVX2", "-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-DFNX_AVX512", "-mavx512f", "-mavx512vl", "-mavx512bw"]
_X86 = {
  "avx2": _AVX2,
  "avxvnni": [*_AVX2, "-DFNX_VNNI", "-mavxvnni"],
  "avx512": _AVX512,
  "avx512vnni": [*_AVX512, "-DFNX_VNNI", "-mavx512vnni"],
  "amx": [*_AVX512, "-mavx512dq", "-mavx512bf16", "-mamx-tile", "-mamx-bf16"],
}
_OWN_SOURCES = {"amx": "cpu/amx.cc"}
_ARM = {"neon": ["-DFNX_NEON", "-march=armv8.2-a+dotprod"]}
# In ascending order: where several objects define a library function, the linker keeps the first.
ISAS = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}
_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
_FLAGS = ["-std=c++17", "-pthread", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra"]
# Only the heap is watched, where all buffers and shared memory are: a fibre's stack is its own.
_SANITISER = ["-DFNX_SANITISED", "-g1", "-fsanitize=address", "--param=asan-stack=0"]
_GENERATED = table, opcodes

Command = list[str]


class BuildError(Exception):
  pass


def source_digest(target: str = CPU, sources: Path = SOURCES) -> str:
  folders = [".", "formats", "spec", *(["cpu", "host"] if target == CPU else ["cuda"])]
  kinds = "*.h", "*.cc", "*.cu"
  paths = sorted(path for each in folders for kind in kinds for path in (sources / each).glob(kind))
  parts = [each.header().encode() for each in _GENERATED]
  parts += [path.read_bytes() for path in (*paths, Path(__file__))]
  if target != CPU:  # only the CPU's is built at install, with the oldest jaxlib's headers
    parts.append(importlib.metadata.version("jaxlib").encode())
  return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def library_name(target: str = CPU, sources: Path = SOURCES) -> str:
  """It names the sources, so a library never outlives an edit."""
  return f"{target}-{platform.machine()}-{source_digest(target, sources)}.so"


def build(folder: Path, target: str = CPU, sources: Path = SOURCES) -> Path:
  """For a card it also leaves the .ptx, and a .log with each kernel's registers and spills."""
  units, linker = _cpu_commands() if target == CPU else _cuda_commands(target)
  folder.mkdir(parents=True, exist_ok=True)
  library = folder / library_name(target, sources)
  with (
    tempfile.TemporaryDirectory(dir=folder.absolute(), prefix=".") as scratch,
    concurrent.futures.ThreadPoolExecutor() as pool,
  ):
    if is_for_a_card := target not in (CPU, EMULATED, SANITISED):
      units[0] += "--keep", f"--keep-dir={scratch}"
    objects = [f"{scratch}/{i}.o" for i in range(len(units))]
    commands = ([*unit, "-c", "-o", out] for unit, out in zip(units, objects, strict=True))
    said = "".join(pool.map(functools.partial(_run, sources=sources), commands))
    if is_for_a_card:
      library.with_suffix(".log").write_text(said)
      Path(scratch, "kernels.ptx").replace(library.with_suffix(".ptx"))
    else:
      sys.stderr.write(said)
    _run([*linker, "-shared", *objects, "-o", f"{scratch}/library"], sources)
    return Path(scratch, "library").replace(library)


def gather_units() -> list[Command]:
  """The table's gather is in the CPU's library, since a process has one handler for lost pages."""
  return [["host/guarded_file.cc", "-O2"], ["host/gather.cc", "-O3"]]


def kernel_units(isas: dict[str, list[str]]) -> list[Command]:
  """The CPU's sources that need nothing of XLA, each with its flags."""
  return [
    ["host/rows.cc", "-O3"],
    ["cpu/threads.cc", "-O2"],
    ["cpu/probes.cc", "-O1"],
    ["cpu/interpreter.cc", "-O2"],
    ["cpu/portable.cc", "-O2"],
    ["cpu/isas.cc", "-O1", *(f"-DFNX_HAS_{isa}" for isa in isas)],
    *(
      [_OWN_SOURCES.get(isa, "cpu/kernels.cc"), "-O3", f"-DFNX_ISA={isa}", *flags]
      for isa, flags in isas.items()
    ),
  ]


def compile_(*arguments: str) -> str:
  """Runs the C++ compiler in the sources' folder, and returns its warnings."""
  return _run([*_compiler(), *arguments], SOURCES)


def find_nvcc() -> Path:
  """That of the `cuda` extra's wheels, or else the one on the PATH."""
  wheels = importlib.util.find_spec("nvidia")
  roots = (wheels and wheels.submodule_search_locations) or ()
  found = [*(Path(root, "cu13/bin/nvcc") for root in roots), shutil.which("nvcc")]
  for nvcc in found:
    if nvcc and Path(nvcc).exists():
      return Path(nvcc).resolve()
  raise BuildError("there is no nvcc; install fnx with its `cuda` extra")


def _cpu_commands() -> tuple[list[Command], Command]:
  offered = ISAS.get(platform.machine(), {}).items()
  isas = {isa: flags for isa, flags in offered if _is_accepted(flags)}
  units = [_handlers("cpu"), ["host/mappings.cc", "-O2"], *gather_units(), *kernel_units(isas)]
  return [[*_compiler(), *unit] for unit in units], _compiler()


def _cuda_commands(target: str) -> tuple[list[Command], Command]:
  if target in (EMULATED, SANITISED):
    plain = [*_compiler(), "-DFNX_EMULATED", "-Wno-unknown-pragmas"]
    watched = [*plain, *_SANITISER] if target == SANITISED else plain
    kernels = [*watched, "-O2", "-x", "c++", "cuda/kernels.cu"]
    return [kernels, [*plain, "-O2", "cuda/emulator.cc"], [*watched, *_handlers("cuda")]], watched
  nvcc = find_nvcc()
  # nvcc takes the compiler alone, without a launcher before it or flags after it.
  *_, host = itertools.takewhile(lambda word: not word.startswith("-"), _compiler())
  for_card = [str(nvcc), f"-arch={target}", f"-ccbin={host}"]
  # No fused multiply-add but those that are written.
  flags = ["-std=c++17", "-O3", "--fmad=false", "-Xptxas=-v"]
  kernels = [*for_card, *flags, f"-Xcompiler={','.join(_HOST_FLAGS)}", "cuda/kernels.cu"]
  return [kernels, [*_compiler(), *_handlers("cuda")]], [*for_card, f"-L{nvcc.parents[1] / 'lib'}"]


def _handlers(folder: str) -> Command:
  jaxlib = importlib.util.find_spec("jaxlib")
  if not (jaxlib and jaxlib.origin):
    raise BuildError("jaxlib, which has XLA's headers, is not installed")
  # Its headers are a system's, so that only fnx's own warnings show.
  return [f"{folder}/handlers.cc", "-O1", "-isystem", str(Path(jaxlib.origin).parent / "include")]


def _compiler() -> Command:
  return [*shlex.split(os.environ.get("CXX", "c++")), *_FLAGS, *_HOST_FLAGS]


def _run(command: Command, sources: Path) -> str:
  try:
    with tempfile.TemporaryDirectory() as generated:
      for each in _GENERATED:
        Path(generated, each.HEADER).write_text(each.header())
      command = [*command, f"-I{generated}"]
      done = subprocess.run(command, cwd=sources, capture_output=True, text=True)
  except OSError as error:
    raise BuildError(f"there is no C++ compiler named {command[0]}") from error
  if done.returncode:
    errors = (line for line in done.stderr.splitlines() if "error" in line or "fatal" in line)
    raise BuildError(next(errors, f"{command[0]} failed with status {done.returncode}"))
  return done.stderr


def _is_accepted(flags: list[str]) -> bool:
  """An older compiler lacks the newest instruction sets."""
  try:
    compile_(*flags, "-fsyntax-only", "-x", "c++", os.devnull)
  except BuildError:
    return False
  return True
