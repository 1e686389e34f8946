"""Equal programs are one program, unequal ones never are, and the store only ever saves time."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import json
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import fnx
from fnx import ops
from fnx.engine import steps
from fnx.ple import HostGather
from fnx.programs import monkeypatches, names, program, progress, store
from fnx.programs.program import Program
from fnx.system import sources
from fnx.weights import random_weights, save
from tests.support import (
  CPU_KERNELS_HERE,
  TINY,
  assert_same_bits,
  counting_compiles,
  some_tokens,
  spoil,
  tiny_engine,
  tiny_weights,
)

PROMPT = some_tokens(9)
HOT = {"max_tokens": 8, "temperature": 2.0, "stop_tokens": [], "chunk": 16, "logprobs": 0}
X = np.arange(3, dtype=np.float32)
needs_kernels = pytest.mark.skipif(not CPU_KERNELS_HERE, reason="Python callbacks are not stored")


@pytest.fixture
def folder(tmp_path, monkeypatch):
  """An empty store, and a process that remembers no program."""
  monkeypatch.setenv("FNX_PROGRAM_CACHE", str(tmp_path / "programs"))
  monkeypatch.setattr(program, "_once", lambda _, make: make())
  return tmp_path / "programs"


def compiles_to_add(term):
  def add(x):
    return x + term

  with counting_compiles() as compiled:
    assert_same_bits(fnx.jit(add)(X), X + term)
  return compiled.count("jit(add)")


@needs_kernels
def test_a_second_engine_compiles_nothing_and_reads_its_own_weights_and_table():
  first = tiny_engine().generate(PROMPT, **HOT)
  weights = random_weights(TINY, seed=1, dtype="float32")
  other = fnx.Engine(weights)
  other_table = fnx.Engine(dataclasses.replace(tiny_weights(), table=weights.table))
  with counting_compiles() as compiled:
    replies = [engine.generate(PROMPT, **HOT) for engine in (other, other_table, tiny_engine())]
  assert not compiled and other.compilations == 0 and replies[0].compile_s == 0
  assert replies[2].logprobs == first.logprobs
  assert len({tuple(reply.logprobs) for reply in replies}) == 3


@needs_kernels
def test_a_second_process_traces_and_compiles_nothing(tmp_path):
  save(tiny_weights(), tmp_path / "model")
  expected = fnx.load(tmp_path / "model").generate(PROMPT, **HOT).tokens
  script = f"""
import jax, fnx
events = []
jax.monitoring.register_event_duration_secs_listener(
  lambda *_, fun_name="", **__: events.append(fun_name)
)
tokens = fnx.load("model").generate({PROMPT.tolist()}, **{HOT}).tokens
steps = "start", "prefill", "sampling", "round"
print([tokens, [name for name in events if any(step in name for step in steps)]])
"""
  printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
  assert json.loads(printed.replace("'", '"')) == [expected, []]


def test_a_step_of_ones_own_is_stored_by_what_it_computes(folder):
  assert [compiles_to_add(term) for term in (1, 1, 2, 1)] == [1, 0, 1, 0]


@needs_kernels
def test_a_stored_step_reads_the_table_of_the_gather_that_it_is_given():
  tables = tiny_weights().table, random_weights(TINY, seed=1).table

  def rows(gather):
    return fnx.jit(gather)(PROMPT[None], np.array([5], np.int32))[0]

  gathers = [HostGather(table) for table in tables]
  first, second = map(rows, gathers)
  assert not np.array_equal(first, second)
  assert gathers[0].counters[0].ngram_rows == gathers[1].counters[0].ngram_rows > 0
  with counting_compiles() as compiled:
    assert_same_bits(rows(gathers[0]), first)
    assert_same_bits(rows(gathers[1]), second)
  assert not compiled


def test_steps_that_differ_only_in_a_constant_or_in_what_they_ignore_are_not_confused():
  for constant in (jnp.arange(5000.0), jnp.arange(5000.0).at[2500].set(0)):
    assert fnx.jit(lambda i, constant=constant: constant[i])(np.int32(2500)) == constant[2500]
  assert_same_bits(fnx.jit(lambda x, _: -x)(X, X + 1), -X)
  assert_same_bits(fnx.jit(lambda _, x: -x)(X, X + 1), -X - 1)


def test_steps_that_differ_only_in_a_python_callback_are_not_confused():
  def calling(function):
    return fnx.jit(lambda x: jax.pure_callback(function, x, x))(X)

  assert_same_bits(calling(np.negative), -X)
  assert_same_bits(calling(np.square), X * X)


@pytest.mark.parametrize("damage", ["a bit", "a page", "a cut", "a lost file"])
def test_a_damaged_program_is_compiled_again_and_mended(folder, damage):
  compiles_to_add(1)
  (path,) = folder.iterdir()
  spoil(path, damage)
  assert [compiles_to_add(1), compiles_to_add(1)] == [1, 0]


def test_a_program_under_anothers_name_is_not_run(folder):
  compiles_to_add(1)
  (one,) = folder.iterdir()
  compiles_to_add(2)
  (two,) = set(folder.iterdir()) - {one}
  two.write_bytes(one.read_bytes())
  assert compiles_to_add(2) == 1


def test_a_store_that_cannot_be_written_only_costs_the_compile(folder):
  folder.write_text("a file is in the way")
  assert [compiles_to_add(1), compiles_to_add(1)] == [1, 1]
  assert folder.read_text() == "a file is in the way"


def test_past_its_limit_the_store_drops_what_was_used_longest_ago_and_only_its_own(
  folder, monkeypatch
):
  monkeypatch.setattr(store, "LIMIT", 3500)
  for age, name in enumerate("abc"):
    store.write(name, bytes(1000))
    os.utime(folder / f"{name}.program", (age, age))
  (folder / "notes.txt").write_bytes(bytes(9000))
  assert store.read("a")
  store.write("d", bytes(1000))
  assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d", "notes"]


def test_writers_and_readers_at_once_see_a_whole_program_or_none(folder, monkeypatch):
  monkeypatch.setattr(store, "LIMIT", 250_000)

  def write_and_read(number):
    store.write(str(number % 4), bytes([number % 4]) * 100_000)
    return [store.read(str(name)) for name in range(4)]

  with concurrent.futures.ThreadPoolExecutor(4) as pool:
    seen = list(pool.map(write_and_read, range(100)))
  assert any(map(any, seen))
  assert all(found[name] in (None, bytes([name]) * 100_000) for found in seen for name in range(4))
  assert len(list(folder.iterdir())) <= 2


@pytest.mark.parametrize("choice", ["JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"])
def test_a_users_own_cache_or_none_is_respected(folder, tmp_path, choice):
  own = tmp_path / "own"
  has_own = choice == "JAX_COMPILATION_CACHE_DIR"
  script = """
