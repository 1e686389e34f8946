"""Tokenwise functions on the kernels, against XLA's own results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fnx import ops
from fnx.model import FlashNext, forward, forward_draft, initial_draft_state, initial_state
from fnx.ple import HostGather
from tests.support import KERNELS_HERE, assert_same_bits, tiny_weights

every_kernel = pytest.mark.parametrize("backend", KERNELS_HERE)
SCALE = np.linspace(1, 2, 37, dtype=np.float32)
FUNCTIONS = {
  "arithmetic": lambda x, y, n: (x + y) * (x - 2) / (1 + jnp.square(y)) - n,
  "extremes": lambda x, y, n: (jnp.minimum(x, y), jnp.maximum(-x, 0), jnp.abs(x) * jnp.sign(y)),
  "choices": lambda x, y, n: (jnp.where(x > y, x, 3), jnp.where(x <= 0, y, x), (x >= y) * 1.0),
  "roots": lambda x, y, n: jnp.sqrt(x * x + 1) + lax.rsqrt(y * y + 1),
  "activations": lambda x, y, n: (jax.nn.silu(40 * x), jax.nn.softplus(9 * y), jnp.exp(9 * x)),
  "rotation": lambda x, y, n: jnp.cos(n * SCALE) * x + jnp.sin(n * SCALE),
  "reductions": lambda x, y, n: (x.mean(0), x.max(0), jax.nn.softmax(x), y.sum(), x.max(-1)),
  "views": lambda x, y, n: (jnp.concatenate(jnp.split(x, [5], -1)[::-1], -1), x[1, 2:], x[:, 3]),
  "broadcasts": lambda x, y, n: (x[:, :1] * y[None], jnp.broadcast_to(y, x.shape), x.reshape(-1)),
  "repeats": lambda x, y, n: (y, y, *[x + 1] * 2, n),
  "top_k": lambda x, y, n: lax.top_k(jnp.sign(y), 9),
}


def inputs():
  generator = np.random.default_rng(0)
  x, y = (generator.normal(size=(2, 5, *shape)).astype(np.float32) for shape in ((3, 37), (37,)))
  return x, y, np.arange(10, dtype=np.int32).reshape(2, 5)


def loops_in(fn, *args):
  return str(jax.make_jaxpr(fn)(*args)).count("while[")


@every_kernel
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_translated_and_right_and_ignores_the_token_count(name, backend):
  def mapped(*args):
    return ops.tokenwise(FUNCTIONS[name], *args, backend=backend)

  args = inputs()
  assert not loops_in(mapped, *args)
  whole, alone = jax.jit(mapped)(*args), jax.jit(mapped)(*(x[1:, 3:4] for x in args))
  expected = jax.jit(jax.vmap(jax.vmap(FUNCTIONS[name])))(*args)
  for found, one, wanted in zip(*map(jax.tree.leaves, (whole, alone, expected)), strict=True):
    np.testing.assert_allclose(found, wanted, rtol=3e-6, atol=3e-6, strict=True)
    assert_same_bits(one, found[1:, 3:4])


@every_kernel
@pytest.mark.parametrize(
  "fn",
  [
    lambda x, y, n: jnp.tanh(x),
    lambda x, y, n: x.T + 1,
    lambda x, y, n: x[:, None] * x[None],
    lambda x, y, n: n + 1,
    lambda x, y, n: x > 0,
    lambda x, y, n: y[::2],
    lambda x, y, n: y.astype(jnp.bfloat16).astype(jnp.float32),
  ],
)
def test_what_the_kernels_lack_runs_in_xla(fn, backend):
  assert loops_in(lambda *args: ops.tokenwise(fn, *args, backend=backend), *inputs()) == 1


WIDE_FUNCTIONS = {
  "by rows": lambda x, y: (jax.nn.softmax(x) * y, x.sum(-1)),
  "by columns": lambda x, y: (x * jax.nn.sigmoid(y[:6, None])).sum(0) + y,
  "halves": lambda x, y: jnp.concatenate([x[:, 600:] * 2, jnp.exp(x[:, :600])], -1) + y,
  "entangled": lambda x, y: (x + y).reshape(12, 600)[:, :300].sum(0) + (y * y).sum(),
  "narrow constants": lambda x, y: x * jnp.asarray(NARROW).astype(jnp.float32) + (y > NARROW),
}
NARROW = np.linspace(-1, 1, 1200).astype(jnp.bfloat16)


@every_kernel
@pytest.mark.parametrize("name", WIDE_FUNCTIONS)
def test_wide_functions_are_right_however_a_token_is_cut_into_parts(name, backend):
  generator = np.random.default_rng(0)
  args = [generator.normal(size=(1, 2, *shape)).astype("f4") for shape in ((6, 1200), (1200,))]
  found = ops.tokenwise(WIDE_FUNCTIONS[name], *args, backend=backend)
  expected = jax.vmap(jax.vmap(WIDE_FUNCTIONS[name]))(*args)
  for each, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
    np.testing.assert_allclose(each, wanted, rtol=1e-5, atol=1e-4)


@every_kernel
def test_nan_and_infinity_pass_as_in_xla(backend):
  x = np.float32([[[np.nan, np.inf, -np.inf, -200, 200, 0]]])

  def fn(x):
    return jnp.exp(x), jax.nn.sigmoid(x), jnp.maximum(x, 1), jnp.minimum(1, x), x.max(), jnp.sign(x)

  np.testing.assert_equal(
    *(jax.device_get(ops.tokenwise(fn, x, backend=name)) for name in (backend, "xla"))
  )


@pytest.mark.parametrize("backend", [*KERNELS_HERE[:1], *KERNELS_HERE[-1:]])
def test_the_stock_model_needs_no_loop(backend):
  weights = tiny_weights()
  model, tokens = FlashNext(weights.config, backend=backend), np.zeros((1, 3), np.int32)

  def both(params):
    _, trail = forward(model, params, initial_state(model, 1, 8), tokens, HostGather(weights.table))
    return forward_draft(model, params, initial_draft_state(model, 1, 8), trail.streams[-1], tokens)

  assert loops_in(both, weights.params) == 0
