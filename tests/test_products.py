"""The kernels' products for each stored format, against the values that NumPy decodes."""

import dataclasses

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest

from fnx import ops
from fnx.kernels.formats.gguf_types import TYPES
from fnx.storage.forms import Format
from fnx.storage.gguf_blocks import BlockQuantised
from fnx.storage.quantised import Quantised
from tests.gguf_packs import random_blocks
from tests.support import KERNELS_HERE, assert_same_bits
from tests.test_quantised import BF16, FP8, coded

SHAPE = 3, 37, 768
PACKED = {
  **{f"mlx{bits}": (Format(bits, 64), BF16, True, False) for bits in (2, 3, 4, 5, 6, 8)},
  "mlx4-f16-g32": (Format(4, 32), np.float16, True, False),
  "centred6-g16": (Format(6, 16, "centred"), np.float32, False, False),
  "centred8": (Format(8, 32, "centred"), np.float16, False, False),
  "int4-g128": (Format(4, 128, "centred"), BF16, False, False),
  "iq4": (Format(4, 32, "iq4"), np.float32, False, False),
  "nvfp4": (Format(4, 16, "fp4"), FP8, False, True),
  "fp8": (Format(8, 128, "fp8"), BF16, False, False),
  "g24": (Format(4, 24), BF16, True, False),
}


def stack_in(name):
  if name in PACKED:
    return coded(SHAPE, *PACKED[name])
  if name == "mxfp4":
    exponents = np.random.default_rng(0).integers(120, 127, (*SHAPE[:2], 24), np.uint8)
    weight = coded(SHAPE, Format(4, 32, "fp4"), BF16, False, False)
    return dataclasses.replace(weight, scales=exponents.view(ml_dtypes.float8_e8m0fnu))
  return BlockQuantised(random_blocks(name, SHAPE), name)


@pytest.mark.parametrize("platform", sorted({name.split("-")[0] for name in KERNELS_HERE}))
@pytest.mark.parametrize("name", [*TYPES, *PACKED, "mxfp4"])
def test_products_are_right_and_ignore_the_row_count(name, platform):
  stack, generator = stack_in(name), np.random.default_rng(1)
  x = generator.normal(size=(150, SHAPE[2])).astype(np.float32)
  experts = generator.choice(3, len(x), p=[0.9, 0.02, 0.08])
  expected = np.einsum("NI,NOI->NO", x, np.asarray(stack, np.float64)[experts])
  backends = [x for x in KERNELS_HERE if x.startswith(platform) or x == KERNELS_HERE[0]]
  for dtype, bound in ((np.float32, 2e-6), (BF16, 8e-3)):
    weight = stack.astype(dtype)

    def among_many_and_alone(weight, matrix):
      among_many = [ops.expert_matmul(x, experts, weight, backend=each) for each in backends]
      return among_many, [ops.matmul(x[77:78], matrix, backend=each) for each in backends]

    outputs, alone = jax.jit(among_many_and_alone)(weight, weight[experts[77]])
    for backend, output, row in zip(backends, map(np.asarray, outputs), alone, strict=True):
      assert (output - expected).std() < bound * expected.std(), (dtype, backend)
      assert_same_bits(row, output[77:78])
      assert_same_bits(output, outputs[0])


@pytest.mark.parametrize("backend", KERNELS_HERE)
@pytest.mark.parametrize(("bits", "byte"), [(4, 255), (5, 255), (6, 255), (8, 0), (8, 255)])
def test_the_largest_codes_and_inputs_do_not_overflow(bits, byte, backend):
  weight = coded((8, 64), Format(bits, 64, "centred"), BF16, False, False).astype(BF16)
  weight = dataclasses.replace(weight, codes=np.full_like(weight.codes, byte))
  for rows in (2, 40):
    x = np.resize(np.float32([1, -1]), (rows, 1)).repeat(64, 1)
    found = ops.matmul(x, weight, backend=backend)
    np.testing.assert_allclose(found, x @ np.asarray(weight).T, 1e-5)


@pytest.mark.parametrize(
  ("rows", "outputs", "inputs"),
  [(9, 1300, 2560), (5, 3, 10_240), (2, 2, 24_576), (70, 131, 96), (32, 9, 32)],
)
@pytest.mark.parametrize("backend", KERNELS_HERE[-1:])
def test_integer_products_have_the_same_bits_in_every_tiling(rows, outputs, inputs, backend):
  weight = BlockQuantised(random_blocks("Q5_1", (outputs, inputs)), "Q5_1").astype(BF16)
  x = np.random.default_rng(0).standard_normal((rows, inputs), np.float32)
  expected = [ops.matmul(row, weight, backend=KERNELS_HERE[0]) for row in x]
  assert_same_bits(ops.matmul(x, weight, backend=backend), expected)


@pytest.mark.parametrize("backend", KERNELS_HERE)
def test_every_fp8_and_subnormal_scale_decodes_to_its_value(backend):
  codes = np.arange(256, dtype=np.uint8)[:, None].repeat(32, 1)
  weight = Quantised(codes, np.ones((256, 1), BF16), None, None, Format(8, 32, "fp8"))
  one_hot = np.eye(1, 32, dtype=np.float32)
  np.testing.assert_array_equal(
    ops.matmul(one_hot, weight, backend=backend)[0], codes[:, 0].view(FP8).astype(np.float32)
  )
  small = gguf.quantize(np.full((1, 32), 2e-4, np.float32), gguf.GGMLQuantizationType.Q8_0)
  weight = BlockQuantised(small, "Q8_0")
  assert ops.matmul(one_hot, weight, backend=backend)[0, 0] == np.asarray(weight)[0, 0] > 1e-4


def test_blocks_still_offer_their_codes_and_scales():
  weight = BlockQuantised(random_blocks("Q4_K", (5, 256)), "Q4_K")
  assert (weight.codes.shape, weight.scales.shape) == ((5, 128), (5, 8))
  np.testing.assert_array_equal(np.asarray(weight.unpacked()), np.asarray(weight))
