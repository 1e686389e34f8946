"""Writes a vision tower as llama.cpp's converter lays it out, with the `gguf` library's names."""

import gguf
import numpy as np

from fnx.weights import StoredTower

_IN_MERGER = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}


def write(path, weights, kind, projector=gguf.VisionProjectorType.QWEN3VL):
  stored = StoredTower(weights)
  config = stored.config
  writer = gguf.GGUFWriter(path, "clip")
  writer.add_clip_has_vision_encoder(True)
  writer.add_clip_projector_type(projector)
  writer.add_vision_block_count(config.depth)
  writer.add_vision_embedding_length(config.hidden_size)
  writer.add_vision_feed_forward_length(config.intermediate_size)
  writer.add_vision_head_count(config.num_heads)
  writer.add_vision_patch_size(config.patch_size)
  writer.add_vision_image_size(config.grid_side * config.patch_size)
  writer.add_vision_projection_dim(config.out_hidden_size)
  writer.add_vision_spatial_merge_size(config.spatial_merge_size)
  writer.add_vision_attention_layernorm_eps(1e-6)
  writer.add_vision_use_gelu(True)
  writer.add_vision_is_deepstack_layers([False] * config.depth)
  writer.add_vision_image_mean([0.5] * 3)
  writer.add_vision_image_std([0.5] * 3)
  for name, values in _renamed(stored):
    is_matrix = values.ndim == 2 and "position" not in name
    own = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
    writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
  writer.write_header_to_file()
  writer.write_kv_data_to_file()
  writer.write_tensors_to_file()
  writer.close()


def _renamed(stored):
  names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, stored.config.depth)
  for name, tensor in stored.tensors.items():
    values = np.asarray(tensor, np.float32)
    module, _, leaf = name.removeprefix("model.").rpartition(".")
    if module.startswith("visual.merger."):
      yield f"{_IN_MERGER[module.split('.')[-1]]}.{leaf}", values
    elif values.ndim == 5:
      yield "v.patch_embd.weight", values[:, :, 0].copy()
      yield "v.patch_embd.weight.1", values[:, :, 1].copy()
    else:
      yield f"{names[module]}.{leaf}", values
