"""Choosing a back end, and what is particular to the kernels. test_ops runs on all of them."""

import functools
import os
import shutil
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from fnx import FnxError, ops
from fnx.kernels import build
from fnx.ops import backend as backends
from fnx.ops.cpu import ISAS, library
from fnx.ops.cpu import backend as cpu
from fnx.system import nvidia
from fnx.weights import residence
from tests.support import (
  CPU_KERNELS_HERE,
  KERNELS_HERE,
  assert_same_bits,
)
from tests.test_ops import normal
from tests.test_quantised import BF16, FORMATS, coded


def test_the_kernels_are_the_default_wherever_there_is_a_compiler(monkeypatch):
  monkeypatch.delenv("FNX_BACKEND", raising=False)
  can_build = shutil.which(os.environ.get("CXX", "c++")) and jax.default_backend() == "cpu"
  assert ops.resolve_backend().startswith("cpu-") or not can_build
  monkeypatch.setenv("FNX_BACKEND", "xla")
  assert ops.resolve_backend() == "xla"


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for the CPU")
def test_without_a_compiler_it_uses_xla_and_says_so_unless_asked_by_name(
  monkeypatch, tmp_path, caplog
):
  monkeypatch.delenv("FNX_BACKEND", raising=False)
  monkeypatch.setenv("CXX", "no-such-compiler")
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
  monkeypatch.setattr(build, "library_name", lambda *_: "absent.so")
  for module, name in ((library, "_load"), (backends, "_best")):
    monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
  assert ops.resolve_backend() == "xla" and "no C++ compiler named no-such" in caplog.text
  with pytest.raises(FnxError, match="kernels are not built"):
    ops.resolve_backend("cpu")
  monkeypatch.setattr(library, "supports", lambda isa: isa == "portable")
  with pytest.raises(FnxError, match="cannot run cpu-avx512"):
    ops.resolve_backend("cpu-avx512")


@pytest.mark.parametrize("backend", CPU_KERNELS_HERE)
def test_the_number_of_threads_changes_no_bit(backend, request):
  request.addfinalizer(lambda: ops.set_threads(library._default_threads()))
  x, experts = normal(150, 576), np.random.default_rng(0).integers(3, size=150)
  x[::2] *= 1e-37  # products that are subnormal, which every thread must treat alike
  stacks = normal(3, 500, 576, dtype="bfloat16"), coded((3, 500, 576), *FORMATS[1]).astype(BF16)
  memory, tokens, cache = normal(1, 9, 64, 64), normal(3, 1, 20, 9, 64) / 8, normal(1, 99, 3, 64)
  gates, blocks = -np.abs(normal(1, 20, 9)), np.tile(np.arange(16), (1, 20, 1))

  def run(threads):
    ops.set_threads(threads)
    outputs = [ops.expert_matmul(x, experts, stack, backend=backend) for stack in stacks]
    outputs += ops.delta_rule(memory, *tokens, gates, -gates / 4, backend=backend)
    positions = 70 + np.arange(20)[None]
    outputs.append(
      ops.sparse_attention(tokens[0], cache, cache, blocks, positions, block=4, backend=backend)
    )
    return jax.device_get(outputs)

  alone = run(1)
  for threads in (2, 5, 3):
    for actual, expected in zip(run(threads), alone, strict=True):
      assert_same_bits(actual, expected)


@pytest.mark.parametrize("backend", KERNELS_HERE)
def test_a_kernel_works_under_vmap_and_refuses_shapes_that_do_not_match(backend):
  x, weight = normal(3, 2, 16), normal(5, 16)
  matmul = functools.partial(ops.matmul, backend=backend)
  assert_same_bits(jax.vmap(matmul, (0, None))(x, weight), matmul(x, weight))
  with pytest.raises(FnxError, match=r"shape \[6, 16\] where it needs \[6, 15\]"):
    matmul(x, weight[:, 1:])


