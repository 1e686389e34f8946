"""The trace format: a safetensors file of [T, ...] arrays, named after the checkpoint's modules."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy the bfloat16 that other engines write)
import numpy as np
import safetensors
import safetensors.numpy

from fnx.errors import FnxError, check_version, one_line
from fnx.storage.staging import replacing_file

_VERSION = "1"


def _within(module: str, parts: str) -> list[str]:
  return [f"{module}.{part}" for part in parts.split()]


_MIX = "hc_norm input_mix_weight_down input_mix_weight_up"
# What a layer records, with every name after those that feed it. "" is the layer's own output.
_IN_LAYER = [
  *_within("ple", "ple_embedding.row_ids ple_embedding key_proj norm_key norm_query value_proj"),
  *_within("ple", "norm_conv conv1d"),
  *_within("attn_hyper_connection", f"{_MIX} block_inject_weight"),
  *_within("linear_attn", "in_proj_qkv conv1d in_proj_a in_proj_b in_proj_z norm out_proj"),
  *_within("self_attn", "q_proj k_proj v_proj q_norm k_norm"),
  *_within("self_attn.indexer", "index_qk_proj q_layernorm scores blocks"),
  "self_attn.o_proj",
  *_within("mlp_hyper_connection", f"{_MIX} block_inject_weight"),
  *_within("mlp", "gate gate.experts shared_expert_gate"),
  *_within("mlp.shared_expert", "gate_proj up_proj down_proj"),
  "mlp",
  "",
]
_BEFORE = [
  "embed_tokens",
  "pre_fc_norm_hidden",
  "pre_fc_norm_embedding",
  "fc_hidden",
  "fc_embedding",
]
_AFTER = [*_within("hyper_connection_mixer", _MIX), "hyper_connection_mixer", "lm_head"]
_NAME = re.compile(r"(model\.language_model\.|mtp\.|(?=lm_head))(?:layers\.(\d+)\.?)?(.*)")


def place(name: str) -> tuple[int, ...] | None:
  """A key that sorts names in the order of computation, or None for a name outside the format."""
  if not (found := _NAME.fullmatch(name)):
    return None
  owner, layer, part = found.groups()
  for stage, parts in enumerate((_BEFORE, _IN_LAYER, _AFTER)):
    if part in parts and (parts is _IN_LAYER) == (layer is not None):
      return owner == "mtp.", stage, int(layer or 0), parts.index(part)
  return None


def layer_of(name: str) -> str:
  """A short label for the layer that holds `name`."""
  name = name.removeprefix("model.language_model.")
  found = re.match(r"mtp|layers\.\d+|\w+", name)
  return found[0] if found else name


def write_trace(path: str | os.PathLike[str], trace: Mapping[str, np.ndarray]) -> None:
  arrays = {name: np.ascontiguousarray(array) for name, array in trace.items()}
  with replacing_file(Path(path)) as file:
    file.write(safetensors.numpy.save(arrays, metadata={"fnx_trace_version": _VERSION}))


def read_trace(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
  """A file without a version, as another engine may write, is taken to be of the first."""
  try:
    with safetensors.safe_open(path, "numpy") as file:
      version = (file.metadata() or {}).get("fnx_trace_version", _VERSION)
      check_version(path, version, _VERSION)
      if "tokens" not in file.offset_keys():
        raise FnxError(f"{path} is not a trace: it has no tensor named tokens")
      return {name: file.get_tensor(name) for name in file.offset_keys()}
  except (safetensors.SafetensorError, OSError) as error:
    raise FnxError(f"{path} is not a readable safetensors file: {one_line(error)}") from error
