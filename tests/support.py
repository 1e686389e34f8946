"""The tiny model of the suite. Compiling dominates the run time, so programs are shared."""

import contextlib
import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import fnx
from fnx import ops
from fnx.config import Config, Rope
from fnx.model import FlashNext, commit, forward, initial_state
from fnx.model.state import AttentionState
from fnx.ple import HostGather
from fnx.weights import random_weights

FIXTURES = Path(__file__).parent / "fixtures"
SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference packs")


def _runs_here(backend):
  try:
    return bool(ops.resolve_backend(backend))
  except fnx.FnxError:
    return False


BACKENDS_HERE = [name for name in ops.BACKENDS if name not in ("auto", "cpu") and _runs_here(name)]
KERNELS_HERE = [name for name in BACKENDS_HERE if name != "xla"]
# Those with fnx's arithmetic, the best first.
SAME_BITS_HERE = [name for name in KERNELS_HERE if name != "cpu-amx"]
CPU_KERNELS_HERE = [name for name in SAME_BITS_HERE if name.startswith("cpu")]
# XLA's optimiser could change the bits of XLA's own ops, but not those of a kernel.
XLA = pytest.param("xla", marks=pytest.mark.optimised)
every_backend = pytest.mark.parametrize("backend", [XLA, *KERNELS_HERE])
# The inexact forms, and the exact ones of each back end.
every_form = pytest.mark.parametrize(
  "form",
  [
    {"backend": ops.find_backend("xla", exact=False)},
    pytest.param({"backend": "xla"}, marks=XLA.marks),
    *({"backend": name} for name in KERNELS_HERE),
  ],
  ids=lambda form: form["backend"] if isinstance(form["backend"], str) else "inexact",
)
both_dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])

# Blocks of 4 keys and a budget of 2 blocks, so selection starts at the twelfth token.
TINY = Config(
  vocab_size=67,
  hidden_size=26,
  layer_types=("linear_attention", "full_attention"),
  eos_token_id=5,
  max_position_embeddings=300,
  hc_count=3,
  hc_lowrank=7,
  linear_num_key_heads=2,
  linear_num_value_heads=6,
  linear_key_head_dim=9,
  linear_value_head_dim=11,
  output_gate_type="sigmoid",
  num_attention_heads=6,
  num_key_value_heads=2,
  head_dim=20,
  rope_parameters=Rope(rope_theta=5000, partial_rotary_factor=0.3),
  indexer_n_heads=3,
  indexer_head_dim=10,
  indexer_budget=8,
  indexer_compress_ratio=4,
  num_experts=5,
  num_experts_per_tok=2,
  moe_intermediate_size=13,
  shared_expert_intermediate_size=17,
  ple_layer_ids=(1,),
  ple_embed_dim=18,
  heads_per_ngram=3,
  ngram_vocab_size_base=31,
  make_ngram_vocab_size_divisible_by=7,
  split_ngram_parts=3,
  mtp_num_hidden_layers=1,
)


def tiny(**changes):
  return dataclasses.replace(TINY, **changes)


def some_tokens(count, seed=0):
  return np.random.default_rng(seed).integers(TINY.vocab_size, size=count, dtype=np.int32)


@functools.cache
def tiny_weights(dtype="float32"):
  """With no row cache, so that a request's counters do not depend on the tests before it."""
  weights = random_weights(TINY, dtype=dtype)
  return dataclasses.replace(weights, table=weights.table.with_options(cache_bytes=0))


@functools.cache
def tiny_engine(dtype="float32"):
  return fnx.Engine(tiny_weights(dtype))


class Stepper:
  """`forward` then `commit` under a plain `jax.jit`, as a researcher would write them."""

  def __init__(self, weights, exact=True, backend="auto"):
    self.weights, self.gather = weights, HostGather(weights.table)
    self.model = FlashNext(weights.config, weights.dtype, exact, backend)

    @jax.jit
    def step(params, state, tokens, kept, images):
      logits, trail = forward(self.model, params, state, tokens, self.gather, images=images)
      return logits, commit(state, trail, kept)

    self._step = step

  def start(self, batch=1, capacity=64):
    return initial_state(self.model, batch, capacity)

  def feed(self, state, tokens, kept=None, images=None):
    tokens = np.atleast_2d(tokens)
    kept = np.broadcast_to(tokens.shape[1] if kept is None else kept, len(tokens)).astype(np.int32)
    return self._step(self.weights.params, state, tokens, kept, images)

  def serial(self, tokens):
    """Logits [T, V], and the state after 0, 1, ... T tokens."""
    logits, states = [], [self.start()]
    for token in tokens:
      row, state = self.feed(states[-1], np.int32(token))
      logits.append(row[0, 0])
      states.append(state)
    return np.array(logits), states


@functools.cache
def stepper(dtype, backend):
  return Stepper(tiny_weights(dtype), backend=backend)


@contextlib.contextmanager
def counting_compiles():
  """Yields the names of the programs that XLA compiles meanwhile."""
  names = []

  def note(event, _, fun_name="", **__):
    if event.endswith("backend_compile_duration"):
      names.append(fun_name)

  jax.monitoring.register_event_duration_secs_listener(note)
  try:
    yield names
  finally:
    jax.monitoring.unregister_event_duration_listener(note)


def live_parts(state, row=0, block=TINY.indexer_compress_ratio):
  """One batch row's arrays by name, the caches cut to its length."""
  state = jax.tree.map(lambda x: np.asarray(x)[row], state)
  length = int(state.length)

  def cut(part):
    if not isinstance(part, AttentionState):
      return part
    pooled = part.pooled[: length // block]
    return part.replace(keys=part.keys[:length], values=part.values[:length], pooled=pooled)

  state = jax.tree.map(cut, state, is_leaf=lambda part: isinstance(part, AttentionState))
  return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def assert_same_bits(actual, expected, label=""):
  actual, expected = np.asarray(actual), np.asarray(expected)
  assert np.isfinite(ops.read_cache(expected)).all(), f"{label} is not finite"
  np.testing.assert_array_equal(actual, expected, err_msg=label, strict=True)
  assert actual.tobytes() == expected.tobytes(), f"{label} differs in the sign of a zero"


def assert_same_state(actual, expected, row=0):
  actual, expected = live_parts(actual, row), live_parts(expected)
  assert actual.keys() == expected.keys()
  for name in expected:
    assert_same_bits(actual[name], expected[name], name)


def largest_data_file(folder):
  """Of an Orbax folder."""
  return max(folder.rglob("d/*"), key=lambda path: path.stat().st_size)


def spoil(path, damage):
  data = bytearray(path.read_bytes())
  middle = len(data) // 2
  if damage == "a bit":
    data[middle] ^= 0x40
  elif damage == "a page":
    data[middle : middle + 4096] = bytes(len(data[middle : middle + 4096]))
  path.write_bytes(data[:middle] if damage == "a cut" else data)
  if damage == "a lost file":
    path.unlink()
