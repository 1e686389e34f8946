"""A vision tower as llama.cpp's `mmproj` file."""

import dataclasses
import re
from collections.abc import Iterator

import gguf

from fnx.errors import FnxError
from fnx.vision_config import VisionConfig
from fnx.weights.formats.gguf import tower as gguf_tower
from fnx.weights.formats.gguf.writing.tensors import Stored
from fnx.weights.formats.matrices import Matrix, flat_shape
from fnx.weights.tower import StoredTower
from fnx.weights.tree import TOWER

ARCHITECTURE = "clip"
_ACTIVATIONS = {"gelu_pytorch_tanh": "use_gelu", "gelu_new": "use_gelu", "silu": "use_silu"}


def add_keys(writer: gguf.GGUFWriter, tower: StoredTower) -> None:
  config = tower.config
  usual = dataclasses.replace(config, rope_theta=VisionConfig.rope_theta, temporal_patch_size=2)
  if config != usual or config.hidden_act not in _ACTIVATIONS:
    raise FnxError(
      "GGUF has no keys for this tower's rope_theta, temporal_patch_size or hidden_act"
    )
  writer.add_type("mmproj")
  writer.add_clip_has_vision_encoder(True)
  writer.add_clip_projector_type(gguf_tower.PROJECTOR)
  writer.add_bool(f"clip.{_ACTIVATIONS[config.hidden_act]}", True)
  for ours, theirs in gguf_tower.KEYS.items():
    writer.add_uint32(f"clip.vision.{theirs}", getattr(config, ours))
  writer.add_vision_image_size(config.grid_side * config.patch_size)
  writer.add_vision_spatial_merge_size(config.spatial_merge_size)
  writer.add_vision_attention_layernorm_eps(1e-6)
  writer.add_vision_is_deepstack_layers([False] * config.depth)
  means, deviations, least, most = tower.processor.as_usual()
  writer.add_vision_image_mean(means)
  writer.add_vision_image_std(deviations)
  writer.add_uint32("clip.vision.image_min_pixels", least)
  writer.add_uint32("clip.vision.image_max_pixels", most)


def tensors(tower: StoredTower) -> Iterator[Stored]:
  for name, tensor in tower.tensors.items():
    if len(tensor.shape) == 5:
      for frame, own in enumerate(gguf_tower.FRAMES):
        values = tensor[:][:, :, frame]
        yield Stored(own, values.shape, Matrix.of(values, *flat_shape(values.shape)), False)
    else:
      may_be_narrow = len(tensor.shape) == 2 and "pos_embed" not in name
      matrix = Matrix.of(tensor, *flat_shape(tensor.shape))
      yield Stored(_stored_name(name), tensor.shape, matrix, may_be_narrow)


def _stored_name(name: str) -> str:
  module, _, leaf = name.removeprefix(TOWER).rpartition(".")
  theirs = {own: key for key, own in (gguf_tower.MODULES | gguf_tower.IN_BLOCK).items()}
  if in_block := re.fullmatch(r"blocks\.(\d+)\.(.*)", module):
    return f"v.blk.{in_block[1]}.{theirs[in_block[2]]}.{leaf}"
  return f"{theirs[module]}.{leaf}"
