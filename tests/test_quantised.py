"""The ops and the model on weights that stay quantised."""

import jax
import numpy as np
import pytest

from fnx import ops
from fnx.reference import ReferenceDecoder
from fnx.storage.quantised import Format, Quantised
from fnx.weights import read
from tests.quantised_packs import FP8, write_pack
from tests.support import Stepper, assert_same_bits, assert_same_state, some_tokens
from tests.tables import BF16

FORMATS = [
  (Format(3, 16), BF16, True, False),
  (Format(4, 32), BF16, True, False),
  (Format(5, 32), np.float32, True, False),
  (Format(4, 32, "centred"), np.float16, False, False),
  (Format(8, 32, "fp8"), BF16, False, False),
  (Format(4, 16, "fp4"), FP8, False, True),
]


def coded(shape, format_, dtype, has_bias, has_row_scale):
  generator, rows = np.random.default_rng(0), shape[:-1]
  codes = generator.integers(256, size=(*rows, shape[-1] * format_.bits // 8), dtype=np.uint8)
  scales, biases = (generator.normal(size=(2, *rows, shape[-1] // format_.group)) / 8).astype(dtype)
  row_scales = generator.normal(size=(*rows, 1)).astype(np.float32) if has_row_scale else None
  codes &= 0b10111111 if format_.levels == "fp8" else 255  # no NaN
  return Quantised(codes, scales, biases if has_bias else None, row_scales, format_)


@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: f"{kind[0].levels}{kind[0].bits}")
def test_quantised_products_are_right_and_have_the_same_bits_at_any_row_count(kind):
  stack, generator = coded((3, 300, 96), *kind), np.random.default_rng(1)
  x, experts = generator.normal(size=(9, 96)).astype(np.float32), generator.integers(3, size=9)
  values = np.asarray(stack)
  embedded = jax.jit(ops.embed)(stack[0], np.array([7, 299]))
  np.testing.assert_allclose(embedded, values[0, [7, 299]], atol=1e-6)
  routed, whole = (
    np.asarray(ops.expert_matmul(x, experts, stack)),
    np.asarray(ops.matmul(x, stack[0])),
  )
  np.testing.assert_allclose(routed, np.einsum("NI,NOI->NO", x, values[experts]), atol=1e-3)
  np.testing.assert_allclose(whole, x @ values[0].T, atol=1e-3)
  assert_same_bits(ops.matmul(x[6:7], stack[0]), whole[6:7])
  assert_same_bits(ops.expert_matmul(x[6:7], experts[6:7], stack), routed[6:7])


def test_a_model_of_mixed_widths_keeps_the_contract(tmp_path):
  write_pack(tmp_path, "mlx")
  stepper, tokens = Stepper(weights := read(tmp_path)), some_tokens(14)
  serial, states = stepper.serial(tokens)
  logits, state = stepper.feed(stepper.start(), tokens, kept=13)
  assert_same_bits(logits[0], serial)
  assert_same_state(state, states[13])
  expected = ReferenceDecoder(weights.config, weights.tensors()).score(tokens)
  assert np.median(np.abs(serial - expected)) < 0.02 < expected.std() / 10
