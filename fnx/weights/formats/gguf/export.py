"""Writing weights for llama.cpp, so that it can be timed and checked on the same model."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from flax import traverse_util
from tqdm import tqdm

from fnx.config import SPARSE, Config
from fnx.errors import FnxError
from fnx.ple import ngram_hashes
from fnx.storage import staging
from fnx.storage.paths import user_path
from fnx.validation.arguments import checked
from fnx.weights.formats.gguf import metadata as gguf_metadata
from fnx.weights.formats.gguf import names as gguf_names
from fnx.weights.tower import vision_tokens
from fnx.weights.tree import TRUNK, Weights, is_matrix, on_host, published_name


@checked
def write_gguf(weights: Weights, path: str | os.PathLike[str]) -> None:
  """The trunk and the table in BF16, with no tokenizer, head or tower. It needs room for a copy."""
  config = weights.config
  target = user_path(path)
  if len(config.ple_layer_ids) > 1 or config.output_gate_type != "sigmoid":
    raise FnxError("GGUF has no keys for several PLE layers, or for a gate other than a sigmoid")
  if target.exists():
    raise FnxError(f"{path} exists already")
  writer = gguf.GGUFWriter(None, gguf_metadata.ARCHITECTURE)
  writer.add_tokenizer_model("none")
  add_config(writer, config)
  if (pad := vision_tokens(weights.files).image_token_id) < config.vocab_size:
    writer.add_uint32(f"{gguf_metadata.ARCHITECTURE}.ple.image_token_id", pad)
  for name, values in tqdm(_tensors(weights), "converting", unit="tensor", delay=2, leave=False):
    kind_ = gguf.GGMLQuantizationType["F32" if values.dtype == np.float32 else "BF16"]
    writer.add_tensor(name, np.ascontiguousarray(values).view(np.uint8), raw_dtype=kind_)
  size = sum(tensor.nbytes for tensor in writer.tensors[0].values())
  with staging.replacing_by_path(target, size) as partial, contextlib.closing(writer):
    writer.write_header_to_file(partial)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def add_config(writer: gguf.GGUFWriter, config: Config) -> None:
  """With the types that llama.cpp insists on."""
  for key, value in _metadata(config).items():
    kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
    wide = gguf.GGUFValueType.UINT64 if re.match(r"ple\.(layer_|head_)", key) else None
    writer.add_key_value(f"{gguf_metadata.ARCHITECTURE}.{key}", value, kind, wide)


def _metadata(config: Config) -> dict[str, Any]:
  rope = config.rope_parameters
  if rope.rope_type != "default":
    raise FnxError("fnx writes no RoPE scaling to GGUF; llama.cpp takes it as a flag")
  fields = vars(config) | {"rope_theta": float(rope.rope_theta)}
  metadata = {theirs: fields[ours] for ours, theirs in gguf_metadata.KEYS.items()} | {
    "block_count": len(config.layer_types),
    "vocab_size": config.vocab_size,
    "attention.value_length": config.head_dim,
    "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    "attention.recurrent_layers": [kind != SPARSE for kind in config.layer_types],
    "attention.compress_ratios": [
      config.indexer_compress_ratio * (kind == SPARSE) for kind in config.layer_types
    ],
    "rope.dimension_count": config.rotary_dim,
    "rope.dimension_sections": [*rope.mrope_section, 0],
    "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
  }
  for hash_ in ngram_hashes(config):
    metadata |= {
      "embedding_length_per_layer_input": hash_.table_shape[1],
      "ple.layers": [config.ple_layer_ids[0] - 1],
      "ple.layer_multipliers": hash_.multipliers.tolist(),
      "ple.head_offsets": hash_.offsets.tolist(),
      "ple.head_vocab_sizes": hash_.sizes.tolist(),
      **{theirs: fields[ours] for ours, theirs in gguf_metadata.PLE_KEYS.items()},
    }
  return metadata


def _tensors(weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
  for shards in weights.table.shards:
    yield gguf_names.TABLE, np.concatenate([np.asarray(s, ml_dtypes.bfloat16) for s in shards])
  for path, parameter in traverse_util.flatten_dict(weights.params).items():
    if path[0] == "mtp":
      continue
    is_wide = is_matrix(path, parameter.shape) and path[-2] not in ("gate", "shared_expert_gate")
    values = np.asarray(on_host(parameter), ml_dtypes.bfloat16 if is_wide else np.float32)
    for stem, stored in as_stored(
      weights.config, published_name(path).removesuffix(".weight"), values
    ):
      yield stem + ".weight" * (path[-1] not in ("A_log", "dt_bias")), stored


def as_stored(config: Config, name: str, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
  """The GGUF tensors that a published one becomes. Names lack their ".weight"."""
  stems = {ours: theirs for theirs, ours in (gguf_names.IN_LAYER | gguf_names.IN_TRUNK).items()}
  prefix = ""
  if match := re.fullmatch(re.escape(TRUNK) + r"layers\.(\d+)\.(.*)", name):
    name = match[2]
    prefix = f"blk.{match[1]}."
  for part, converted in _converted(config, name, values).items():
    yield prefix + stems[part], converted


def _converted(config: Config, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
  module, _, part = name.rpartition(".")
  if part == "gate_up_proj":
    return dict(
      zip(
        ("mlp.switch_mlp.gate_proj", "mlp.switch_mlp.up_proj"), np.split(values, 2, 1), strict=True
      )
    )
  if part == "index_qk_proj":
    halves = np.split(values, [len(values) - config.indexer_head_dim])
    return dict(zip((f"{module}.q_proj", f"{module}.k_proj"), halves, strict=True))
  if part in ("conv1d", "shared_expert_gate"):
    values = values[:, 0] if part == "conv1d" else values[0]
  if module == "linear_attn" and part != "norm":
    axis = int(part == "out_proj")
    size = gguf_names.head_size(config, part)
    order = np.argsort(gguf_names.head_order(config))[:, None] * size + np.arange(size)
    start = values.shape[axis] - order.size
    values = values.take(np.concatenate([np.arange(start), start + order.ravel()]), axis)
    values = -np.exp(values) if part == "A_log" else values
  elif "norm" in part and part != "norm":
    values = values + 1
  return {name.replace("mlp.experts", "mlp.switch_mlp"): values}
