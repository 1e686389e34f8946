"""The kernels of instruction sets that this machine may lack, by their start-up check."""

import concurrent.futures
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fnx.kernels import build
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


def linked(folder, isa, *objects):
  program = str(folder / isa)
  main = str(HERE / "agreement_main.cc"), f"-DTESTED={isa}", f"-I{build.SOURCES}/cpu"
  build.compile_(*main, *objects, "-o", program)
  return program


def printed(*command):
  return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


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
  assert printed("qemu-aarch64", "-cpu", "neoverse-n1", neon) == "agrees; neon is found"
  assert printed("qemu-aarch64", "-cpu", "cortex-a53", portable) == "agrees; neon is not found"


@pytest.mark.skipif(
  not (Path("/usr/include/simde").is_dir() and "cpu-avx2" in CPU_KERNELS_HERE),
  reason="needs libsimde-dev and AVX2",
)
def test_avx512_vnni_and_amx_agree_on_simde_and_a_wrong_instruction_is_caught(tmp_path):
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
  for isa in [*isas, "amx_kernels()"]:
    assert printed(linked(tmp_path, isa, *objects)).startswith("agrees"), isa
  assert printed(linked(tmp_path, "faulty", *objects)).startswith("integer products")
