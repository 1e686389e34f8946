"""GGUF's names for the tensors, and its order of DeltaNet's value heads."""

import re
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from fnx.config import LINEAR, Config
from fnx.weights.tree import TRUNK

T = TypeVar("T")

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
  "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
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


def published(config: Config, name: str, of_head: bool) -> str:
  stem = name.removesuffix(".weight")
  return _published_stem(config, stem, of_head) + name[len(stem) :]


def stored(config: Config, name: str) -> str:
  """The inverse of `published`, for a name that lacks its ".weight"."""
  last = len(config.layer_types)
  if match := re.fullmatch(rf"({re.escape(TRUNK)}|mtp\.)layers\.(\d+)\.(.*)", name):
    return f"blk.{match[2] if match[1] == TRUNK else last}.{_key_of(IN_LAYER, match[3])}"
  if name.startswith("mtp."):
    return f"blk.{last}.{_key_of(_IN_HEAD, name.removeprefix('mtp.'))}"
  return _key_of(IN_TRUNK, name)


def _key_of(names: Mapping[str, str], ours: str) -> str:
  """Where there are several, the last is the usual one."""
  return {own: theirs for theirs, own in names.items()}[ours]


def without_trunk_copies(stored: Mapping[str, T]) -> dict[str, T]:
  """Of a head's tensors. `output_hc_*` is its mixer only where it has no name of its own for it."""
  spare = ["nextn.embed_tokens.weight", "nextn.shared_head_head.weight"]
  parts = {name.split(".", 2)[-1] for name in stored}
  for part in _MIXER:
    own = {f"nextn.hc_head_{part}.weight", f"nextn.shared_head_{part}.weight"}
    spare += [f"output_hc_{part}.weight"] * bool(own & parts)
  return {name: x for name, x in stored.items() if not name.endswith(tuple(spare))}


def _published_stem(config: Config, stem: str, of_head: bool) -> str:
  if not (match := re.fullmatch(r"blk\.(\d+)\.(.*)", stem)):
    name = IN_TRUNK.get(stem, stem)
    return name.replace(TRUNK, "mtp.") if of_head else name
  layer = int(match[1])
  part = match[2]
  if of_head and part in _IN_HEAD:
    return f"mtp.{_IN_HEAD[part]}"
  prefix = "mtp.layers.0." if of_head else f"{TRUNK}layers.{layer}."
  if part == "attn_qkv" and config.layer_types[layer : layer + 1] != (LINEAR,):
    return f"{prefix}self_attn.qkv_proj"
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
