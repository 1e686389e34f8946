"""Tiny FP8, NVFP4 and MLX checkpoints, built from the layouts' descriptions with random codes."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from fnx.weights import random_weights
from tests.support import tiny
from tests.tables import BF16, FP4_VALUES, packed_codes

# Experts of 160 x 32 cross a block of 128 and end inside the next.
CONFIG = tiny(
  hidden_size=160,
  hc_count=2,
  hc_lowrank=32,
  linear_value_head_dim=32,
  head_dim=32,
  num_experts=4,
  moe_intermediate_size=32,
  shared_expert_intermediate_size=32,
  ple_embed_dim=6 * 32,
  vocab_size=68,
)
FP8 = ml_dtypes.float8_e4m3fn


def fp8(generator, shape):
  codes = generator.normal(size=shape).astype(FP8)
  scales = generator.uniform(0.05, 0.15, [-(-size // 128) for size in shape]).astype(BF16)
  spread = np.kron(scales.astype(float), np.ones((128, 128)))[: shape[0], : shape[1]]
  return {"weight": codes, "weight_scale_inv": scales}, codes.astype(float) * spread


def nvfp4(generator, shape):
  codes = generator.integers(16, size=shape).astype(np.uint8)
  scales = generator.uniform(1, 4, (shape[0], shape[1] // 16)).astype(FP8)
  overall = np.array(generator.uniform(0.01, 0.02), np.float32)
  parts = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
  values = FP4_VALUES[codes] * scales.astype(float).repeat(16, 1) * float(overall)
  return parts | {"weight_scale_2": overall, "input_scale": np.array(1, np.float32)}, values


def affine(generator, shape):
  """Each module has a width and a group of its own."""
  bits, group = generator.choice([2, 3, 4, 5, 6, 8]), generator.choice([16, 32])
  codes, groups = generator.integers(2**bits, size=shape), (*shape[:-1], shape[-1] // group)
  scales = (generator.uniform(2, 4, groups) / 2**bits / shape[-1] ** 0.5).astype(BF16)
  biases = (scales.astype(float) * -(2**bits - 1) / 2).astype(BF16)
  words = packed_codes(codes.reshape(-1, shape[-1]), int(bits)).reshape(*shape[:-1], -1)
  scale, bias = (part.astype(float).repeat(group, -1) for part in (scales, biases))
  return {"weight": words, "scales": scales, "biases": biases}, scale * codes + bias


def write_pack(folder, layout, config=CONFIG):
  """Returns the float32 values that it stands for, under the published names."""
  generator, stored = np.random.default_rng(0), {}
  values = random_weights(config).tensors()
  encode = {"fp8": fp8, "nvfp4": nvfp4, "mlx": affine}[layout]

  def add(module, shape):
    parts, decoded = encode(generator, shape)
    stored.update({f"{module}.{part}": tensor for part, tensor in parts.items()})
    return decoded.astype(np.float32)

  for name, tensor in values.items():
    module, _, leaf = name.rpartition(".")
    if module.endswith("experts"):
      parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
      shape = len(tensor), tensor.shape[1] // len(parts), tensor.shape[2]
      if layout == "mlx":
        stacks = [add(f"{module[:-7]}switch_mlp.{part}", shape) for part in parts]
      else:
        stacks = [[add(f"{module}.{e}.{p}", shape[1:]) for e in range(shape[0])] for p in parts]
      values[name] = np.concatenate(stacks, axis=1)
    elif layout == "mlx" and tensor.ndim == 2:
      if ".shard_" in name:  # one table has one format
        generator = np.random.default_rng(1)
      values[name] = add(module, tensor.shape)
    elif ".shard_" in name:
      stored[name], scale = tensor.astype(FP8), np.array([0.75], BF16)
      stored[name.split("shard_")[0] + "weight_scale"] = scale
      values[name] = stored[name].astype(np.float32) * np.float32(0.75)
    else:
      stored[name] = (
        tensor.swapaxes(1, 2).copy() if layout == "mlx" and "conv1d" in name else tensor
      )
  if layout == "mlx":
    stored = {mlx_name(name): tensor for name, tensor in stored.items()}
  folder.mkdir(exist_ok=True)
  (folder / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": {}}))
  save_file(stored, folder / "model.safetensors")
  return {name: x if x.dtype == np.int64 else x.astype(np.float32) for name, x in values.items()}


def mlx_name(name):
  name = name.replace("model.language_model.", "language_model.model.").replace("shard_", "shards.")
  return name.replace("lm_head", "language_model.lm_head")


def assert_values(weights, expected):
  actual = weights.tensors()
  assert actual.keys() == expected.keys()
  for name, values in expected.items():
    np.testing.assert_array_equal(np.asarray(actual[name], values.dtype), values, name)
