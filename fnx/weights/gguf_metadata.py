"""The config and the tokenizer that a GGUF file's metadata stands for."""

import json
import logging
from typing import Any

import gguf
import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from fnx.config import LINEAR, SPARSE, Config
from fnx.errors import FnxError, check_integer, one_line
from fnx.ple import ngram_hashes
from fnx.storage.gguf_files import Blocks
from fnx.weights.matrices import peek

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
_PUBLISHED_BLOCK, _PUBLISHED_SHARDS, _PUBLISHED_PADDING = 4, 128, 128
# How the published tokenizer.json cuts text, by the name that GGUF has for it.
_LETTERS = {"qwen2": r"\p{L}", "qwen35": r"\p{L}\p{M}"}
_SPLIT = (
  r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|\p{N}| ?[^\sLETTER\p{N}]+[\r\n]*"
  r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

Metadata = dict[str, Any]


def config(metadata: Metadata, tensors: dict[str, Blocks]) -> Config:
  if (architecture := metadata.get("general.architecture")) != ARCHITECTURE:
    raise FnxError(f"the architecture is {architecture!r}, but fnx runs only {ARCHITECTURE!r}")
  own = {key.removeprefix(f"{ARCHITECTURE}."): value for key, value in metadata.items()}
  try:
    found = Config.from_dict(_fields(own, tensors))
    for hash_ in ngram_hashes(found):
      stored = own["ple.layer_multipliers"], own["ple.head_vocab_sizes"], own["ple.head_offsets"]
      if not all(map(np.array_equal, stored, (hash_.multipliers, hash_.sizes, hash_.offsets))):
        raise FnxError("the n-gram hash in the GGUF metadata is not that of the default seed")
  except KeyError as error:
    raise FnxError(f"the GGUF metadata lacks {ARCHITECTURE}.{error.args[0]}") from error
  except (TypeError, IndexError, ZeroDivisionError) as error:
    raise FnxError(f"the GGUF metadata holds a bad value: {error}") from error
  return found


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
      SPARSE if f"blk.{i}.attn_q.weight" in tensors else LINEAR for i in range(layers)
    ],
    "rms_norm_eps": float(str(np.float32(own["attention.layer_norm_rms_epsilon"]))),
    "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
    "output_gate_type": "sigmoid",  # GGUF has no key for it
    "partial_rotary_factor": own["rope.dimension_count"] / own["attention.key_length"],
    "indexer_compress_ratio": block or _PUBLISHED_BLOCK,
    "split_ngram_parts": _PUBLISHED_SHARDS,
  }
  if own.get("rope.scaling.type", "none") != "none":
    fields["rope_scaling"] = {
      "rope_type": own["rope.scaling.type"],
      "factor": own.get("rope.scaling.factor"),
      "original_max_position_embeddings": own.get("rope.scaling.original_context_length"),
    }
  if own.get("ple.layers"):
    sizes, rows = own["ple.head_vocab_sizes"], peek(tensors, "per_layer_token_embd.weight").shape[0]
    is_usual = rows == sum(sizes) + -sum(sizes) % _PUBLISHED_PADDING
    fields |= {
      "ple_layer_ids": [layer + 1 for layer in own["ple.layers"]],
      "ple_embed_dim": own["embedding_length_per_layer_input"] * len(sizes),
      **{ours: own[theirs] for ours, theirs in PLE_KEYS.items()},
      "ngram_vocab_size_base": sizes[0],
      "make_ngram_vocab_size_divisible_by": _PUBLISHED_PADDING if is_usual else rows,
    }
  return fields


def small_files(metadata: Metadata, config: Config) -> dict[str, bytes]:
  """The files that would lie beside the published checkpoint."""
  ends = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot"))
  stops = sorted({config.eos_token_id, *(end for end in ends if end is not None)})
  sampling = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
  settings = {ours: metadata.get(f"general.sampling.{theirs}") for ours, theirs in sampling.items()}
  files = {"generation_config.json": json.dumps({"eos_token_id": stops, **settings})}
  if "tokenizer.chat_template" in metadata:
    files["chat_template.jinja"] = metadata["tokenizer.chat_template"]
  kind = metadata.get("tokenizer.ggml.model", "none"), metadata.get("tokenizer.ggml.pre")
  if kind[0] == "gpt2" and kind[1] in _LETTERS:
    try:
      files["tokenizer.json"] = _tokenizer(metadata).to_str()
    except Exception as error:  # the library raises bare exceptions
      raise FnxError(f"the GGUF file's tokenizer is damaged: {one_line(error)}") from error
  elif kind[0] != "none":
    logging.getLogger("fnx").warning("The tokenizer %s is unknown: prompts must be ids.", kind)
  return {name: text.encode() for name, text in files.items()}


def _tokenizer(metadata: Metadata) -> Tokenizer:
  tokens, types, merges, name = (
    metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "merges", "pre")
  )
  vocabulary = {
    token: id_ for id_, token in enumerate(tokens) if types[id_] != gguf.TokenType.UNUSED
  }
  tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(merge.split(" ")) for merge in merges]))
  split = pre_tokenizers.Split(Regex(_SPLIT.replace("LETTER", _LETTERS[name])), "isolated")
  as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
  tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
  tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
  tokenizer.add_tokens(
    [
      AddedToken(token, special=kind == gguf.TokenType.CONTROL, normalized=False)
      for token, kind in zip(tokens, types, strict=True)
      if kind in (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    ]
  )
  return tokenizer
