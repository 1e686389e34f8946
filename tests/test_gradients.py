"""Gradients through the exact model: decoding's own bits forward, and the right slope back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

import fnx
from fnx import ops
from fnx.kernels.formats.gguf_types import TYPES
from fnx.model import FlashNext, forward, initial_state
from fnx.ple import HostGather
from fnx.reference import ReferenceDecoder
from fnx.storage.gguf_blocks import BlockQuantised
from fnx.train import logprobs, token_logprobs
from fnx.weights.tree import published_name
from tests.gguf_packs import random_blocks
from tests.support import (
  BACKENDS_HERE,
  TINY,
  assert_same_bits,
  some_tokens,
  stepper,
  tiny_engine,
  tiny_weights,
)
from tests.test_products import PACKED, SHAPE, stack_in

TOKENS = some_tokens(30)  # selection starts at the twelfth
BEST = ops.resolve_backend()


@functools.cache
def gradients(dtype, backend):
  """Of the summed log-probabilities, by published name, and the logits of that very pass."""
  weights = tiny_weights(dtype)
  model = FlashNext(TINY, weights.dtype, backend is not None, backend or "auto")

  def total(params):
    state = initial_state(model, 1, len(TOKENS))
    logits = forward(model, params, state, TOKENS[None, :-1], HostGather(weights.table))[0][0]
    return jax.nn.log_softmax(logits)[np.arange(len(logits)), TOKENS[1:]].sum(), logits

  found, logits = jax.jit(jax.grad(total, has_aux=True))(weights.params)
  return by_name(found), logits


def summed_gradients(engine, params, tokens):
  """Through `token_logprobs`, which are returned too."""

  def total(params):
    each = token_logprobs(engine.model, params, tokens[None], HostGather(engine.weights.table))[0]
    return each.sum(), each

  return jax.jit(jax.grad(total, has_aux=True))(params)


def by_name(tree):
  flat = traverse_util.flatten_dict(tree).items()
  return {published_name(path): np.asarray(x, np.float64) for path, x in flat if path[0] != "mtp"}


def assert_close(actual, expected, share):
  """Each tensor's error, as a share of its largest value."""
  assert actual.keys() == expected.keys()
  for name, wanted in expected.items():
    assert np.abs(actual[name] - wanted).max() <= share * np.abs(wanted).max(), name


@pytest.mark.parametrize("backend", [pytest.param("xla", marks=pytest.mark.slow), BEST])
def test_logits_under_grad_are_decodings_and_the_gradients_are_the_plain_forms(backend):
  found, logits = gradients("float32", backend)
  assert_same_bits(logits, stepper("float32", backend).serial(TOKENS[:-1])[0])
  assert_close(found, gradients("float32", None)[0], 1e-3)
  assert {name for name in found if not found[name].any()} == {x for x in found if "indexer" in x}


def test_gradients_reach_keys_and_values_through_a_bfloat16_cache():
  found, logits = gradients("bfloat16", BEST)
  assert_same_bits(logits, stepper("bfloat16", BEST).serial(TOKENS[:-1])[0])
  for name, expected in gradients("float32", BEST)[0].items():
    if name.endswith((".k_proj.weight", ".v_proj.weight")):
      assert np.corrcoef(found[name].ravel(), expected.ravel())[0, 1] > 0.95, name


def test_gradients_match_finite_differences_of_the_reference():
  found = gradients("float32", BEST)[0]
  tensors = {name: np.asarray(x) for name, x in tiny_weights().tensors().items()}
  generator = np.random.default_rng(0)

  def total(name, step):
    logits = ReferenceDecoder(TINY, tensors | {name: tensors[name] + step}).score(TOKENS[:-1])
    chosen = logits[np.arange(len(logits)), TOKENS[1:]]
    return (chosen - np.logaddexp.reduce(logits, axis=1)).sum()

  for name, gradient in found.items():
    step = 1e-6 * generator.normal(size=gradient.shape)
    slope = (total(name, step) - total(name, -step)) / 2
    assert abs(slope - (gradient * step).sum()) <= 1e-9 * np.linalg.norm(gradient), name


def test_log_probabilities_in_pieces_have_the_samplers_bits_and_the_same_gradients(monkeypatch):
  monkeypatch.setattr(logprobs, "_LOGITS_AT_ONCE", 8 * TINY.vocab_size)
  engine = tiny_engine()
  reply = engine.generate(some_tokens(6), 12, temperature=2.0, logprobs=0, stop_tokens=[])
  sampled = [*some_tokens(6), *reply.tokens]
  rows = np.array([TOKENS, np.pad(sampled, (0, len(TOKENS) - len(sampled)))])

  def total(params):
    each = token_logprobs(engine.model, params, rows, HostGather(engine.weights.table))
    return each[0].sum(), each

  found, each = jax.jit(jax.grad(total, has_aux=True))(engine.weights.params)
  assert_same_bits(each[1, 5:17], np.float32(reply.logprobs))
  assert_close(by_name(found), gradients("float32", BEST)[0], 1e-4)


