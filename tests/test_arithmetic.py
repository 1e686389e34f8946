"""The kernels against docs/arithmetic.md in NumPy, bit for bit, and against the true functions."""

import functools
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

import fnx
from fnx import ops
from fnx.kernels.formats.gguf_types import TYPES
from fnx.ops.cpu import library
from fnx.ple.hashing import with_blank_history
from tests.support import (
  CPU_KERNELS_HERE,
  SAME_BITS_HERE,
  assert_same_bits,
  both_dtypes,
  some_tokens,
  tiny_engine,
)
from tests.test_ops import normal
from tests.test_products import PACKED, stack_in
from tests.test_quantised import BF16
from tests.twin import model, numbers
from tests.twin import ops as twin

pytestmark = [
  pytest.mark.skipif(not CPU_KERNELS_HERE, reason="needs the CPU's kernels"),
  pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered"),
]
# Each function in JAX, its true value, the largest input to try, and its largest error in ulps.
FUNCTIONS = {
  "exp": (lax.exp, np.exp, 87, 1),
  "sigmoid": (lax.logistic, scipy.special.expit, 87, 3),
  "log": (lax.log, np.log, 3e38, 1),
  "log1p": (lax.log1p, np.log1p, 3e38, 1.5),
  "tanh": (lax.tanh, np.tanh, 50, 1.5),
  "erf": (lax.erf, scipy.special.erf, 50, 3),
  "erfc": (lax.erfc, scipy.special.erfc, 9, 6),
  "sin": (lax.sin, np.sin, 3e38, 1),
  "cos": (lax.cos, np.cos, 3e38, 1),
}


def on_each(run, backends=SAME_BITS_HERE):
  """In one program, which compiles sooner than several."""
  return jax.device_get(jax.jit(lambda: [run(backend) for backend in backends])())


def assert_all_give(expected, run):
  for backend, found in zip(SAME_BITS_HERE, on_each(run), strict=True):
    assert_same_bits(found, expected, backend)


