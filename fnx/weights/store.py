"""Opening and saving checkpoint folders."""

import dataclasses
import fnmatch
import json
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fnx.config import Config
from fnx.errors import FnxError, check_choice, one_line, parse_json_object
from fnx.weights import hub, orbax_layout, published, staging, tensor_files
from fnx.weights.tree import Weights, table_tensors

_BUNDLED = Path(__file__).parent.parent / "bundled"
_SMALL_FILES = (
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
_TENSOR_FILES = ("*.safetensors", tensor_files.INDEX, orbax_layout.MARKER, orbax_layout.PARAMS)
# Without a vision config, transformers would build the published tower with random weights.
_NO_VISION = {"depth": 0, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}


def read(
  source: str | os.PathLike[str] | None = None,
  *,
  dtype: str | None = None,
  mtp_hidden_norm: str | None = None,
) -> Weights:
  """Opens a folder, a Hugging Face id, or with no argument the bundled model.

  `dtype` defaults to bfloat16, or to float32 for a checkpoint that stores it.
  """
  if dtype is not None:
    check_choice("dtype", dtype, ("float32", "bfloat16"))
  folder = _locate(source)
  files = {name: (folder / name).read_bytes() for name in _SMALL_FILES if (folder / name).exists()}
  if "config.json" not in files:
    raise FnxError(f"{folder} is not a checkpoint: it has no config.json")
  config = Config.from_dict(parse_json_object(files["config.json"], str(folder / "config.json")))
  if mtp_hidden_norm is not None:
    config = dataclasses.replace(config, mtp_hidden_norm=mtp_hidden_norm)

  tensors = tensor_files.map_folder(folder)
  if (folder / orbax_layout.MARKER).exists():
    tensors.update(orbax_layout.read_params(folder))
  if not tensors:
    raise FnxError(f"{folder} holds no safetensors files")
  stores_float32 = any(
    name.endswith("embed_tokens.weight") and tensor.dtype.name == "float32"
    for name, tensor in tensors.items()
  )
  dtype = dtype or ("float32" if stores_float32 else "bfloat16")
  return dataclasses.replace(published.assemble(config, tensors, dtype), files=files)


def save(weights: Weights, folder: str | os.PathLike[str], *, layout: str = "safetensors") -> None:
  """Writes the published layout, or "orbax". An interrupted save leaves the old checkpoint."""
  check_choice("layout", layout, ("safetensors", "orbax"))
  target = Path(folder).expanduser()
  _check_replaceable(staging.current(target))
  files = {**weights.files, "config.json": json.dumps(_config_json(weights), indent=2).encode()}
  try:
    with staging.replacing(target, _is_checkpoint_file) as staged:
      for name, content in files.items():
        (staged / name).write_bytes(content)
      if layout == "orbax":
        orbax_layout.write_params(staged, weights.params)
      tensors = table_tensors(weights.table) if layout == "orbax" else weights.tensors()
      tensor_files.write_folder(staged, {**tensors, **weights.vision})
  except (OSError, SafetensorError) as error:
    raise FnxError(f"could not save to {folder}: {one_line(error)}") from error


def _locate(source: str | os.PathLike[str] | None) -> Path:
  if source is None:
    return _BUNDLED
  folder = staging.current(Path(source).expanduser())
  if folder.is_dir():
    return folder
  if folder.exists():
    raise FnxError(f"{source} is a file; name the folder that holds config.json")
  if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
    return hub.download(source, [*_SMALL_FILES, *_TENSOR_FILES, f"{orbax_layout.PARAMS}/*"])
  raise FnxError(f"{source} does not exist")


def _is_checkpoint_file(name: str) -> bool:
  return any(fnmatch.fnmatch(name, pattern) for pattern in (*_SMALL_FILES, *_TENSOR_FILES))


def _check_replaceable(folder: Path) -> None:
  if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
    return
  try:
    Config.from_dict(parse_json_object((folder / "config.json").read_bytes(), "config.json"))
  except (OSError, FnxError) as error:
    raise FnxError(f"{folder} exists and is not a Flash-Next checkpoint to replace") from error


def _config_json(weights: Weights) -> dict[str, Any]:
  """The source's config with fnx's changes on top, so that keys which fnx ignores survive."""
  wanted = weights.config.to_dict()
  wanted["vision_config"] = {**_NO_VISION, "out_hidden_size": weights.config.hidden_size}
  text = wanted["text_config"]
  if "config.json" in weights.files:
    source = parse_json_object(weights.files["config.json"], "config.json")
    as_read = Config.from_dict(source).to_dict()["text_config"]
    changes = {key: value for key, value in text.items() if value != as_read[key]}
    text = {**source.get("text_config", source), **changes}
    if "rope_parameters" in changes:
      text.pop("rope_scaling", None)
    if "text_config" in source:
      wanted.update(source, tie_word_embeddings=weights.config.tie_word_embeddings)
  wanted.update(text_config={**text, "dtype": weights.dtype.name}, dtype=weights.dtype.name)
  return wanted