@pytest.mark.parametrize("tokens", [[1, 2, 3], [[1]], [[0.5, 1.0]]])
def test_log_probabilities_need_rows_of_ids(tokens):
  with pytest.raises(fnx.FnxError, match="integer ids"):
    token_logprobs(FlashNext(TINY), {}, tokens)


@pytest.mark.parametrize("name", [*TYPES, *PACKED, "mxfp4", "float32", "bfloat16"])
def test_gradients_pass_back_through_every_stored_format(name):
  generator = np.random.default_rng(1)
  is_dense = "float" in name
  stack = jnp.asarray(generator.normal(size=SHAPE), name) if is_dense else stack_in(name)
  experts = generator.choice(3, (75, 2), p=[0.9, 0.02, 0.08])
  x = np.zeros((len(experts), 1, SHAPE[2]), np.float32)
  given = generator.normal(size=(*experts.shape, SHAPE[1])).astype(np.float32)
  expected = np.einsum("NKO,NKOI->NI", given, np.asarray(stack, np.float64)[experts])

  def back(stack, backend):
    product = functools.partial(ops.expert_matmul, experts=experts, stack=stack, backend=backend)
    return jax.vjp(product, x)[1](given)[0][:, 0]

  each = jax.jit(lambda stack: {name: back(stack, name) for name in BACKENDS_HERE[1:]})(stack)
  for backend, found in each.items():
    assert (np.asarray(found) - expected).std() < 2e-6 * expected.std(), backend


@pytest.mark.parametrize("backend", BACKENDS_HERE)
def test_gradients_pass_back_through_columns_that_are_stored_in_another_order(backend):
  weight = BlockQuantised(random_blocks("Q4_0", (1100, 512)), "Q4_0", runs=(2, 0, 3, 1))
  given = np.random.default_rng(0).normal(size=(3, 1100)).astype(np.float32)
  product = functools.partial(ops.matmul, weight=weight, backend=backend)
  (found,) = jax.vjp(product, np.zeros((3, 512), np.float32))[1](given)
  expected = given @ np.asarray(weight, np.float64)
  assert (found - expected).std() < 2e-6 * expected.std()


@pytest.mark.parametrize(
  "form", [{"backend": ops.backend.plain()}, {"backend": "xla"}], ids=["inexact", "xla"]
)
def test_a_large_stack_is_not_copied_for_each_tile(form):
  """At the published size, where the copies took 13 GB."""
  x = jax.ShapeDtypeStruct((512, 1, 2560), np.float32)
  experts = jax.ShapeDtypeStruct((512, 10), np.int32)
  stack = jax.ShapeDtypeStruct((512, 1280, 2560), np.float32)
  backward = jax.grad(lambda *args: (ops.expert_matmul(*args, **form) ** 2).sum())
  assert (
    jax.jit(backward).lower(x, experts, stack).compile().memory_analysis().temp_size_in_bytes
    < 2**29
  )


def test_xlas_own_backward_products_are_right(monkeypatch):
  """They serve CUDA, and stacks that are too large to copy."""
  monkeypatch.setattr(ops.xla.products, "_MOST_COPIED", 0)
  generator = np.random.default_rng(0)
  x, stack, given = (
    generator.normal(size=shape).astype(np.float32) for shape in ((41, 1, 7), (4, 5, 7), (41, 2, 5))
  )
  experts = generator.choice(4, (41, 2), p=[0.8, 0.1, 0, 0.1])
  found = jax.vjp(lambda x, w: ops.expert_matmul(x, experts, w, backend="xla"), x, stack)[1](given)
  expected = jax.vjp(lambda x, w: jnp.einsum("NUI,NKOI->NKO", x, w[experts]), x, stack)[1](given)
  for ours, theirs in zip(found, expected, strict=True):
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
  matrix = generator.normal(size=(1100, 7)).astype(np.float32)
  given = generator.normal(size=(3, 1100)).astype(np.float32)
  back = ops.find_backend("xla").transposed_matmul(given, None, ops.weights.as_weight(matrix))
  np.testing.assert_allclose(back, given @ matrix, atol=1e-3)


def test_xla_keeps_its_forward_mode():
  generator = np.random.default_rng(0)
  x, stack = (generator.normal(size=shape).astype(np.float32) for shape in ((2, 3, 7), (4, 7, 7)))

  def layer(x, **form):
    x = ops.expert_matmul(ops.matmul(x, stack[0], **form), np.ones((2, 3), int), stack, **form)
    return ops.tokenwise(jnp.tanh, ops.rms_norm(x, stack[1, 0], 1e-6, **form), **form)

  expected = jax.jacrev(functools.partial(layer, backend=ops.backend.plain()))(x)
  found = jax.jacfwd(functools.partial(layer, backend="xla"))(x)
  np.testing.assert_allclose(found, expected, atol=1e-5)
