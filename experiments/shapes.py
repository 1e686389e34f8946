"""Model shapes for benchmarks."""

import dataclasses

from fnx.config import Config, Rope

# The published widths, with 4 of 48 layers, 64 of 512 experts and a twelfth of the vocabulary.
# A token does about a twelfth of the real model's work.
SLICE = Config(
  vocab_size=20_736,
  hidden_size=2560,
  layer_types=("linear_attention",) * 3 + ("full_attention",),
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
)

NARROW = dataclasses.replace(
  SLICE, hidden_size=256, ple_embed_dim=256, num_experts=16, ngram_vocab_size_base=1000
)
