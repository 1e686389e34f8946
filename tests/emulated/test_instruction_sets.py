"""The kernels of other instruction sets and of another compiler, by their hashes."""

import concurrent.futures
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fnx.kernels import build
from fnx.ops import arithmetic
from tests.support import CPU_KERNELS_HERE

HERE = Path(__file__).parent
CROSS_COMPILER = "aarch64-linux-gnu-g++"
X86 = build.ISAS["x86_64"]


def compiled(folder, units):
  """Objects by their flags. Any warning fails."""

  def compile_unit(numbered):
    out = str(folder / f"{numbered[0]}.o")
    assert not build.compile_("-c", *numbered[1], "-o", out)
    return out

  with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
    return list(pool.map(compile_unit, enumerate(units)))


def linked(folder, isa, *objects, main="hashes_main.cc"):
  program = str(folder / isa)
  flags = f"-DTESTED={isa}", f"-I{build.SOURCES}/cpu"
  build.compile_(str(HERE / main), *flags, *objects, "-o", program)
  return program


def printed(*command):
  return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def differing(*command, finds_neon="no"):
  found = dict(line.split("\t") for line in printed(*command).splitlines())
  assert found.pop("neon is found") == finds_neon
  return arithmetic.differing(found, arithmetic.bundled().ops)


@pytest.mark.skipif(
  not (shutil.which(CROSS_COMPILER) and shutil.which("qemu-aarch64")),
  reason="needs g++-aarch64-linux-gnu and qemu-user",
)
def test_neon_agrees_under_qemu_and_is_found_only_where_there_are_dot_products(
  tmp_path, monkeypatch
):
  monkeypatch.setenv("CXX", CROSS_COMPILER)
  objects = compiled(tmp_path, build.kernel_units(build.ISAS["aarch64"]))
  neon, portable = (linked(tmp_path, isa, "-static", *objects) for isa in ("neon", "portable"))
  assert differing("qemu-aarch64", "-cpu", "neoverse-n1", neon, finds_neon="yes") == []
  assert differing("qemu-aarch64", "-cpu", "cortex-a53", portable) == []


@pytest.mark.skipif(
  not (shutil.which("clang++") and "cpu-avx2" in CPU_KERNELS_HERE), reason="needs clang and AVX2"
)
def test_clang_agrees(tmp_path, monkeypatch):
  monkeypatch.setenv("CXX", "clang++")
  best = CPU_KERNELS_HERE[0].removeprefix("cpu-")
  objects = compiled(tmp_path, build.kernel_units({best: X86[best]}))
  for isa in (best, "portable"):
    assert differing(linked(tmp_path, isa, *objects)) == []


@pytest.mark.skipif(
  not (Path("/usr/include/simde").is_dir() and "cpu-avx2" in CPU_KERNELS_HERE),
  reason="needs libsimde-dev and AVX2",
)
def test_on_simde_avx512_and_vnni_agree_amx_is_close_and_a_wrong_instruction_is_caught(tmp_path):
  def on_simde(isa, name, *changes):
    macros = [flag for flag in X86[isa] if flag.startswith("-D") and flag not in X86["avx2"]]
    source, header = ("amx.cc", "simde_amx.h") if isa == "amx" else ("kernels.cc", "simde_avx512.h")
    imitation = "-w", "-Wno-psabi", "-include", str(HERE / header)
    return [
      f"cpu/{source}",
      "-Og",
      f"-DFNX_ISA={name}",
      *imitation,
      *X86["avx2"],
      *macros,
      *changes,
    ]

  isas = ["avxvnni", "avx512vnni", *["avx512"] * ("cpu-avx512" not in CPU_KERNELS_HERE)]
  units = [[*unit, "-Og"] for unit in build.kernel_units({})]
  units += [on_simde(isa, isa) for isa in [*isas, "amx"]]
  objects = compiled(tmp_path, [*units, on_simde("avxvnni", "faulty", "-DFAULTY")])
  for isa in isas:
    assert differing(linked(tmp_path, isa, *objects)) == []
  assert "product of Q4_0 in bfloat16" in differing(linked(tmp_path, "faulty", *objects))
  errors = printed(linked(tmp_path, "amx", *objects, main="amx_main.cc")).split()
  assert float(errors[0]) < 2e-5 and float(errors[1]) < 1e-2
