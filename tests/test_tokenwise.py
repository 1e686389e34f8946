"""Tokenwise functions on the kernels, against XLA's own results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fnx import ops
from tests.support import KERNELS_HERE

every_kernel = pytest.mark.parametrize("backend", KERNELS_HERE)
SCALE = np.linspace(1, 2, 37, dtype=np.float32)
SOME = np.array([0, 2, 7])
NARROW_FLOATS = jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2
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
  "top_k": lambda x, y, n: (lax.top_k(jnp.sign(y), 9), lax.top_k(x, 2), lax.top_k(whole(y), 5)),
  "powers": lambda x, y, n: (x**2, y**-3, (x * x) ** y, 2.0**n, jnp.exp2(y), jnp.expm1(x * y)),
  "functions": lambda x, y, n: (jnp.log(x * x), jnp.tanh(x), jax.nn.gelu(y, False), lax.erf(y)),
  "rounding": lambda x, y, n: [
    f(whole(x) / 2) for f in (jnp.round, lax.round, jnp.floor, jnp.ceil)
  ],
  "integers": lambda x, y, n: [
    *(f(whole(x), n - 4) for f in (jnp.add, jnp.multiply, jnp.floor_divide, jnp.mod, jnp.maximum)),
    *(f(whole(x), n) for f in (jnp.left_shift, jnp.right_shift, lax.shift_right_logical, jnp.less)),
    *(f(whole(y)) for f in (jnp.abs, jnp.sign, jnp.invert, jnp.sum, jnp.min, jnp.cumsum)),
  ],
  "unsigned": lambda x, y, n: (h := hashed(y), h % 7, h >> 5, h > 2**31 - 1, h.max(), h * 1.0),
  "truth": lambda x, y, n: ((x > 0) & ~(x > 1), (x > 2).any(1), (x < 2).all(), jnp.isfinite(y)),
  "narrow integers": lambda x, y, n: [(90 * x).astype(kind) * 3 for kind in ("i1", "u1", "i2")],
  "narrow floats": lambda x, y, n: [(x * 4.0 ** (n - 5)).astype(kind) for kind in NARROW_FLOATS],
  "fewer digits": lambda x, y, n: lax.reduce_precision(x * 9.0 ** (n - 5), 4, 3),
  "places": lambda x, y, n: (
    x.argmax(1),
    x.argmin(0),
    (y > 1).argmax(),
    jnp.argsort(-whole(x) / 1),
  ),
  "dots": lambda x, y, n: (x @ y, x.T @ x, jnp.einsum("AB,AB->A", x, x), jnp.outer(x[:, 0], y)),
  "axes": lambda x, y, n: (x.T + 1, (x[:, None] * x[None]).sum((0, 2)), y[::-2], jnp.pad(x, 1)),
  "stacks": lambda x, y, n: (jnp.stack([y, -y], 1), jnp.tile(x, (2, 1)), x.repeat(2, 1), y[:0]),
  "gathers": lambda x, y, n: (y[n], x[:, whole(y)], jnp.take(y, 5 * whole(y)), x[n % 3, n + SOME]),
  "along an axis": lambda x, y, n: jnp.take_along_axis(x, jnp.abs(whole(x[:, :4])), 1),
  "slices": lambda x, y, n: lax.dynamic_update_slice(
    x, lax.dynamic_slice(x, (n, n), (2, 4)), (1, n)
  ),
  "scatters": lambda x, y, n: (x.at[:, 5 * n].set(y[:3]), y.at[n % 2 * SOME].add(x[0, :3])),
  "branches": lambda x, y, n: lax.switch(n - 3, (jnp.negative, jnp.abs, jnp.square), y),
}


def whole(x):
  return (4 * x).astype(np.int32)


def hashed(x):
  return lax.bitcast_convert_type(x, np.uint32) * np.uint32(2654435761)


def inputs():
  generator = np.random.default_rng(0)
  x, y = (generator.normal(size=(2, 5, *shape)).astype(np.float32) for shape in ((3, 37), (37,)))
  return x, y, np.arange(10, dtype=np.int32).reshape(2, 5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_translated_and_right_and_has_one_set_of_bits(name):
  def on_each(*args):
    return [ops.tokenwise(FUNCTIONS[name], *args, backend=backend) for backend in KERNELS_HERE]

  args = inputs()
  traced = jax.jit(on_each).trace(*args)
  assert not ops.fallbacks.found_in(traced.jaxpr)
  results = traced.lower().compile()(*args)
  alone = ops.tokenwise(FUNCTIONS[name], *(x[1:, 3:4] for x in args), backend=KERNELS_HERE[-1])
  expected = jax.jit(jax.vmap(jax.vmap(FUNCTIONS[name])))(*args)
  for wanted, one, found, *others in zip(*map(values, (expected, alone, *results)), strict=True):
    assert found.dtype == wanted.dtype
    tolerance = 3e-6 * (found.dtype == np.float32)
    np.testing.assert_allclose(found.astype(float), wanted.astype(float), tolerance, tolerance)
    for same, own in ((one, found[1:, 3:4]), *((other, found) for other in others)):
      np.testing.assert_array_equal(same.astype(float), own.astype(float), strict=True)


def values(tree):
  return jax.device_get(jax.tree.leaves(tree))


@pytest.mark.parametrize("backend", [*KERNELS_HERE[:1], *KERNELS_HERE[-1:]])
@pytest.mark.parametrize(
  ("fn", "cause"),
  [
    (lambda x, y, n: jnp.arctan2(x, y), "atan2"),
    (lambda x, y, n: lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x), "while"),
    (lambda x, y, n: (y * 1j).real, "of complex64"),
  ],
)
def test_what_the_kernels_lack_runs_in_xla_and_is_named(fn, cause, backend, caplog):
  ops.fallbacks._warn_once.cache_clear()
  traced = jax.jit(lambda *args: ops.tokenwise(fn, *args, backend=backend)).trace(*inputs())
  (found,) = ops.fallbacks.found_in(traced.jaxpr)
  assert found.cause.endswith(cause) and found.cause in caplog.text
  expected = jax.vmap(jax.vmap(fn))(*inputs())
  np.testing.assert_allclose(traced.lower().compile()(*inputs()), expected, 1e-6)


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
