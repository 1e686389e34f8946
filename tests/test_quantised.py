"""The ops and the model on weights that stay quantised."""

import gguf
import jax
import numpy as np
import pytest

from fnx import ops
from fnx.reference import ReferenceDecoder
from fnx.storage.forms import Format
from fnx.storage.quantised import Quantised
from fnx.weights import read
from tests.quantised_packs import FP8, write_pack
from tests.support import (
  BACKENDS_HERE,
  Stepper,
  assert_same_bits,
  assert_same_state,
  every_backend,
  some_tokens,
)
from tests.tables import BF16

Q8_0, embed = gguf.GGMLQuantizationType.Q8_0, jax.jit(ops.embed)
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


@every_backend
@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: f"{kind[0].levels}{kind[0].bits}")
def test_quantised_products_are_right_and_have_the_same_bits_at_any_row_count(kind, backend):
  stack, generator = coded((3, 300, 576), *kind), np.random.default_rng(1)
  x, experts = generator.normal(size=(9, 576)).astype(np.float32) / 4, generator.integers(3, size=9)
  values, form = np.asarray(stack), {"backend": backend}
  np.testing.assert_allclose(embed(stack[0], np.array([7, 299])), values[0, [7, 299]], atol=1e-6)
  routed = np.asarray(ops.expert_matmul(x, experts, stack, **form))
  whole = np.asarray(ops.matmul(x, stack[2], **form))
  np.testing.assert_allclose(routed, np.einsum("NI,NOI->NO", x, values[experts]), atol=1e-3)
  np.testing.assert_allclose(whole, x @ values[2].T, atol=1e-3)
  assert_same_bits(ops.matmul(x[6:7], stack[2], **form), whole[6:7])
  assert_same_bits(ops.expert_matmul(x[6:7], experts[6:7], stack, **form), routed[6:7])


@every_backend
@pytest.mark.parametrize("kind", [*FORMATS[1:4:2], (Format(4, 64), BF16, True, False)])
def test_rounding_inputs_errs_no_more_than_in_llama_cpp_and_keeps_a_nan_in_its_row(kind, backend):
  """llama.cpp rounds the inputs of a quantised matmul to Q8_0."""
  weight, generator = coded((301, 576), *kind).astype(BF16), np.random.default_rng(1)
  x = (generator.standard_t(3, (23, 576)) * np.logspace(-6, 6, 23)[:, None]).astype(np.float32)
  x[11] = 0
  values, whole = (
    np.asarray(weight).astype(float),
    np.asarray(ops.matmul(x, weight, backend=backend)),
  )
  rounded = gguf.dequantize(gguf.quantize(x[12:16], Q8_0), Q8_0)
  ours, theirs = ((out - x[12:16] @ values.T).std(1) for out in (whole[12:16], rounded @ values.T))
  assert (ours <= theirs).all() and not whole[11].any()
  assert (np.abs(whole - x @ values.T).max(1) <= np.abs(whole).max(1) / 50).all()
  x[3, 500] = np.nan
  for rows in (slice(2, 3), slice(4, 11)):
    assert_same_bits(ops.matmul(x[rows], weight, backend=backend), whole[rows])
  is_nan = np.isnan(ops.matmul(x, weight, backend=backend))
  assert is_nan[3].all() and is_nan.sum() == 301


@pytest.mark.parametrize(
  "backend", [pytest.param("xla", marks=pytest.mark.slow), *BACKENDS_HERE[1:2]]
)
def test_a_model_of_mixed_widths_keeps_the_contract(backend, tmp_path):
  write_pack(tmp_path, "mlx")
  stepper, tokens = Stepper(weights := read(tmp_path), backend=backend), some_tokens(14)
  serial, states = stepper.serial(tokens)
  logits, state = stepper.feed(stepper.start(), tokens, kept=13)
  assert_same_bits(logits[0], serial)
  assert_same_state(state, states[13])
  expected = ReferenceDecoder(weights.config, weights.tensors()).score(tokens)
  assert np.median(np.abs(serial - expected)) < 0.02 < expected.std() / 10
