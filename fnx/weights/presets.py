"""Model shapes for random checkpoints."""

import dataclasses

from fnx.config import LINEAR, SPARSE, Config, Rope

# The published widths, with 4 of 48 layers, 64 of 512 experts and a twelfth of the vocabulary.
# A token does about a twelfth of the real model's work.
_SLICE = Config(
  vocab_size=20_736,
  hidden_size=2560,
  layer_types=(LINEAR, LINEAR, LINEAR, SPARSE),
  eos_token_id=20_735,
  max_position_embeddings=262_144,
  linear_num_value_heads=48,
  output_gate_type="sigmoid",
  num_attention_heads=24,
  rope_parameters=Rope(rope_theta=10_000_000, partial_rotary_factor=0.25),
  indexer_n_heads=4,
  indexer_head_dim=128,
  indexer_budget=2048,
  indexer_compress_ratio=4,
  num_experts=64,
  moe_intermediate_size=640,
  shared_expert_intermediate_size=640,
  ple_layer_ids=(2,),
  ple_embed_dim=2560,
  ngram_vocab_size_base=100_000,
  split_ngram_parts=8,
  mtp_num_hidden_layers=1,
)

# Every part, with a budget so small that selection starts at the 36th token.
_TINY = dataclasses.replace(
  _SLICE,
  vocab_size=512,
  hidden_size=128,
  eos_token_id=511,
  hc_lowrank=32,
  linear_num_key_heads=2,
  linear_num_value_heads=6,
  linear_key_head_dim=32,
  linear_value_head_dim=32,
  num_attention_heads=4,
  head_dim=64,
  indexer_head_dim=32,
  indexer_budget=32,
  num_experts=8,
  num_experts_per_tok=3,
  moe_intermediate_size=64,
  shared_expert_intermediate_size=64,
  ple_embed_dim=128,
  ngram_vocab_size_base=1000,
  split_ngram_parts=4,
)

PRESETS = {"tiny": _TINY, "slice": _SLICE}