def mapped(fn, *arrays):
  return lambda backend: ops.tokenwise(fn, *(x[None, None] for x in arrays), backend=backend)[0, 0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_accurate_and_has_the_twins_bits(name):
  in_jax, true, largest, ulps = FUNCTIONS[name]
  sizes = np.float32(
    [*np.geomspace(1e-42, largest, 3000), *np.linspace(1e-3, min(largest, 20), 3000)]
  )
  x = (
    sizes if name == "log" else np.append(sizes, -sizes[sizes < (1 if name == "log1p" else np.inf)])
  )
  found = getattr(numbers, name)(x)
  expected = true(x.astype(float))
  assert (np.abs(found - expected) / np.spacing(np.float32(np.abs(expected)))).max() < ulps
  assert_all_give(found, mapped(in_jax, x))


def test_the_functions_have_the_usual_special_values_and_powers_are_rounded_correctly():
  special = np.float32([0, -0.0, 1, -1, 2, -2, 0.5, -3, np.inf, -np.inf, np.nan, 3e38, -3e38])
  x, y = (
    np.append(a, b) for a, b in zip(np.meshgrid(special, special), 9 * normal(2, 999), strict=True)
  )
  with np.errstate(all="ignore"):
    for found in on_each(mapped(lax.pow, x, y)):
      np.testing.assert_array_equal(found, np.float32(x.astype(float) ** y))
    for name, (in_jax, true, *_) in FUNCTIONS.items():
      (found,) = on_each(mapped(in_jax, special), CPU_KERNELS_HERE[:1])
      np.testing.assert_allclose(found, np.float32(true(special.astype(float))), 1e-6, err_msg=name)


def test_a_fused_multiply_add_rounds_once_where_two_roundings_meet_a_false_tie():
  a, b, c = np.float32(
    [[1 + 2**-23, 2**-75 + 2**-98], [1 - 2**-23, 2**-75 - 2**-98], [2**24 + 2, 0]]
  )
  c[1] = 2**-127 + 2**-149
  assert (np.float32(a.astype(float) * b + c) != c).all()
  assert_same_bits(numbers.fma(a, b, c), c)
  assert_all_give(c, mapped(ops.fused_multiply_add, a, b, c))


@pytest.mark.parametrize("name", [*TYPES, *PACKED, "mxfp4"])
def test_a_product_has_the_twins_bits_in_every_format(name):
  weight, x = stack_in(name)[1], normal(768) * np.geomspace(1e-3, 9, 768, dtype=np.float32)
  values, format_ = np.asarray(weight), weight.format
  codes, scales, biases = weight.fields()
  rounded = numbers.interleaved(values, numbers.bfloat16(x))
  if name not in ("fp8", "g24"):
    levels = format_.table[codes]
    if name == "IQ1_S":  # whose fields count in eighths, and have the bias among the levels
      biases = (levels - 8 * np.round(levels / 8))[:, ::32] * scales
      levels, scales = np.round(levels / 8), 8 * scales
    doubling = 2 if format_.levels == "fp4" else 1
    scales = np.float32(scales) * (
      (1 if weight.row_scales is None else weight.row_scales) / doubling
    )
    factors = scales, np.zeros_like(scales) if biases is None else np.float32(biases)
    spans = (each.repeat(max(format_.group // 32, 1), 1) for each in factors)
    rounded = twin.integer_product(np.int64(doubling * levels), *spans, x)

  def both(backend):
    kinds = (weight.astype(dtype) for dtype in (np.float32, BF16))
    return jnp.stack([ops.matmul(x, each, backend=backend) for each in kinds])

  assert_all_give(np.stack([numbers.interleaved(values, x), rounded]), both)


@pytest.mark.parametrize("name", ["Q8_0", "IQ4_NL", "Q4_K"])
def test_a_token_has_its_own_bits_among_any_few_others(name):
  """Each count up to 8 may have a loop of its own."""
  weight, x = stack_in(name)[1].astype(BF16), normal(9, 768)
  products = jax.jit(lambda x: [ops.matmul(x[:count], weight) for count in range(1, 10)])(x)
  for some in products:
    assert_same_bits(some, np.asarray(products[-1])[: len(some)])


def test_subnormals_are_kept():
  x, weight = normal(1500) * np.float32(1e-38), normal(5, 1500) / 1000
  expected = numbers.interleaved(weight, x)
  assert 0 < np.abs(expected).max() < np.finfo(np.float32).tiny
  assert_all_give(expected, lambda backend: ops.matmul(x, weight, backend=backend))
  assert_same_bits(
    jax.jit(lambda x: ops.cache.as_cached(x, np.uint16))(x), x.astype(BF16).view("u2")
  )


def test_the_delta_rule_has_the_twins_bits_past_a_run_of_keys():
  memory, values = normal(1, 2, 70, 19), normal(1, 5, 2, 19)
  tokens = *normal(2, 1, 5, 2, 70) / 9, values, -np.abs(normal(1, 5, 2)), normal(1, 5, 2, seed=1)
  tokens[3][0, 2, 1] = -65
  held, outputs = memory[0].swapaxes(0, 1), []
  for t in range(5):
    held, output = twin.delta_rule(held, *(x[0, t] for x in tokens))
    outputs.append(output)
  assert_all_give(outputs, lambda backend: ops.delta_rule(memory, *tokens, backend=backend)[0][0])


def test_attention_has_the_twins_bits_over_several_splits():
  queries, keys, values = 2 * normal(3, 150, 2, 40)
  scores = numbers.interleaved(queries[-1], keys) * twin.scale_for(40)
  arrays = (
    queries[None, -1:],
    keys[None],
    values[None],
    np.arange(40)[None, None],
    np.array([[149]]),
  )
  assert_all_give(
    twin.attention(scores, values),
    lambda backend: ops.sparse_attention(*arrays, block=4, backend=backend)[0, 0],
  )
  scores = numbers.chain((queries[0] * twin.scale_for(40)).T[..., None], keys.T).T
  dense = functools.partial(ops.dense_attention, queries, keys, values, 150, may_round=True)
  assert_all_give(twin.attention(scores, values), lambda backend: dense(backend=backend)[0])


def test_the_towers_product_has_the_twins_bits():
  x, weight, bias = normal(1100), normal(70, 1100), normal(70)
  expected = twin.biased_product(weight, bias, x)
  assert_all_give(expected, lambda backend: ops.biased_product(x, weight, bias, backend=backend))


def test_sums_in_a_function_have_the_twins_bits():
  x, y = normal(2, 70, 70)
  across = numbers.interleaved(x), numbers.interleaved(x, y[0])
  down = numbers.in_runs(x, 1, 32), numbers.in_runs(x, y[0, :, None], 32)
  sums = mapped(lambda x, y: jnp.stack([x.sum(1), x @ y, x.sum(0), y @ x]), x, y[0])
  assert_all_give([*across, *down], sums)


def test_log_probabilities_have_the_twins_bits_and_are_accurate():
  logits = 4 * normal(30_000)
  expected = twin.log_probabilities(logits)
  np.testing.assert_allclose(expected, scipy.special.log_softmax(logits.astype(float)), 2e-7, 2e-7)
  arrays = logits[None, None], np.arange(len(logits))[None, None]
  assert_all_give(expected, lambda x: ops.log_probabilities(*arrays, backend=x)[0, 0])


@both_dtypes
def test_the_whole_model_has_the_twins_logits(dtype):
  engine, tokens = tiny_engine(dtype), some_tokens(21)
  if engine.arithmetic is None:
    pytest.skip("the default back end has bits of its own")
  weights = engine.weights
  rows = weights.table.gather(with_blank_history(weights.config, tokens))
  plain = model.Model(weights.config, weights.tensors(), dtype == "bfloat16")
  assert_same_bits(engine.score(tokens), list(map(plain.step, tokens, rows)))


def test_the_kernels_call_nothing_of_libm():
  listed = subprocess.run(["nm", "-Du", library.loaded()._name], capture_output=True, text=True)
  if listed.returncode:
    pytest.skip("needs GNU's nm")
  called = {line.split()[-1].split("@")[0].removesuffix("f") for line in listed.stdout.splitlines()}
  assert "memcpy" in called
  assert not called & {"exp", "exp2", "log", "log1p", "sin", "cos", "sincos", "pow", "tanh", "fma"}


def test_results_name_their_back_end_and_its_arithmetic():
  for engine in (tiny_engine(), fnx.Engine(tiny_engine().weights, backend="cpu-portable")):
    for result in (engine.generate([1, 2], 1, 0), *engine.logprobs([[1, 2]])):
      assert (result.backend, result.arithmetic) == (engine.backend, engine.arithmetic)
  assert (engine.backend, engine.arithmetic) == ("cpu-portable", ops.arithmetic.bundled().version)
  assert fnx.Engine(engine.weights, backend="xla").arithmetic is None
