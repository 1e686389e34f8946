"""A config as GGUF's metadata."""

import re
from typing import Any

import gguf

from fnx.config import SPARSE, Config
from fnx.errors import FnxError
from fnx.ple import ngram_hashes
from fnx.weights.formats.gguf import metadata as gguf_metadata

_ASSUMED = {"output_gate_type": "sigmoid", "norm_topk_prob": True, "seed": Config.seed}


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
  if len(config.ple_layer_ids) > 1:
    raise FnxError("GGUF has no keys for several PLE layers")
  for name, assumed in _ASSUMED.items():
    if getattr(config, name) != assumed:
      raise FnxError(f"GGUF has no key for {name}, so it must be {assumed!r}")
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
