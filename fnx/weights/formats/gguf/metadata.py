"""The config that a GGUF file's metadata stands for."""

import logging
from typing import Any

import numpy as np

from fnx.config import LINEAR, SPARSE, Config, unread_rope_settings
from fnx.errors import FnxError, check_integer
from fnx.ple import ngram_hashes
from fnx.storage.gguf_files import Blocks
from fnx.vision_config import VisionTokens
from fnx.weights.formats.matrices import peek
from fnx.weights.formats.unapplied import Unapplied

ARCHITECTURE = "qwen4exp"
KEYS = {
  "hidden_size": "embedding_length",
  "max_position_embeddings": "context_length",
  "hc_count": "hyper_connection.count",
  "hc_lowrank": "hyper_connection.low_rank",
  "linear_num_key_heads": "ssm.group_count",
  "linear_num_value_heads": "ssm.time_step_rank",
  "linear_key_head_dim": "ssm.state_size",
  "linear_conv_kernel_dim": "ssm.conv_kernel",
  "num_attention_heads": "attention.head_count",
  "num_key_value_heads": "attention.head_count_kv",
  "head_dim": "attention.key_length",
  "rope_theta": "rope.freq_base",
  "indexer_n_heads": "attention.indexer.head_count",
  "indexer_head_dim": "attention.indexer.key_length",
  "indexer_budget": "attention.indexer.top_k",
  "num_experts": "expert_count",
  "num_experts_per_tok": "expert_used_count",
  "moe_intermediate_size": "expert_feed_forward_length",
  "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
PLE_KEYS = {
  "ple_conv_kernel_size": "ple.conv_kernel",
  "ngram_size": "ple.ngram_size",
  "heads_per_ngram": "ple.heads_per_ngram",
  "eos_token_id": "ple.eos_token_id",
}
# Keys that are not listed have a config's name for them already.
_SCALING_KEYS = {
  "original_context_length": "original_max_position_embeddings",
  "yarn_attn_factor": "attention_factor",
  "yarn_beta_fast": "beta_fast",
  "yarn_beta_slow": "beta_slow",
  "yarn_ext_factor": "extrapolation_factor",
  "yarn_truncate": "truncate",
}
# Keys that fnx does not read, with the values that mean what it does.
_UNAPPLIED = {
  "expert_weights_scale": (0, 1),
  "expert_weights_norm": (True,),
  "expert_gating_func": (0, 1),
  "tokenizer.ggml.add_bos_token": (False,),
  "tokenizer.ggml.add_eos_token": (False,),
}
_SPELLINGS = {
  "image_token_id": "<|image_pad|>",
  "video_token_id": "<|video_pad|>",
  "vision_start_token_id": "<|vision_start|>",
  "vision_end_token_id": "<|vision_end|>",
}
_PUBLISHED_BLOCK = 4
_PUBLISHED_SHARDS = 128
_PUBLISHED_PADDING = 128

Metadata = dict[str, Any]


def config(metadata: Metadata, tensors: dict[str, Blocks]) -> tuple[Config, Unapplied]:
  if (architecture := metadata.get("general.architecture")) != ARCHITECTURE:
    raise FnxError(f"the architecture is {architecture!r}, but fnx runs only {ARCHITECTURE!r}")
  if metadata.get("general.type") == "adapter":
    raise FnxError("this GGUF file is a LoRA adapter; fnx applies only those in PEFT's format")
  own = {key.removeprefix(f"{ARCHITECTURE}."): value for key, value in metadata.items()}
  try:
    fields = _fields(own, tensors)
    found = Config.from_dict(fields)
    for hash_ in ngram_hashes(found):
      stored = own["ple.layer_multipliers"], own["ple.head_vocab_sizes"], own["ple.head_offsets"]
      if not all(map(np.array_equal, stored, (hash_.multipliers, hash_.sizes, hash_.offsets))):
        raise FnxError("the n-gram hash in the GGUF metadata is not that of the default seed")
  except KeyError as error:
    raise FnxError(f"the GGUF metadata lacks {ARCHITECTURE}.{error.args[0]}") from error
  except (TypeError, IndexError, ZeroDivisionError) as error:
    raise FnxError(f"the GGUF metadata holds a bad value: {error}") from error
  return found, _unapplied(own, fields)


def vision_tokens(metadata: Metadata) -> VisionTokens:
  """Only the pad has a key. The others are looked up in the vocabulary."""
  listed = metadata.get("tokenizer.ggml.tokens")
  tokens = listed if isinstance(listed, list) else []
  ids = {name: tokens.index(spelt) for name, spelt in _SPELLINGS.items() if spelt in tokens}
  pad = metadata.get(f"{ARCHITECTURE}.ple.image_token_id", ids.get("image_token_id"))
  return VisionTokens.from_dict(ids | {"image_token_id": pad})


def _fields(own: Metadata, tensors: dict[str, Blocks]) -> dict[str, Any]:
  layers = own["block_count"] - own.get("nextn_predict_layers", 0)
  check_integer("block_count", layers, 1, max(len(tensors), 1))
  block = max(own["attention.compress_ratios"])
  if not block:
    logging.getLogger("fnx").warning(
      "This file's compress_ratios are all 0, so llama.cpp runs it with dense attention."
      " fnx selects blocks of 4 keys, as the model was trained to."
    )
  fields = {ours: own[theirs] for ours, theirs in KEYS.items()} | {
    "model_type": "qwen4_exp_text",
    "vocab_size": peek(tensors, "token_embd.weight").shape[0],
    "tie_word_embeddings": "output.weight" not in tensors,
    "layer_types": [
      SPARSE if any(f"blk.{i}.attn_{x}.weight" in tensors for x in ("q", "output")) else LINEAR
      for i in range(layers)
    ],
    "rms_norm_eps": _as_written(own["attention.layer_norm_rms_epsilon"]),
    "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
    "output_gate_type": "sigmoid",  # GGUF has no key for it
    "partial_rotary_factor": own["rope.dimension_count"] / own["attention.key_length"],
    "indexer_compress_ratio": block or _PUBLISHED_BLOCK,
    "split_ngram_parts": _PUBLISHED_SHARDS,
    "rope_parameters": {"mrope_section": own.get("rope.dimension_sections")},
    "rope_scaling": _rope_scaling(own),
  }
  if own.get("ple.layers"):
    sizes = own["ple.head_vocab_sizes"]
    rows = peek(tensors, "per_layer_token_embd.weight").shape[0]
    is_usual = rows == sum(sizes) + -sum(sizes) % _PUBLISHED_PADDING
    fields |= {
      "ple_layer_ids": [layer + 1 for layer in own["ple.layers"]],
      "ple_embed_dim": own["embedding_length_per_layer_input"] * len(sizes),
      **{ours: own[theirs] for ours, theirs in PLE_KEYS.items()},
      "ngram_vocab_size_base": sizes[0],
      "make_ngram_vocab_size_divisible_by": _PUBLISHED_PADDING if is_usual else rows,
    }
  return fields


def _rope_scaling(own: Metadata) -> dict[str, Any]:
  """Under the names of a config. With a factor and no type, llama.cpp scales linearly."""
  scaling = {
    _SCALING_KEYS.get(name, name): _as_written(value)
    for key, value in own.items()
    if (name := key.removeprefix("rope.scaling.")) != key and name != "finetuned"
  }
  kind = scaling.pop("type", "linear")
  if kind == "none" or (kind == "linear" and scaling.get("factor", 1) in (0, 1)):
    kind = "default"
    scaling.pop("factor", None)
  return scaling | {"rope_type": kind}


def _as_written(value: Any) -> Any:
  """The shortest decimal that rounds to a float32, which is what the source's config held."""
  return float(str(np.float32(value))) if isinstance(value, float) else value


def _unapplied(own: Metadata, fields: dict[str, Any]) -> Unapplied:
  odd = [key for key, usual in _UNAPPLIED.items() if own.get(key, usual[0]) not in usual]
  found = {key.rpartition(".")[2]: f"{key} = {own[key]!r}" for key in odd}
  found |= unread_rope_settings(fields)
  return {key: f"{what} in the GGUF metadata" for key, what in found.items()}
