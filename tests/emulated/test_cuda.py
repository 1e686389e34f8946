"""The CUDA kernels on the emulator: in a whole model, under AddressSanitizer, and with faults."""

import copy
import functools
import json
import os
import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import fnx
from fnx import ops
from fnx.cli import main
from fnx.diagnostics import check_contract, check_reference
from fnx.engine.programs import Programs
from fnx.kernels import build
from fnx.ops import arithmetic, probes
from fnx.ops import backend as backends
from fnx.ops.cuda import backend as cuda
from fnx.ops.cuda import first_contact
from fnx.ops.cuda.launches import launch
from fnx.system import nvidia
from fnx.weights import Checkpoint, convert, read
from tests.support import (
  BACKENDS_HERE,
  Stepper,
  assert_same_bits,
  assert_same_state,
  some_tokens,
  stepper,
  tiny_weights,
)
from tests.test_gradients import TOKENS, assert_close, gradients

pytestmark = pytest.mark.skipif("cuda-emulated" not in BACKENDS_HERE, reason="needs the emulator")

CARD = types.SimpleNamespace(
  compute_capability="9.0",
  device_kind="Mock card",
  local_hardware_id=jax.local_devices()[0].local_hardware_id,
)
RACE = "tokenwise.h", "      __syncthreads();\n", "      if (!i) __syncthreads();\n"
OVERRUN = (
  "streams.h",
  "if (token >= tokens) return;",
  "if (block.item() > Index(tokens) * width) return;",
)
WRONG_SUM = "streams.h", "(shared.squares, width,", "(shared.squares, width + 1,"
EARLY_FREE = "handlers.cc", "    written_[stream_].push_back(std::move(of));\n", ""
TWICE = """
import sys, pathlib, numpy as np
from fnx import ops
from fnx.ops.cuda.backend import Cuda
x = np.ones((1, 1, 2, 30), np.float32)
backend = Cuda("sanitised", pathlib.Path(sys.argv[1]))
for _ in range(2):
  {call}.block_until_ready()
"""


@pytest.fixture(scope="module")
def faulty_sources(tmp_path_factory):
  sources = shutil.copytree(build.SOURCES, tmp_path_factory.mktemp("faulty") / "kernels")
  for name, right, wrong in (RACE, OVERRUN, WRONG_SUM, EARLY_FREE):
    text = (sources / "cuda" / name).read_text()
    assert text.count(right) == 1
    (sources / "cuda" / name).write_text(text.replace(right, wrong))
  return sources


def under_sanitiser(*arguments, **environment):
  compiler = os.environ.get("CXX", "c++").split()
  # The sanitiser must find the C++ library when it starts, and Python would load it later.
  libraries = [
    subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
    for name in ("libasan.so", "libstdc++.so")
  ]
  if not os.path.isabs(libraries[0]):
    pytest.skip("needs GCC's AddressSanitizer")
  # Without a stack for each allocation, Python and XLA run at nearly their usual speed.
  options = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16"
  environment |= {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options}
  command = [sys.executable, *arguments]
  return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_logits_under_grad_are_decodings_and_the_gradients_are_right():
  found, logits = gradients("float32", "cuda-emulated")
  assert_same_bits(logits, stepper("float32", "cuda-emulated").serial(TOKENS[:-1])[0])
  assert_close(found, gradients("float32", "auto")[0], 1e-3)


def test_the_ops_pass_under_the_sanitiser_with_the_lanes_in_reverse():
  suite = [
    f"tests/test_{name}.py" for name in ("ops", "products", "tokenwise", "joining", "expert_cache")
  ]
  done = under_sanitiser("-m", "pytest", "-qx", *suite, "-k", "cuda", FNX_EMULATED_ORDER="reversed")
  assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_a_planted_overrun_is_caught(faulty_sources):
  script = TWICE.format(call="ops.gated_mean(x, x, backend=backend)")
  done = under_sanitiser("-c", script, str(faulty_sources))
  assert done.returncode and "heap-buffer-overflow" in done.stderr and "GatedMean" in done.stderr


def test_a_source_that_is_freed_before_its_copy_has_ended_is_caught(faulty_sources):
  script = TWICE.format(call="ops.tokenwise(abs, x, backend=backend)")
  done = under_sanitiser("-c", script, str(faulty_sources))
  assert done.returncode and "heap-use-after-free" in done.stderr and "wait_for" in done.stderr


def test_a_planted_race_is_caught_in_reverse_order(faulty_sources, monkeypatch):
  x = np.ones((1, 1, 200), np.float32)

  def is_right(sources):
    backend = cuda.Cuda(build.EMULATED, sources)
    return (np.asarray(ops.tokenwise(lambda x: x / x.sum(), x, backend=backend)) == x / 200).all()

  assert is_right(faulty_sources)  # forwards, the lane that writes happens to run first
  monkeypatch.setenv("FNX_EMULATED_ORDER", "reversed")
  assert not is_right(faulty_sources) and is_right(build.SOURCES)


