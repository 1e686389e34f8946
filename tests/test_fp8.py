"""FP8 in the forms that transformers and compressed-tensors write, in blocks of any size."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from fnx import FnxError, ops
from fnx.weights import random_weights, read
from tests.quantised_packs import CONFIG, FP8
from tests.support import assert_same_bits
from tests.tables import FP4_VALUES

LAYER = "model.language_model.layers.1."
MATRIX = f"{LAYER}self_attn.q_proj.weight"  # [384, 160]
STACK = f"{LAYER}mlp.experts.gate_up_proj"  # [4, 64, 160]
E8M0 = ml_dtypes.float8_e8m0fnu


def transformers(block):
  return {"quant_method": "fp8", "weight_block_size": block}


def compressed(*blocks):
  weights = {"num_bits": 8, "type": "float", "strategy": "block"}
  groups = {str(block): {"weights": weights | {"block_structure": block}} for block in blocks}
  return {"quant_method": "compressed-tensors", "config_groups": groups}


def write(folder, settings, tensors):
  folder.mkdir(exist_ok=True)
  published = CONFIG.to_dict() | {"quantization_config": settings}
  (folder / "config.json").write_text(json.dumps(published))
  stored = random_weights(CONFIG).tensors() | tensors
  save_file({name: x for name, x in stored.items() if x is not None}, folder / "model.safetensors")
  return folder


def quantised(name, block, dtype="float32"):
  """Codes, scales and the values that they stand for."""
  *stack, rows, columns = shape = random_weights(CONFIG).tensors()[name].shape
  generator = np.random.default_rng(0)
  codes = generator.normal(size=shape).astype(FP8)
  grid = *stack, -(-rows // block[0]), -(-columns // block[1])
  scales = (2.0 ** generator.integers(-6, 0, grid)).astype(np.float32)
  spread = scales.repeat(block[0], -2).repeat(block[1], -1)[..., :rows, :columns]
  stored = scales.astype(E8M0).view(np.uint8) if dtype == "uint8" else scales.astype(dtype)
  return codes, stored, codes.astype(np.float32) * spread


@pytest.mark.parametrize(
  ("name", "settings", "block", "suffix", "dtype"),
  [
    (MATRIX, compressed([256, 256]), (256, 256), "_scale", "float32"),
    (MATRIX, compressed([32, 32], "160x96"), (160, 96), "_scale", "bfloat16"),
    (MATRIX, transformers([144, 96]), (144, 96), "_scale_inv", "float32"),
    (MATRIX, transformers([128, 128]), (128, 128), "_scale_inv", E8M0),
    (MATRIX, transformers([128, 128]), (1, 32), "_scale_inv", "uint8"),
    (MATRIX, transformers(None), (384, 160), "_scale_inv", "float32"),
    (MATRIX, {"quant_method": "fbgemm_fp8"}, (1, 160), "_scale", "float32"),
    (STACK, transformers([32, 64]), (32, 64), "_scale_inv", "float32"),
    (STACK, transformers([32, 32]), (32, 32), "_scale_inv", E8M0),
    (STACK, transformers([48, 128]), (48, 128), "_scale_inv", "float32"),
    (STACK, transformers(None), (32, 160), "_scale_inv", "float32"),
  ],
)
def test_each_value_has_its_own_blocks_scale(name, settings, block, suffix, dtype, tmp_path):
  codes, scales, expected = quantised(name, block, dtype)
  of_inputs = name.replace(".weight", ".") + "_" * (name == STACK) + "activation_scale"
  write(tmp_path, settings, {name: codes, name + suffix: scales, of_inputs: np.ones(1, "f4")})
  resident, mapped = (read(tmp_path, dtype="float32", weights=x) for x in ("resident", "mapped"))
  np.testing.assert_array_equal(np.asarray(resident.tensors()[name]), expected)
  if name == STACK:
    x, experts = np.random.default_rng(1).normal(size=(4, 160)).astype("f4"), np.arange(4)
    stacks = (
      each.params["layers_1"]["mlp"]["experts"]["gate_up_proj"] for each in (resident, mapped)
    )
    products = [ops.expert_matmul(x, experts, stack) for stack in stacks]
    assert_same_bits(*products)
    np.testing.assert_allclose(products[0], np.einsum("NI,NOI->NO", x, expected), atol=1e-4)


@pytest.mark.parametrize("block", [(16, 32), (64, 32)], ids=["apart", "over gate and up"])
def test_each_experts_codes_may_share_one_tensor_of_scales(block, tmp_path, caplog):
  codes, scales, expected = quantised(STACK, block)
  halves = {
    STACK.replace("gate_up", f"{expert}.{part}") + ".weight": half.copy()
    for expert, both in enumerate(codes)
    for part, half in zip(("gate", "up"), np.split(both, 2), strict=True)
  }
  write(tmp_path, transformers(block), halves | {STACK: None, f"{STACK}_scale_inv": scales})
  weights = read(tmp_path, dtype="float32", weights="mapped")
  np.testing.assert_array_equal(np.asarray(weights.tensors()[STACK]), expected)
  assert block[0] == 64 or "converted at each use" not in caplog.text


@pytest.mark.parametrize(
  ("settings", "cause"),
  [
    (transformers([64, 64]), "fit no block"),
    (compressed([256, 256], [200, 200]), "several of the config's block sizes"),
    (transformers([128]), "not rows and columns"),
  ],
)
def test_scales_that_the_config_does_not_explain_are_refused(settings, cause, tmp_path):
  codes, scales, _ = quantised(MATRIX, (256, 256))
  with pytest.raises(FnxError, match=cause):
    read(write(tmp_path, settings, {MATRIX: codes, f"{MATRIX}_scale": scales}))


def test_a_matrix_that_was_left_as_floats_ignores_its_scales(tmp_path):
  write(tmp_path, transformers([128, 128]), {f"{MATRIX}_scale_inv": np.zeros((3, 2), "f4")})
  assert_same_bits(read(tmp_path).tensors()[MATRIX], random_weights(CONFIG).tensors()[MATRIX])


def test_experts_may_be_in_four_bits(tmp_path):
  codes = np.random.default_rng(0).integers(16, size=(4, 64, 160), dtype=np.uint8)
  _, scales, _ = quantised(STACK, (1, 32), E8M0)
  packed = (codes[..., ::2] | codes[..., 1::2] << 4).view(np.int8)
  settings = transformers([128, 128]) | {"expert_dtype": "fp4"}
  write(tmp_path, settings, {STACK: packed, f"{STACK}_scale_inv": scales})
  expected = FP4_VALUES[codes] * scales.astype(np.float32).repeat(32, 2)
  np.testing.assert_array_equal(np.asarray(read(tmp_path).tensors()[STACK], "f4"), expected)
