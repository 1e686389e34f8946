"""FP8 and NVFP4 packs against transformers, and FP8 as its libraries write it."""

from unittest import mock

import numpy as np
import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from safetensors.numpy import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import fnx
from fnx.weights import Checkpoint, convert
from tests.parity import peer
from tests.quantised_packs import write_pack
from tests.support import some_tokens


@pytest.mark.parametrize("layout", ["fp8", "nvfp4"])
def test_a_quantised_pack_gives_the_logits_of_its_values(layout, tmp_path):
  values, tokens = write_pack(tmp_path / "pack", layout), some_tokens(60)
  # Only the config of this copy is kept: its tensors are replaced by the builder's own values.
  convert(Checkpoint(tmp_path / "pack", dtype="float32"), tmp_path / "plain")
  (file,) = (tmp_path / "plain").glob("*.safetensors")
  save_file(values, file, metadata={"format": "pt"})
  ours = fnx.load(tmp_path / "pack", dtype="float32").score(tokens)
  np.testing.assert_allclose(ours, peer.logits(tmp_path / "plain", tokens), rtol=0, atol=1e-4)


WIDE = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 96}


@pytest.fixture
def model(tmp_path):
  peer.write_random_checkpoint(tmp_path / "base", {"out_hidden_size": 64}, **WIDE)
  return peer.load(tmp_path / "base")


def assert_has_values(folder, expected):
  ours = fnx.weights.read(folder, dtype="float32").tensors()
  assert len(expected) > 3
  for name, values in expected.items():
    np.testing.assert_array_equal(np.asarray(ours[name]), values.detach().numpy(), name)


@pytest.mark.parametrize("keeps_names", [True, False], ids=["published names", "fused"])
@pytest.mark.parametrize(
  "settings",
  [
    {},
    {"weight_block_size": (16, 32)},
    {"weight_block_size": (64, 32)},
    {"weight_block_size": None},
    {"weight_block_size": (32, 32), "scale_fmt": "ue8m0"},
    {"weight_block_size": (32, 32), "activation_scheme": "static"},
  ],
  ids=str,
)
def test_fp8_that_transformers_wrote_has_its_values(settings, keeps_names, model, tmp_path):
  config = FineGrainedFP8Config(**settings)
  with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):  # it wants a GPU
    model = type(model).from_pretrained(tmp_path / "base", quantization_config=config)
  model.save_pretrained(tmp_path / "fp8", save_original_format=keeps_names)
  state = model.state_dict()
  decode = finegrained_fp8.Fp8Dequantize(None)._dequantize_one
  expected = {
    name: decode(x, state[f"{name}_scale_inv"], torch.float32)
    if x.element_size() == 1
    else x.float()
    for name, x in state.items()
    if f"{name}_scale_inv" in state and "visual" not in name
  }
  assert_has_values(tmp_path / "fp8", expected)


def test_blocks_that_compressed_tensors_padded_have_its_values(model, tmp_path):
  weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [80, 48]}
  scheme = quantization.QuantizationScheme(targets=[r"re:.*shared_expert\..*"], weights=weights)
  quantization.apply_quantization_config(
    model, quantization.QuantizationConfig(config_groups={"a": scheme})
  )
  expected = {}
  for name, module in model.named_modules():
    if hasattr(module, "weight_scale"):
      module.weight_scale.data.uniform_(0.001, 0.01)
      parts = module.weight, module.weight_scale, module.weight_zero_point
      expected[f"{name}.weight"] = quantization.fake_quantize(*parts, scheme.weights)
  compressor = ModelCompressor.from_pretrained_model(model)
  compressor.compress_model(model)
  model.save_pretrained(tmp_path / "fp8")
  compressor.update_config(tmp_path / "fp8")
  assert_has_values(tmp_path / "fp8", expected)
