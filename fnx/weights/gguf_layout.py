"""llama.cpp's GGUF files: their names, and undoing what its converter did to the tensors."""

import functools
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from fnx.config import Config
from fnx.errors import FnxError
from fnx.ple.codecs import GgufBlocks
from fnx.ple.stored import StoredRows, Strip
from fnx.storage import gguf_blocks, gguf_files
from fnx.storage.files import unfinished
from fnx.storage.gguf_files import Blocks
from fnx.storage.quantised import Quantised, joined
from fnx.weights import gguf_metadata
from fnx.weights.found import Found
from fnx.weights.matrices import Matrix, Tensors, flat_shape, peek, reader, stacked
from fnx.weights.tree import TRUNK

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_TABLE = "per_layer_token_embd.weight"
_MIXER = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_IN_LAYER = {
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
_IN_TRUNK = {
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


def models_in(folder: Path) -> list[Path]:
  """The first file of each model, without draft heads and vision towers."""
  paths = sorted(folder.glob("[!.]*.gguf"))
  return list(
    dict.fromkeys(_parts(p)[0] for p in paths if not p.name.startswith(("mtp-", "mmproj")))
  )


def head_beside(path: Path) -> Path | None:
  """Each quantisation of a model often has a folder of its own, with the heads one level up."""
  patterns = ["mtp-*.gguf", *(["../mtp-*.gguf"] if path.parent.name in path.name else [])]
  heads = [head for pattern in patterns for head in sorted(path.parent.glob(pattern))]
  return heads[0] if heads else None


def find(path: Path) -> Found:
  metadata, stored = _open_parts(path)
  config = gguf_metadata.config(metadata, stored)
  rows = [_table(peek(stored, _TABLE))] if config.ple_layer_ids else []
  stored.pop(_TABLE, None)
  return Found(
    path=path,
    layout="GGUF",
    config=config,
    files=gguf_metadata.small_files(metadata, config),
    tensors=_published(config, stored, is_sidecar=False),
    rows=rows,
    stores_float32=stored["token_embd.weight"].kind == "F32",
  )


def find_head(path: Path, config: Config) -> Tensors:
  """A sidecar may repeat the trunk's embedding and output matrix, which are not needed."""
  tensors = _published(config, _open_parts(path)[1], is_sidecar=True)
  if "mtp.fc_hidden.weight" not in tensors:
    raise FnxError(f"{path} holds no draft head for a model of {len(config.layer_types)} layers")
  return {name: x for name, x in tensors.items() if not name.startswith((TRUNK, "lm_head."))}


def _parts(path: Path) -> list[Path]:
  if not (match := _PART.fullmatch(path.name)):
    return [path]
  numbers = range(1, max(int(match[3]), 1) + 1)
  return [path.with_name(f"{match[1]}-{i:05}-of-{match[3]}.gguf") for i in numbers]


def _open_parts(path: Path) -> tuple[dict[str, Any], dict[str, Blocks]]:
  """The first part has the metadata, and may have no tensor."""
  for part in (parts := _parts(path)):
    if not part.is_file():
      raise unfinished(f"{part} is missing")
  opened = list(map(gguf_files.open_file, parts))
  if (count := opened[0].metadata.get("split.count") or len(parts)) != len(parts):
    raise FnxError(f"{path} is one of {count} parts, which must keep their numbered names")
  stored = {name: tensor for file in opened for name, tensor in file.tensors.items()}
  kinds = {blocks.kind for name, blocks in stored.items() if name != _TABLE}
  if lossy := kinds - {*gguf_blocks.FLOATS, *gguf_blocks.LOSSLESS}:
    logging.getLogger("fnx").warning(
      "%s weights are held as 8-bit codes, which is larger and not exact.", ", ".join(sorted(lossy))
    )
  return opened[0].metadata, stored


def _table(blocks: Blocks) -> StoredRows:
  if blocks.kind in gguf_blocks.FLOATS:
    return StoredRows.of_floats([blocks.rows])
  return StoredRows(GgufBlocks(blocks.shape[-1], blocks.kind), [[Strip.of(blocks.rows)]])


def _published(config: Config, stored: dict[str, Blocks], is_sidecar: bool) -> Tensors:
  """A name that is not known is kept, for the error about unused tensors."""
  tensors: Tensors = {}
  for name, blocks in stored.items():
    matrix = Matrix(*flat_shape(blocks.shape), reader(blocks.rows, blocks.rows.shape[1]))
    if blocks.kind not in gguf_blocks.FLOATS:
      matrix = matrix.map(functools.partial(gguf_blocks.recode, blocks.kind))
    stem = name.removesuffix(".weight")
    tensors[_name(config, stem, is_sidecar) + name[len(stem) :]] = matrix

  for name in list(tensors):
    if ".linear_attn." in name:
      tensors[name] = _in_published_head_order(config, name, tensors[name])
    elif name.endswith("indexer.q_proj.weight"):
      keys = peek(tensors, name.replace("q_proj", "k_proj"))
      del tensors[name.replace("q_proj", "k_proj")]
      tensors[name.replace("q_proj", "index_qk_proj")] = stacked([tensors.pop(name), keys])
    elif name == "mtp.eh_proj.weight":
      both = tensors.pop(name)
      for half, part in enumerate(("embedding", "hidden")):
        tensors[f"mtp.fc_{part}.weight"] = _columns(both, [half], both.columns // 2)
  return tensors


def _name(config: Config, stem: str, is_sidecar: bool) -> str:
  if not (match := re.fullmatch(r"blk\.(\d+)\.(.*)", stem)):
    name = _IN_TRUNK.get(stem, stem)
    return name.replace(TRUNK, "mtp.") if is_sidecar and stem.startswith("output_hc") else name
  layer, part = int(match[1]), match[2]
  if layer == len(config.layer_types) and part in _IN_HEAD:
    return f"mtp.{_IN_HEAD[part]}"
  prefix = "mtp.layers.0." if layer == len(config.layer_types) else f"{TRUNK}layers.{layer}."
  return prefix + _IN_LAYER[part] if part in _IN_LAYER else stem


def _in_published_head_order(config: Config, name: str, matrix: Matrix) -> Matrix:
  """GGUF lists the first value head of every key head, then every second, and so on."""
  heads, keys, width = (
    config.linear_num_value_heads,
    config.linear_num_key_heads,
    config.linear_value_head_dim,
  )
  order = np.arange(heads).reshape(-1, keys).T.ravel().tolist()
  part = name.split(".linear_attn.")[1].removesuffix(".weight")
  size = 1 if part in ("A_log", "dt_bias", "in_proj_a", "in_proj_b") else width
  if part in ("A_log", "dt_bias", "out_proj"):
    matrix = _columns(matrix, order, size) if matrix.columns == heads * size else matrix
    return matrix.floats().map(lambda rates: np.log(-rates)) if part == "A_log" else matrix
  if part == "norm" or (start := matrix.rows - heads * size) < 0:
    return matrix
  values = [matrix.cut(start + head * size, size) for head in order]
  return stacked([matrix.cut(0, start), *values] if start else values)


def _columns(matrix: Matrix, order: list[int], size: int) -> Matrix:
  """Picks runs of `size` columns. Where that would cut through groups, the values are decoded."""
  if isinstance(matrix.empty, Quantised) and size % matrix.empty.format.group:
    matrix = matrix.floats()

  def pick(leaf: np.ndarray) -> Any:
    step = leaf.shape[1] * size // matrix.columns
    return joined([leaf[:, run * step : (run + 1) * step] for run in order], axis=1)

  return matrix.map(
    lambda x: x.map(pick) if isinstance(x, Quantised) else pick(x), len(order) * size
  )