@pytest.fixture
def with_hashes(monkeypatch):
  """Changes the hash of attention for the instruction sets that a test names."""
  changed, real = set(), library.hashes
  wrong = {"sparse attention": "0"}
  monkeypatch.setattr(library, "hashes", lambda isa: real(isa) | (wrong if isa in changed else {}))
  monkeypatch.setattr(cpu, "_fault", functools.cache(cpu._fault.__wrapped__))
  return changed


@pytest.mark.parametrize("isa", [isa for isa in ISAS if CPU_KERNELS_HERE and library.supports(isa)])
def test_each_instruction_set_gives_the_bundled_hashes(isa):
  assert library.hashes(isa) == ops.arithmetic.bundled().ops


@pytest.mark.skipif(len(CPU_KERNELS_HERE) < 2, reason="needs more than the portable kernels")
def test_kernels_with_other_hashes_are_not_used(with_hashes, caplog):
  with_hashes.update(set(ISAS) - {"portable"})
  assert ops.resolve_backend("cpu") == "cpu-portable"
  assert "part from the portable ones in the sparse attention" in caplog.text
  with pytest.raises(FnxError, match="sparse attention"):
    ops.resolve_backend(CPU_KERNELS_HERE[0])


@pytest.mark.skipif(not CPU_KERNELS_HERE, reason="needs the CPU's kernels")
def test_kernels_that_were_edited_alike_run_but_claim_no_arithmetic(with_hashes, caplog):
  with_hashes.update(ISAS)
  assert ops.find_backend("cpu").arithmetic is None
  assert ops.resolve_backend("cpu") == CPU_KERNELS_HERE[0] and "bits of their own" in caplog.text


@pytest.mark.skipif(not CPU_KERNELS_HERE, reason="needs the CPU's kernels")
def test_amx_runs_only_by_name_and_claims_no_arithmetic(monkeypatch):
  monkeypatch.setattr(library, "supports", lambda _: True)
  monkeypatch.setattr(library, "hashes", lambda _: ops.arithmetic.bundled().ops)
  monkeypatch.setattr(cpu, "_fault", cpu._fault.__wrapped__)
  assert ops.resolve_backend("cpu") == "cpu-avx512vnni"
  assert ops.find_backend("cpu-amx").arithmetic is None


def test_options_that_exactness_needs_are_never_dropped(monkeypatch):
  backend, unknown = ops.find_backend("xla"), {"xla_no_such_option": 1}
  known = {"xla_allow_excess_precision": False}
  monkeypatch.setattr(type(backend), "speed_options", lambda *_: unknown)
  monkeypatch.setattr(type(backend), "exact_options", lambda _: known)
  assert backends.compiler_options.__wrapped__(backend, False) == known
  monkeypatch.setattr(type(backend), "exact_options", lambda _: known | unknown)
  with pytest.raises(FnxError, match=r"refuses xla_no_such_option, which exact results"):
    backends.compiler_options.__wrapped__(backend, False)


@pytest.mark.parametrize(
  ("is_integrated", "claimed"),
  [(0, {"XLA_CLIENT_MEM_FRACTION": "0.95"}), (1, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})],
)
def test_memory_that_is_the_hosts_too_is_not_claimed(is_integrated, claimed, monkeypatch):
  def attribute(found, which, card):
    found._obj.value = is_integrated * (which == 18)

  driver = types.SimpleNamespace(cuInit=lambda _: 0, cuDeviceGetAttribute=attribute)
  monkeypatch.setattr(nvidia, "_driver", lambda: driver)
  monkeypatch.setattr(residence, "os", types.SimpleNamespace(environ={}))
  residence.claim_most_of_a_gpu()
  assert residence.os.environ == claimed


def test_nvcc_is_given_the_users_compiler(monkeypatch):
  monkeypatch.setenv("CXX", "ccache g++-13 -pipe")
  monkeypatch.setattr(build, "find_nvcc", lambda: Path("/cuda/bin/nvcc"))
  (kernels, _), linker = build._cuda_commands("sm_90")
  assert "-ccbin=g++-13" in kernels and "-ccbin=g++-13" in linker
