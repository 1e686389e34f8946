"""A checkpoint folder: safetensors files under any tool's names, with their sidecars."""

import re
from pathlib import Path
from typing import Any

from fnx.config import Config
from fnx.errors import FnxError, parse_json_object
from fnx.ple import layouts, row_files
from fnx.storage import tensor_files
from fnx.storage.files import OpenFile
from fnx.weights import orbax_layout
from fnx.weights.found import Found
from fnx.weights.matrices import Tensors
from fnx.weights.tree import TRUNK, table_prefixes

SMALL_FILES = (
  "config.json",
  "generation_config.json",
  "tokenizer.json",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "chat_template.jinja",
  "chat_template.json",
  "preprocessor_config.json",
  "video_preprocessor_config.json",
)
NORMS_KEY = "fnx_norms"  # in the config of a checkpoint that fnx wrote
_HEAD_SIDECAR = "mtp.safetensors"
_VISION = re.compile(r"(model\.visual|vision_tower|visual)\.")
_RENAMES = [
  (re.compile(r"^(language_model\.)?(model\.)?(language_model\.)?(?=mtp\.|lm_head\.)"), ""),
  (re.compile(r"^(language_model\.)?model\.(?!language_model\.)"), TRUNK),
  (re.compile(r"\.ple\.conv_weight$"), ".ple.conv1d.weight"),
]
# A layout is named after the first of these that ends one of its tensors' names.
_SIGNS = {
  "ngram.weight": "MTPLX",
  ".weight_scale_2": "NVFP4",
  ".weight_scale_inv": "FP8",
  ".scales": "MLX affine",
}


def small_files(folder: Path) -> tuple[Config, dict[str, bytes]]:
  files = {}
  for name in (name for name in SMALL_FILES if (folder / name).exists()):
    OpenFile(folder / name).refuse_lfs_pointer()
    files[name] = (folder / name).read_bytes()
  if "config.json" not in files:
    raise FnxError(f"{folder} is not a checkpoint: it has no config.json")
  return Config.from_dict(
    parse_json_object(files["config.json"], str(folder / "config.json"))
  ), files


def find(folder: Path) -> Found:
  config, files = small_files(folder)
  opened = tensor_files.open_folder(folder, sidecars=(layouts.SIDECAR, _HEAD_SIDECAR))
  stored = tensor_files.merged([file for file in opened if not row_files.is_row_file(file)])
  vision = {name: stored.pop(name) for name in list(stored) if _VISION.match(name)}
  tensors: Tensors = {_published_name(name): tensor for name, tensor in stored.items()}
  signs = (layout for end, layout in _SIGNS.items() if any(n.endswith(end) for n in stored))
  layout = next(signs, "published")
  norms: Any = parse_json_object(files["config.json"], "config.json").get(NORMS_KEY)
  if (folder / orbax_layout.MARKER).exists():
    layout, norms = "Orbax", "raw"
    tensors.update(orbax_layout.read_params(folder))
  if not tensors:
    pickles = any(any(folder.glob(pattern)) for pattern in ("*.bin", "*.pt", "*.pth"))
    hint = "; fnx unpickles nothing" if pickles else "; is its download finished?"
    raise FnxError(f"{folder} holds no safetensors files{hint}")

  prefixes = table_prefixes(config)
  embedding = tensors.get(f"{TRUNK}embed_tokens.weight")
  return Found(
    path=folder,
    layout=layout,
    config=config,
    files=files,
    hash_buffers=layouts.take_hash_buffers(config, tensors, prefixes),
    rows=layouts.take_tables(config, tensors, prefixes),
    tensors=tensors,
    vision=vision,
    has_published_names=not any(".switch_mlp." in name for name in stored),
    norms="raw" if norms == "raw" else None,
    draft_norms="raw" if norms == "raw" else None,
    stores_float32=getattr(embedding, "dtype", None) == "float32",
  )


def find_head(path: Path) -> Tensors:
  """A draft head kept apart: one safetensors file, or a folder like mlx-vlm's `-mtp`."""
  opened = tensor_files.open_folder(path) if path.is_dir() else [tensor_files.open_file(path)]
  tensors = {_published_name(name): x for name, x in tensor_files.merged(opened).items()}
  if "fc_hidden.weight" in tensors:
    return {f"mtp.{name}": tensor for name, tensor in tensors.items()}
  if "mtp.fc_hidden.weight" not in tensors:
    raise FnxError(f"{path} holds no draft head: it has no fc_hidden.weight")
  return {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}


def _published_name(name: str) -> str:
  """A text-only fine-tune has no `language_model` level, and MLX has it first."""
  for pattern, replacement in _RENAMES:
    name = pattern.sub(replacement, name)
  return name