def test_first_contact_keeps_only_a_pass_and_only_for_that_driver(monkeypatch, tmp_path):
  backend, runs = ops.find_backend("cuda-emulated"), []
  lines = ["room", *map(json.dumps, arithmetic.bundled().calls.items())]
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

  def contact(printed):
    done = subprocess.CompletedProcess([], 0, "\n".join(printed), "an illegal address")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: runs.append(1) or done)
    first_contact.require_hashes(backend, CARD)

  with pytest.raises(fnx.FnxError, match=r"fail to run \(an illegal address\) in the log-prob"):
    contact(lines[:-1])
  contact(lines)
  contact(lines[:-1])
  assert len(runs) == 2
  monkeypatch.setattr(nvidia, "driver_version", lambda: 99)
  # With no room for a second process, this one runs the probes.
  monkeypatch.setattr(probes, "hashes", lambda _: iter([("draw", "0")]))
  with pytest.raises(fnx.FnxError, match="on the Mock card"):
    contact([])
  assert len(runs) == 3


def test_an_argument_that_a_kernel_lacks_or_needs_is_named():
  library = ops.find_backend("cuda-emulated").library
  with pytest.raises(TypeError, match=r"LogProbabilities .* differ in \['count', 'total'\]"):
    launch(library, "LogProbabilities", 1, logits=None, ids=None, out=None, size=1, total=1)


def test_a_card_on_which_a_kernel_is_wrong_gets_xla_unless_cuda_was_asked_for(
  faulty_sources, monkeypatch, caplog
):
  faulty = cuda.Cuda(build.EMULATED, faulty_sources)
  card = copy.copy(CARD)
  monkeypatch.delenv("FNX_BACKEND", raising=False)
  monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
  monkeypatch.setattr(jax, "local_devices", lambda: [card])
  monkeypatch.setattr(cuda, "_for_card", cuda._for_card.__wrapped__)
  monkeypatch.setattr(type(faulty.library), "load_onto", lambda *_: None)
  monkeypatch.setattr(cuda, "Cuda", lambda target: {"sm_90": faulty}[target])
  monkeypatch.setattr(backends, "_best", functools.cache(backends._best.__wrapped__))
  found = first_contact._hashes(faulty, card)  # once, since it takes a while
  monkeypatch.setattr(first_contact, "_hashes", lambda *_: found)
  assert ops.resolve_backend() == "xla"
  assert "kernels give other bits in the functions of a token" in caplog.text
  with pytest.raises(fnx.FnxError, match="give other bits"):
    ops.resolve_backend("cuda")
  card.compute_capability = "7.5"
  with pytest.raises(fnx.FnxError, match="need sm_80 or later"):
    ops.resolve_backend("cuda")


def test_a_model_of_whole_tiles_in_4_bits_gives_the_cpus_logits_and_state(tmp_path):
  main(["init", "--preset=tiny", f"--out={tmp_path}/a"])
  convert(Checkpoint(tmp_path / "a"), tmp_path / "b", layout="orbax", bits=4, group_size=32)
  run = Stepper(read(tmp_path / "b"), backend="cuda-emulated")
  tokens = some_tokens(40)
  serial, states = Stepper(read(tmp_path / "b"), backend="cpu").serial(tokens)
  logits, state = run.feed(run.start(), tokens)
  assert_same_bits(logits[0], serial)
  assert_same_state(state, states[-1])


def test_the_contract_holds_on_odd_shapes():
  outcomes = [*check_contract(tiny_weights("bfloat16"), "cuda-emulated")]
  outcomes += [check_reference(tiny_weights("float32"), x) for x in ("cuda-emulated", "xla")]
  assert len(outcomes) == 10 and not [each for each in outcomes if not each.passed]


def test_the_next_round_is_queued_before_tokens_are_read_and_nothing_else_changes(monkeypatch):
  engine = fnx.Engine(tiny_weights(), backend="cuda-emulated", prefix_budget=2**30)
  prompt, events, queue_round = some_tokens(9), [], Programs.rounds
  monkeypatch.setattr(
    Programs, "rounds", lambda *args: events.append("round") or queue_round(*args)
  )

  def generate(**settings):
    engine.prefixes.clear()
    return engine.generate(prompt, 8, 0, 2.0, **{"stop_tokens": []} | settings)

  expected = generate(on_tokens=lambda _: events.append("read"))
  assert events == ["read", "round", *["round", "read"] * 6, "read"]
  # Other work between two rounds does not disturb the one that is queued, or its counters.
  disturbed = generate(on_tokens=lambda _: engine.score(prompt))
  assert (disturbed.tokens, disturbed.ngram_rows) == (expected.tokens, expected.ngram_rows)

  end = expected.tokens.index(expected.tokens[3]) + 1
  assert generate(stop_tokens=[expected.tokens[3]]).tokens == expected.tokens[:end]
  resumed = engine.generate([*prompt, *expected.tokens[:end]], 2, 0, 2.0, stop_tokens=[])
  assert resumed.tokens == expected.tokens[end : end + 2]
  assert resumed.cached_tokens == len(prompt) + end - 1

  # The device has run on past a request that its own callback cancels, so that state is not saved.
  engine.prefixes.clear()
  ticket = engine.batch(1, drafter=None).submit(
    prompt,
    8,
    0,
    2.0,
    stop_tokens=[],
    on_tokens=lambda _: len(ticket.tokens) == 3 and ticket.cancel(),
  )
  assert ticket.result().tokens == expected.tokens[:3]
  again = engine.generate([*prompt, *expected.tokens[:3]], 2, 0, 2.0, stop_tokens=[])
  assert again.tokens == expected.tokens[3:5]
