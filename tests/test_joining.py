"""Launches that are joined into sequences. The card is the emulator here."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.support import published
from fnx import ops
from fnx.engine.steps import rounds_step
from fnx.model import FlashNext
from fnx.ops.cuda import joining
from fnx.ops.cuda.launches import LAUNCH
from fnx.ple.callback import SourceGather
from fnx.speculative import Decoder
from tests.support import BACKENDS_HERE, assert_same_bits, tiny_weights

CARD = next((name for name in BACKENDS_HERE if name.startswith("cuda")), None)
pytestmark = pytest.mark.skipif(not CARD, reason="needs a card or the emulator")


def kernels(function, *arguments):
  equations = jax.make_jaxpr(function)(*arguments).eqns
  return [each.params["launch"].kernel for each in equations if each.primitive is LAUNCH]


def random_program(backend, seed):
  """Ops on any earlier values [1, 4, 8], some in place and some with XLA's work between them."""

  def written(cache, values):
    return backend.write_cache(cache, np.array([[2]]), values[:, :1])

  choices = [
    lambda a, b: backend.map_tokens(jnp.add, a, b),
    lambda a, b: backend.gated_mean(a[0, :, None], b[0, :, None])[None],
    lambda a, b: backend.write_cache(a, np.array([[3, 9, 0, 9]]), b),
    lambda a, b: backend.write_cache(
      a.reshape(2, 2, 8), np.array([[1, 9], [9, 0]]), b.reshape(2, 2, 8)
    ).reshape(a.shape),
    lambda a, b: backend.rms_norm(a, b[0], 1e-6),
    lambda a, b: (
      jax.lax.broadcast_in_dim(a[0], (1, 8, 4), (2, 1)).reshape(a.shape)
      if seed % 2
      else written(a, b)
    ),
  ]

  def run(*values):
    generator = np.random.default_rng(seed)
    for _ in range(14):
      a, b = (values[-1 - i] for i in generator.integers(3, size=2))
      values += (choices[generator.integers(len(choices))](a, b),)
    return values[-4:]

  return run


def latest_first(steps):
  """An order that keeps only the waits, as a card may."""
  waits, order = joining._waits(steps), []
  while len(order) < len(steps):
    done = sum(1 << i for i in order)
    order.append(max(i for i, mask in enumerate(waits) if i not in order and not mask & ~done))
  return [steps[i] for i in order]


@pytest.mark.parametrize("seed", range(6))
def test_cuda_gives_the_same_bits_joined_and_in_any_order_that_the_waits_allow(seed, monkeypatch):
  backend = ops.find_backend(CARD)
  run = random_program(backend, seed)
  values = np.random.default_rng(seed).standard_normal((3, 1, 4, 8), np.float32)
  expected = np.stack(jax.jit(run)(*values))
  assert "Sequence" in kernels(backend.joined(run), *values)
  assert_same_bits(np.stack(jax.jit(backend.joined(run))(*values)), expected)
  together = joining._launch_together
  monkeypatch.setattr(joining, "_launch_together", lambda steps: together(latest_first(steps)))
  assert_same_bits(np.stack(jax.jit(backend.joined(run))(*values)), expected)


def test_a_step_waits_for_just_those_whose_buffers_it_touches(monkeypatch):
  backend, found = ops.find_backend(CARD), []
  waits = joining._waits
  monkeypatch.setattr(joining, "_waits", lambda steps: found.append(waits(steps)) or found[-1])

  def run(a, b):
    first, second = (backend.map_tokens(jnp.abs, x) for x in (a, b))
    backend.map_tokens(jnp.negative, a)  # unused
    return backend.map_tokens(jnp.add, first, second), backend.write_cache(
      b, np.zeros((1, 4)), first
    )

  assert kernels(backend.joined(run), *np.ones((2, 1, 4, 8), np.float32)) == ["Sequence"]
  assert found == [[0, 0, 0b11, 0b11]]


def test_the_launches_of_a_round_are_joined():
  weights, backend = tiny_weights(), ops.find_backend(CARD)
  decoder = Decoder(FlashNext(weights.config, weights.dtype, backend=backend))
  step = functools.partial(rounds_step, decoder, SourceGather.of(weights.config, None, backend), 0)
  context = jax.eval_shape(functools.partial(decoder.start, 1, 16))
  cursor = published.cursor(weights.config, 0)
  launched = kernels(step, weights.params, context, cursor, np.zeros(1, np.int32))
  assert launched.count("Sequence") >= 8 and len(launched) <= 18
