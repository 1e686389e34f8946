"""llama.cpp's `mmproj` files, each of which holds a vision tower apart from its model."""

import collections
import dataclasses
import json
import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnx.errors import FnxError
from fnx.images import processor
from fnx.storage import gguf_blocks, gguf_files
from fnx.storage.gguf_files import Blocks, GgufFile
from fnx.storage.lazy import Lazy, Tensor
from fnx.storage.paths import UserPath, user_path
from fnx.storage.remote import Location
from fnx.validation.json_files import parse_object
from fnx.vision_config import VisionConfig, VisionTokens
from fnx.weights import hub
from fnx.weights.formats import foreign
from fnx.weights.formats.contents import Contents
from fnx.weights.formats.gguf import places
from fnx.weights.formats.matrices import peek
from fnx.weights.tree import TOWER

PROJECTOR = "qwen3vl_merger"
KEYS = {
  "depth": "block_count",
  "hidden_size": "embedding_length",
  "intermediate_size": "feed_forward_length",
  "num_heads": "attention.head_count",
  "patch_size": "patch_size",
  "out_hidden_size": "projection_dim",
}
_PROCESSOR_KEYS = {
  "image_mean": "image_mean",
  "image_std": "image_std",
  "min_pixels": "image_min_pixels",
  "max_pixels": "image_max_pixels",
}
MODULES = {
  "v.patch_embd": "patch_embed.proj",
  "v.position_embd": "pos_embed",
  "v.post_ln": "merger.norm",
  "mm.0": "merger.linear_fc1",
  "mm.2": "merger.linear_fc2",
}
IN_BLOCK = {
  "ln1": "norm1",
  "ln2": "norm2",
  "attn_qkv": "attn.qkv",
  "attn_out": "attn.proj",
  "ffn_up": "mlp.linear_fc1",
  "ffn_down": "mlp.linear_fc2",
}
FRAMES = "v.patch_embd.weight", "v.patch_embd.weight.1"  # the kernel is cut in two
EPSILON = "attention.layer_norm_epsilon"


def found_beside(found: Contents, path: Location) -> Contents:
  """Text needs no tower, so a bad one is left out. A folder may hold other models' too."""
  for candidate in places.towers_beside(path):
    try:
      opened = gguf_files.open_file(candidate)
      if not _misfit(opened, found):
        return _with_tower(found, opened)
    except FnxError as error:
      logging.getLogger("fnx").warning("The vision tower in %s is left out: %s", candidate, error)
  return found


def named(found: Contents, path: UserPath) -> Contents:
  try:
    opened = gguf_files.open_file(user_path(path))
    if misfit := _misfit(opened, found):
      raise FnxError(misfit)
    return _with_tower(found, opened)
  except FnxError as error:
    raise FnxError(f"the vision tower {path} cannot be used: {error}") from error


def _own_keys(opened: GgufFile) -> dict[str, Any]:
  pairs = opened.metadata.items()
  return {re.sub(r"^clip\.(vision\.)?", "", key): x for key, x in pairs if key.startswith("clip.")}


def _misfit(opened: GgufFile, found: Contents) -> str | None:
  """Why it is another model's."""
  own = _own_keys(opened)
  if own.get("projector_type") != PROJECTOR:
    return f"its projector is {own.get('projector_type')!r}, not {PROJECTOR!r}"
  if np.any(own.get("is_deepstack_layers", False)):
    return "it has DeepStack layers, which Flash-Next's does not"
  if own.get("projection_dim") != found.config.hidden_size:
    return f"it is for a width of {own.get('projection_dim')}, not {found.config.hidden_size}"
  return None


def _with_tower(found: Contents, opened: GgufFile) -> Contents:
  """The tower's settings go where a published checkpoint has them."""
  own = _own_keys(opened)
  if lacking := [key for key in KEYS.values() if key not in own]:
    raise FnxError(f"its metadata lacks clip.vision.{lacking[0]}")
  config = VisionConfig(
    **{ours: own[theirs] for ours, theirs in KEYS.items()},
    spatial_merge_size=own.get("spatial_merge_size", VisionConfig.spatial_merge_size),
    num_position_embeddings=peek(opened.tensors, "v.position_embd.weight").shape[0],
    hidden_act="silu" if own.get("use_silu") else VisionConfig.hidden_act,
  )
  if own.get(EPSILON, 1e-6) not in (1e-6, float(np.float32(1e-6))):
    raise FnxError(f"fnx does not apply {EPSILON} = {own[EPSILON]!r}, in {opened.file.path}")
  settings = {ours: own[theirs] for ours, theirs in _PROCESSOR_KEYS.items() if theirs in own}
  files = {"config.json": _config_json(found, config), processor.FILE: settings}
  written = {name: json.dumps(content).encode() for name, content in files.items()}
  joined: Mapping[str, bytes] = collections.ChainMap(written, found.files)  # type: ignore[arg-type]
  return dataclasses.replace(found, files=joined, vision=_tensors(opened))


def _config_json(found: Contents, config: VisionConfig) -> dict[str, Any]:
  if found.vision_tokens:
    published = found.config.to_dict() | vars(found.vision_tokens)
    if not found.config.ple_layer_ids:  # the file does not give it, so it must stop no reply
      del published["text_config"]["eos_token_id"]
  else:
    published = vars(VisionTokens()) | parse_object(found.files["config.json"], "config.json")
  return published | {"vision_config": config.to_dict()}


def _tensors(opened: GgufFile) -> dict[str, Tensor]:
  stored = {name: _floats(name, blocks) for name, blocks in opened.tensors.items()}
  frames = [peek(stored, name) for name in FRAMES]
  if frames[0].ndim != 4 or frames[0].shape != frames[1].shape:
    raise FnxError(f"tensors {' and '.join(FRAMES)} must have the same four axes")
  outputs, channels, *sides = frames[0].shape
  del stored[FRAMES[1]]
  stored[FRAMES[0]] = Lazy(
    (outputs, channels, len(frames), *sides),
    frames[0].dtype,
    lambda a, b: np.stack([frame[a:b] for frame in frames], axis=2),
  )
  return {TOWER + _published_name(name): tensor for name, tensor in stored.items()}


def _floats(name: str, blocks: Blocks) -> Tensor:
  if not gguf_blocks.is_readable(blocks.kind):
    foreign.refuse(name, f"GGUF {blocks.kind}")
  is_plain = blocks.kind in gguf_blocks.FLOATS
  each = math.prod(blocks.shape[1:-1])

  def rows(first: int, stop: int) -> np.ndarray:
    hub.download([blocks.rows.file])
    is_vector = len(blocks.shape) == 1
    held = blocks.rows[:] if is_vector else blocks.rows[first * each : stop * each]
    values = held if is_plain else gguf_blocks.decode(blocks.kind, held)
    return values.ravel()[first:stop] if is_vector else values.reshape(-1, *blocks.shape[1:])

  return Lazy(blocks.shape, blocks.rows.dtype if is_plain else np.float32, rows)


def _published_name(name: str) -> str:
  """A name that is not known is kept, for the error about unused tensors."""
  module, _, leaf = name.rpartition(".")
  if in_block := re.fullmatch(r"v\.blk\.(\d+)\.(.*)", module):
    return f"blocks.{in_block[1]}.{IN_BLOCK.get(in_block[2], in_block[2])}.{leaf}"
  return f"{MODULES.get(module, module)}.{leaf}"
