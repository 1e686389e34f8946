"""transformers, as the outside opinion on what the model computes."""

import functools
from unittest import mock

import numpy as np
import torch
from transformers import Qwen4ExpConfig, Qwen4ExpForConditionalGeneration
from transformers.models.qwen4_exp import modeling_qwen4_exp

# No dimension is a round number, and there are two PLE layers.
TEXT_CONFIG = {
  "vocab_size": 211,
  "hidden_size": 22,
  "num_hidden_layers": 3,
  "layer_types": ["linear_attention", "full_attention", "linear_attention"],
  "eos_token_id": 7,
  "hc_count": 3,
  "hc_lowrank": 5,
  "linear_num_key_heads": 3,
  "linear_num_value_heads": 6,
  "linear_key_head_dim": 7,
  "linear_value_head_dim": 5,
  "linear_conv_kernel_dim": 3,
  "output_gate_type": "sigmoid",
  "num_attention_heads": 6,
  "num_key_value_heads": 3,
  "head_dim": 14,
  "rope_parameters": {"rope_type": "default", "rope_theta": 7e3, "partial_rotary_factor": 0.43},
  "indexer_n_heads": 3,
  "indexer_kv_heads": 1,
  "indexer_head_dim": 9,
  "indexer_budget": 9,
  "indexer_compress_ratio": 3,
  "num_experts": 7,
  "num_experts_per_tok": 3,
  "moe_intermediate_size": 11,
  "shared_expert_intermediate_size": 13,
  "ple_layer_ids": [1, 3],
  "ple_embed_dim": 27,
  "ple_conv_kernel_size": 3,
  "ngram_size": 4,
  "heads_per_ngram": 3,
  "ngram_vocab_size_base": 53,
  "make_ngram_vocab_size_divisible_by": 7,
  "split_ngram_parts": 3,
}
_VISION = {"depth": 0, "hidden_size": 8, "num_heads": 1, "patch_size": 2, "out_hidden_size": 22}
MARKS = {
  "image_token_id": 210,
  "video_token_id": 209,
  "vision_start_token_id": 208,
  "vision_end_token_id": 207,
}


def write_random_checkpoint(folder, tower=None, **changes):
  """transformers builds the model and saves it; every weight is then drawn, none left at zero."""
  torch.manual_seed(0)
  config = Qwen4ExpConfig(
    text_config={**TEXT_CONFIG, **changes},
    vision_config={**_VISION, "num_position_embeddings": 4, **(tower or {})},
    tie_word_embeddings=changes.get("tie_word_embeddings", False),
    **(MARKS if tower else {}),
  )
  model = Qwen4ExpForConditionalGeneration(config)
  with torch.no_grad():
    for name, weight in model.named_parameters():
      mean = 1.0 if name.endswith("linear_attn.norm.weight") else -2.0 * name.endswith("dt_bias")
      weight.normal_(mean, 0.2 if weight.ndim == 1 else weight.shape[-1] ** -0.5)
  model.to(torch.bfloat16).save_pretrained(folder)


def example_tokens(count=45):
  tokens = np.random.default_rng(0).integers(TEXT_CONFIG["vocab_size"], size=count)
  tokens[[11, 12, 30]] = TEXT_CONFIG["eos_token_id"]
  return tokens


def load(folder, dtype="float32"):
  model, report = Qwen4ExpForConditionalGeneration.from_pretrained(
    folder,
    dtype=getattr(torch, dtype),
    experts_implementation="eager",  # the grouped kernel refuses odd widths
    output_loading_info=True,
  )
  assert not [name for name in report["missing_keys"] if not name.startswith("model.visual.")]
  return model


def stable_ties():
  """Equal indexer scores go to the earlier block, as in fnx."""
  stable = functools.partial(modeling_qwen4_exp.select_topk_indices, deterministic=True)
  return mock.patch.object(modeling_qwen4_exp, "select_topk_indices", stable)


def run(model, tokens):
  with stable_ties():
    return model.eval()(torch.tensor(tokens).long()[None]).logits[0].float()


def logits(folder, tokens, dtype="float32"):
  model = load(folder, dtype)
  with torch.inference_mode():
    return run(model, tokens).numpy()
