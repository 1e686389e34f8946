"""Opening and saving checkpoint folders."""

import dataclasses
import fnmatch
import functools
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fnx.config import Config
from fnx.errors import FnxError, check_choice, one_line, parse_json_object
from fnx.ple import Table, TableOptions, hotness, layouts, row_files
from fnx.ple.stored import StoredRows
from fnx.storage import staging, tensor_files
from fnx.storage.lazy import Tensor
from fnx.weights import hub, orbax_layout, published
from fnx.weights.tree import Weights, param_tensors, table_prefixes, table_tensors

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

Source = str | os.PathLike[str] | None


def read(
  source: Source = None,
  *,
  dtype: str | None = None,
  mtp_hidden_norm: str | None = None,
  table_file: Source = None,
  table_options: TableOptions | None = None,
) -> Weights:
  """Opens a folder, a Hugging Face id, or with no argument the bundled model.

  `dtype` defaults to bfloat16, or to float32 for a checkpoint that stores it. `table_file` is a
  packed copy of the checkpoint's table, to read in its place.
  """
  if dtype is not None:
    check_choice("dtype", dtype, ("float32", "bfloat16"))
  found = _open(source, table_file)
  config, tensors = found.config, found.tensors
  if mtp_hidden_norm is not None:
    config = dataclasses.replace(config, mtp_hidden_norm=mtp_hidden_norm)
  if (found.folder / orbax_layout.MARKER).exists():
    tensors.update(orbax_layout.read_params(found.folder))
  stores_float32 = any(
    name.endswith("embed_tokens.weight") and tensor.dtype.name == "float32"
    for name, tensor in tensors.items()
  )
  dtype = dtype or ("float32" if stores_float32 else "bfloat16")
  open_table = functools.partial(_table, found, table_options)
  return dataclasses.replace(
    published.assemble(config, tensors, dtype, open_table), files=found.files
  )


def read_table(
  source: Source = None, *, table_file: Source = None, table_options: TableOptions | None = None
) -> Table:
  """A checkpoint's n-gram table, without loading its other weights."""
  found = _open(source, table_file)
  return _table(found, table_options, found.config)


def read_small_files(source: Source) -> tuple[Path, Config, dict[str, bytes]]:
  folder = _locate(source)
  files = {name: (folder / name).read_bytes() for name in _SMALL_FILES if (folder / name).exists()}
  if "config.json" not in files:
    raise FnxError(f"{folder} is not a checkpoint: it has no config.json")
  config = Config.from_dict(parse_json_object(files["config.json"], str(folder / "config.json")))
  return folder, config, files


@dataclasses.dataclass(frozen=True)
class _Found:
  folder: Path
  config: Config
  files: dict[str, bytes]
  tensors: dict[str, Tensor]  # all but the table's
  rows: list[StoredRows]


def _open(source: Source, table_file: Source) -> _Found:
  folder, config, files = read_small_files(source)
  opened = tensor_files.open_folder(folder, sidecars=(layouts.SIDECAR,))
  stored = tensor_files.merged([file for file in opened if not row_files.is_row_file(file)])
  if not stored and not (folder / orbax_layout.MARKER).exists():
    raise FnxError(f"{folder} holds no safetensors files")
  tensors = {published.full_name(name): tensor for name, tensor in stored.items()}
  rows = layouts.take_tables(config, tensors, table_prefixes(config))
  if table_file is not None:
    rows = row_files.open_rows(table_file, rows)
  return _Found(folder, config, files, tensors, rows)


def _table(found: _Found, options: TableOptions | None, config: Config) -> Table:
  options, own = options or TableOptions(), found.folder / hotness.FILE
  if options.hotness is True and own.exists():
    try:
      hotness.read_hotness(own, sum(map(len, found.rows)), most=0)
      options = dataclasses.replace(options, hotness=own)
    except FnxError as error:  # it came with the checkpoint, and only speed depends on it
      logging.getLogger("fnx").warning("The row cache starts empty: %s", error)
  return Table(config, found.rows, options)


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
      params = {} if layout == "orbax" else param_tensors(weights.params)
      tensors = {**params, **table_tensors(weights.table), **weights.vision}
      tensor_files.write_folder(staged, tensors)
  except (OSError, SafetensorError) as error:
    raise FnxError(f"could not save to {folder}: {one_line(error)}") from error


def _locate(source: Source) -> Path:
  if source is None:
    return _BUNDLED
  folder = staging.current(Path(source).expanduser())
  if folder.is_dir():
    return folder
  if folder.exists():
    raise FnxError(f"{source} is a file; name the folder that holds config.json")
  if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
    wanted = [*_SMALL_FILES, *_TENSOR_FILES, f"{orbax_layout.PARAMS}/*", hotness.FILE]
    return hub.download(source, wanted)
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