import jax, numpy as np
before = dict(jax.config.values)
import fnx
assert fnx.jit(lambda x: x + 1)(np.ones(1)) == 2 and before.items() <= jax.config.values.items()
"""
  environment = {choice: str(own) if has_own else "false"}
  environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
  subprocess.run([sys.executable, "-c", script], env=os.environ | environment, check=True)
  assert not folder.exists() and bool(list(own.glob("*"))) == has_own


def name_of_a_step(model=None):
  return names.before_tracing(steps.prefill_step, model or tiny_engine().model)


def test_every_setting_of_a_model_is_in_its_programs_name():
  model = tiny_engine().model
  others = [
    model.clone(exact=False),
    model.clone(backend="xla" if model.backend != "xla" else "cpu"),
    model.clone(dtype=np.dtype("bfloat16")),
    model.clone(config=dataclasses.replace(TINY, rms_norm_eps=1e-5)),
  ]
  found = [name_of_a_step(each) for each in (model, *others)]
  with jax.default_matmul_precision("bfloat16"):
    found.append(name_of_a_step())
  assert all(found) and len(set(found)) == len(found)
  assert name_of_a_step(model.clone()) == found[0]


@contextlib.contextmanager
def patched(owner, name):
  with pytest.MonkeyPatch.context() as patch:
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **options: original(*args, **options))
    yield


@pytest.mark.parametrize(
  "change",
  [
    lambda: patched(ops, "matmul"),
    lambda: patched(fnx.model.FlashNext, "apply"),
    lambda: patched(jax.nn, "silu"),
    lambda: nn.intercept_methods(lambda call, args, options, _: call(*args, **options)),
  ],
  ids=["an op", "an inherited method", "a function of JAX", "an interceptor"],
)
def test_patched_code_is_traced_to_see_what_it_does(change):
  stock = name_of_a_step()
  with change():
    assert name_of_a_step() is None
  assert name_of_a_step() == stock


def test_a_part_is_traced_to_see_what_it_does():
  parts = fnx.Parts(taps={"layers.0.*": lambda x, site: x})
  assert name_of_a_step(tiny_engine().model.clone(parts=parts)) is None


def test_a_function_that_reads_a_variable_never_gets_a_stale_program():
  term = [1]

  def add(x):
    return x + term[0]

  for term[0] in (1, 2):
    assert_same_bits(Program("add", add, [X], {})(X), X + term[0])


def test_edited_sources_are_traced_until_someone_vouches_for_them(monkeypatch, tmp_path):
  monkeypatch.delenv("FNX_TRUST_EDITS")
  monkeypatch.setattr(sources, "_VOUCHED", tmp_path / "vouched")
  for vouched, is_named in (("0" * 64, False), (sources.digest(), True)):
    sources._VOUCHED.write_text(vouched)
    assert bool(monkeypatches.as_imported.__wrapped__()[1]) == is_named
  monkeypatch.setattr(sources, "digest", lambda: "saved during the import")
  assert not sources.are_vouched_for()


def test_tracing_an_engine_runs_no_file_of_fnx_that_is_not_watched():
  files = set()
  engine = fnx.Engine(tiny_weights())
  lowered = program._Recipe.lowered

  def watched(recipe, label):
    gc.disable()  # it would run other objects' finalisers
    sys.setprofile(lambda frame, *_: files.add(frame.f_globals.get("__name__", "")))
    try:
      return lowered(recipe, label)
    finally:
      sys.setprofile(None)
      gc.enable()

  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(program._Recipe, "lowered", watched)  # which also makes it trace
    engine.generate(PROMPT, **HOT)
  unwatched = {name for name in files if name.startswith("fnx.")} - set(sources.MODULES)
  assert unwatched <= {"fnx.errors", "fnx.validation.arguments"}  # these only refuse
  assert "fnx.model.attention" in files


def test_a_long_compile_shows_a_clock_and_a_short_one_does_not(monkeypatch, capsys):
  with progress.compiling("a short step", True):
    jnp.zeros(())
  assert not capsys.readouterr().err
  monkeypatch.setattr(progress, "_QUIET_S", 0)
  with progress.compiling("a long step", True):
    time.sleep(0.05)
  assert "compiling a long step: 00:00" in capsys.readouterr().err
