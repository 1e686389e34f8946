"""The trace format: a safetensors file of [T, ...] arrays, named after the checkpoint's modules."""

import re
from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from fnx.errors import FnxError, check_version
from fnx.model import vision
from fnx.storage import tensor_files
from fnx.storage.paths import UserPath, seekable, user_path
from fnx.storage.staging import write_file
from fnx.validation.arguments import checked
from fnx.weights.formats.safetensors.folders import TRACE_KEY
from fnx.weights.tree import TOWER

_VERSION = "1"
IMAGE_INDICES = "image_indices"  # where the images' tokens lie among all the tokens

Activations = Mapping[str, np.ndarray]


class Recording(dict[str, np.ndarray]):
  """A trace's arrays by name. If fnx made it, it also says on what."""

  backend: str | None = None
  arithmetic: int | None = None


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
  "position_ids",
  "embed_tokens",
  "pre_fc_norm_hidden",
  "pre_fc_norm_embedding",
  "fc_hidden",
  "fc_embedding",
]
_AFTER = [*_within("hyper_connection_mixer", _MIX), "hyper_connection_mixer", "lm_head"]
_NAME = re.compile(r"(model\.language_model\.|mtp\.|(?=lm_head))(?:layers\.(\d+)\.?)?(.*)")
_TOWER_NAME = re.compile(r"(model\.visual\.)(?:blocks\.(\d+)\.?)?(.*)")


def place(name: str) -> tuple[int, ...] | None:
  """A key that sorts names in the order of computation, or None for a name outside the format."""
  if not (found := _NAME.fullmatch(name) or _TOWER_NAME.fullmatch(name)):
    return None
  owner, layer, part = found.groups()
  network = {TOWER: -1, "mtp.": 1}.get(owner, 0)
  for stage, parts in enumerate(vision.TRACED if owner == TOWER else (_BEFORE, _IN_LAYER, _AFTER)):
    if part in parts and (stage == 1) == (layer is not None):
      return network, stage, int(layer or 0), parts.index(part)
  return None


def layer_of(name: str) -> str:
  """A short label for the layer that holds `name`."""
  name = name.removeprefix("model.").removeprefix("language_model.")
  found = re.match(r"mtp|layers\.\d+|visual\.blocks\.\d+|visual\.\w+|\w+", name)
  return found[0] if found else name


def rows_of(trace: Activations, name: str) -> np.ndarray:
  """Float64 [positions, values], whatever axes and dtype the writer kept.

  Of the vision tower, a token's row holds all its patches. That of a token of text holds zeros.
  """
  count = np.size(trace["tokens"])
  if not name.startswith(TOWER):
    return _in_rows(trace, name, count - name.startswith("mtp."))
  indices = np.ravel(trace.get(IMAGE_INDICES, ()))
  if not len(indices) or not np.isin(indices, np.arange(count)).all():
    raise FnxError(f"{name} needs {IMAGE_INDICES}, the places of the images' tokens")
  own = _in_rows(trace, name, len(indices))
  rows = np.zeros((count, own.shape[1]))
  rows[indices.astype(int)] = own
  return rows


def _in_rows(trace: Activations, name: str, count: int) -> np.ndarray:
  array = np.asarray(trace[name])
  if not count:
    return np.zeros((0, 1))
  if array.size % count or not array.size:
    raise FnxError(
      f"{name} has shape {list(array.shape)}, which is not one row for each of {count}"
    )
  return array.reshape(count, -1).astype(np.float64)


@checked
def write_trace(path: UserPath, trace: Mapping[str, np.ndarray]) -> None:
  arrays = {name: np.ascontiguousarray(array) for name, array in trace.items()}
  named = {key: str(x) for key in ("backend", "arithmetic") if (x := getattr(trace, key, None))}
  write_file(user_path(path), safetensors.numpy.save(arrays, {TRACE_KEY: _VERSION, **named}))


@checked
def read_trace(path: UserPath) -> Recording:
  """A file without a version, as another engine may write, is taken to be of the first."""
  try:
    with seekable(path) as on_disk:
      opened = tensor_files.open_file(on_disk)
  except FnxError as error:
    raise FnxError(f"{path} is not a readable safetensors file: {error}") from error
  check_version(path, opened.metadata.get(TRACE_KEY, _VERSION), _VERSION)
  if "tokens" not in opened.tensors:
    raise FnxError(f"{path} is not a trace: it has no tensor named tokens")
  trace = Recording({name: np.asarray(tensor) for name, tensor in opened.tensors.items()})
  trace.backend = opened.metadata.get("backend")
  if re.fullmatch("[0-9]{1,9}", version := str(opened.metadata.get("arithmetic"))):
    trace.arithmetic = int(version)
  return trace
