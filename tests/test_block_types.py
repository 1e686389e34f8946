"""Each of GGUF's block types, wherever it is decoded, against the `gguf` library."""

import gguf
import jax
import numpy as np
import pytest

from fnx import ops
from fnx.kernels.formats.gguf_types import TYPES
from fnx.storage.gguf_blocks import BlockQuantised
from tests.gguf_packs import library_values, random_blocks
from tests.support import KERNELS_HERE, assert_same_bits

every_type = pytest.mark.parametrize("name", TYPES)


def any_finite_blocks(name):
  """Enough of them to meet every entry of a code book."""
  type_ = TYPES[name]
  shape = 2**18 // type_.values, type_.size
  blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
  with np.errstate(all="ignore"):
    values = np.abs(library_values(name, blocks))
  is_subnormal = (values > 0) & (values < 2.0**-120)  # XLA's threads flush those, or their scales
  kept = blocks[(np.isfinite(values) & ~is_subnormal).all(1)]
  return kept[: len(kept) // 64 * 64].reshape(-1, 2 * type_.size)


def test_the_table_has_the_librarys_ids_and_sizes():
  known = gguf.GGMLQuantizationType.__members__
  for name in TYPES.keys() & known.keys():
    assert TYPES[name][:3] == (known[name], *gguf.GGML_QUANT_SIZES[known[name]])
  assert TYPES["Q2_0"][:3] == (42, 64, 18) and len(TYPES.keys() - known.keys()) <= 1


@every_type
def test_numpy_and_the_kernels_decode_any_block_to_the_librarys_values(name):
  blocks = any_finite_blocks(name)
  weight, expected = BlockQuantised(blocks, name), library_values(name, blocks)
  assert_same_bits(np.asarray(weight), expected)
  assert_same_bits(np.asarray(weight.unpacked()), expected)
  assert np.asarray(weight[:0]).shape == (0, expected.shape[1])
  for backend in {*KERNELS_HERE[:1], *KERNELS_HERE[-1:]}:  # every instruction set embeds alike
    np.testing.assert_array_equal(
      ops.embed(weight, np.arange(len(weight)), backend=backend), expected
    )


@every_type
def test_columns_that_are_stored_in_another_order_come_back_in_the_usual_one(name):
  weight = BlockQuantised(random_blocks(name, (5, 512)), name, runs=(2, 0, 3, 1))
  expected = library_values(name, weight.blocks).reshape(5, 4, 128)[:, [2, 0, 3, 1]].reshape(5, 512)
  assert_same_bits(np.asarray(weight), expected)
  np.testing.assert_array_equal(
    jax.jit(ops.weights.Coded.dense)(ops.weights.Coded(weight)), expected
  )
  np.testing.assert_array_equal(ops.embed(weight, np.arange(5)), expected)
  np.testing.assert_array_equal(ops.matmul(np.eye(512, dtype=np.float32), weight), expected.T)
