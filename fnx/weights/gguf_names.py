"""GGUF's names for the tensors, and its order of DeltaNet's value heads."""

import re

import numpy as np

from fnx.config import Config
from fnx.weights.tree import TRUNK

TABLE = "per_layer_token_embd.weight"
_MIXER = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
IN_LAYER = {
  **{
    f"hc_{theirs}_{part}": f"{ours}_hyper_connection.{name}"
    for theirs, ours in (("attn", "attn"), ("ffn", "mlp"))
    for part, name in {**_MIXER, "inject": "block_inject_weight"}.items()
  },
  **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
  **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
  **{f"indexer.{x}_norm": f"self_attn.indexer.{x}_layernorm" for x in "qk"},
  **{f"indexer.{x}_proj": f"self_attn.indexer.{x}_proj" for x in "qk"},
  **{f"ffn_{x}_exps": f"mlp.switch_mlp.{x}_proj" for x in ("gate", "up", "down")},
  **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
  **{f"ple_norm_{x}": f"ple.norm_{x}" for x in ("key", "query", "conv")},
  "attn_output": "self_attn.o_proj",
  "attn_qkv": "linear_attn.in_proj_qkv",
  "attn_gate": "linear_attn.in_proj_z",
  "ssm_alpha": "linear_attn.in_proj_a",
  "ssm_beta": "linear_attn.in_proj_b",
  "ssm_out": "linear_attn.out_proj",
  "ssm_conv1d": "linear_attn.conv1d",
  "ssm_norm": "linear_attn.norm",
  "ssm_a": "linear_attn.A_log",
  "ssm_dt.bias": "linear_attn.dt_bias",
  "ffn_gate_inp": "mlp.gate",
  "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
  "ple_key": "ple.key_proj",
  "ple_value": "ple.value_proj",
  "ple_conv1d": "ple.conv1d",
}
IN_TRUNK = {
  "token_embd": f"{TRUNK}embed_tokens",
  "output": "lm_head",
  **{f"output_hc_{part}": f"{TRUNK}hyper_connection_mixer.{name}" for part, name in _MIXER.items()},
}
_IN_HEAD = {
  "nextn.enorm": "pre_fc_norm_embedding",
  "nextn.hnorm": "pre_fc_norm_hidden",
  "nextn.eh_proj": "eh_proj",
  "nextn.shared_head_norm": "hyper_connection_mixer.hc_norm",
  **{f"nextn.hc_head_{part}": f"hyper_connection_mixer.{name}" for part, name in _MIXER.items()},
}


def published(config: Config, stem: str, is_sidecar: bool) -> str:
  if not (match := re.fullmatch(r"blk\.(\d+)\.(.*)", stem)):
    name = IN_TRUNK.get(stem, stem)
    return name.replace(TRUNK, "mtp.") if is_sidecar and stem.startswith("output_hc") else name
  layer, part = int(match[1]), match[2]
  if layer == len(config.layer_types) and part in _IN_HEAD:
    return f"mtp.{_IN_HEAD[part]}"
  prefix = "mtp.layers.0." if layer == len(config.layer_types) else f"{TRUNK}layers.{layer}."
  return prefix + IN_LAYER[part] if part in IN_LAYER else stem


def head_order(config: Config) -> list[int]:
  """Where each published head lies. GGUF lists every key head's first, then every second, ..."""
  return (
    np.arange(config.linear_num_value_heads)
    .reshape(-1, config.linear_num_key_heads)
    .T.ravel()
    .tolist()
  )


def head_size(config: Config, part: str) -> int:
  """The rows or columns that one value head has in a DeltaNet tensor."""
  is_scalar = part in ("A_log", "dt_bias", "in_proj_a", "in_proj_b")
  return 1 if is_scalar else config.linear_value_head_dim
