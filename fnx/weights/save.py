"""Saving a checkpoint folder."""

import fnmatch
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from fnx.config import Config
from fnx.errors import FnxError, check_choice
from fnx.model import Params
from fnx.ops import Quantised, is_encoded
from fnx.ops.composites import Concatenated
from fnx.storage import staging, tensor_files
from fnx.storage.lazy import Lazy, Tensor
from fnx.storage.paths import user_path
from fnx.system import forks
from fnx.validation.arguments import checked
from fnx.validation.json_files import parse_object
from fnx.weights.formats import orbax_layout
from fnx.weights.formats.gguf.writing import files as gguf_files
from fnx.weights.formats.matrices import Matrix, concatenated, flat_shape, interleaved
from fnx.weights.formats.safetensors import folders
from fnx.weights.tower import tensors_to_save
from fnx.weights.tree import (
  Weights,
  is_adapted,
  mapped_bytes,
  nbytes,
  on_host,
  param_tensors,
  table_tensors,
)

LAYOUTS = ("safetensors", "orbax", "gguf")
_TENSOR_FILES = ("*.safetensors", tensor_files.INDEX, orbax_layout.MARKER, orbax_layout.PARAMS)
# Without a vision config, transformers would build the published tower with random weights.
_NO_VISION = {"depth": 0, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
# They describe the source's storage, and would mislead other loaders about the copy's.
_STORAGE_KEYS = (
  "quantization",
  "quantization_config",
  "mlx_lm_extra_tensors",
  "mtplx_recipe",
  "ngram_sidecar",
  "ple_embedding_dtype",
)


@checked
def save(weights: Weights, folder: str | os.PathLike[str], *, layout: str = "safetensors") -> None:
  """Writes the published layout, which decodes quantised matrices, or "orbax", which keeps them.

  An interrupted save leaves the old checkpoint. For "gguf", see `write_gguf`.
  """
  check_choice("layout", layout, LAYOUTS)
  if layout == "gguf":
    return write_gguf(weights, gguf_files.model_path(user_path(folder)))
  _check_savable(weights)
  tensors = {**table_tensors(weights.table), **tensors_to_save(weights)}
  if layout == "safetensors":
    params = param_tensors(weights.params).items()
    tensors = {name: _decoded(tensor) for name, tensor in params} | tensors
  orbax_params = None
  if layout == "orbax":
    orbax_params = nbytes(weights.params) + mapped_bytes(weights.params), lambda: weights.params
  write_checkpoint(folder, weights.config, weights.dtype, weights.files, tensors, orbax_params)


@checked
def write_gguf(
  weights: Weights, path: str | os.PathLike[str], *, types: Mapping[str, str] | None = None
) -> None:
  """Writes a file for llama.cpp, and beside it any head and tower. GGUF's blocks stay as they are.

  `types` gives matrices other types, by patterns of their GGUF names: {"ffn_*_exps": "Q4_0"}.
  """
  _check_savable(weights)
  matrices = {name: _as_matrix(x) for name, x in traverse_util.flatten_dict(weights.params).items()}
  gguf_files.write(user_path(path), weights, weights.config, matrices, weights.table, types or {})


def _check_savable(weights: Weights) -> None:
  forks.check_jax_runs()
  if is_adapted(weights.params):
    raise FnxError("merging an adapter changes bits; save it apart, or merge it with `convert`")


def _as_matrix(parameter: Any) -> Matrix:
  held = on_host(parameter)
  rows, columns = flat_shape(held.shape)
  if isinstance(held, np.ndarray):
    return Matrix.of(held, rows, columns)
  each = rows // len(held)
  if isinstance(held, Concatenated):
    parts = list(map(_as_matrix, held.parts))
    return concatenated(parts) if each == 1 else interleaved(parts, each // len(parts))

  def read(first: int, stop: int) -> Any:
    some = held[first // each : -(-stop // each)]
    some = some if isinstance(some, Quantised) else np.asarray(some)
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1])[first % each :][: stop - first], some)

  return Matrix(rows, columns, read)


def write_checkpoint(
  folder: str | os.PathLike[str],
  config: Config,
  dtype: np.dtype,
  files: Mapping[str, bytes],
  tensors: Mapping[str, Tensor],
  orbax_params: tuple[int, Callable[[], Params]] | None,
) -> None:
  """`orbax_params` are the parameters' size, and a function that reads them."""
  target = user_path(folder)
  staging.read_whole(target, "config.json", lambda: _check_replaceable(staging.current(target)))
  published = json.dumps(_config_json(config, dtype, files), indent=2).encode()
  files = {**files, "config.json": published}
  params_size, read_params = orbax_params or (0, None)
  size = params_size + sum(x.nbytes for x in tensors.values()) + sum(map(len, files.values()))
  with staging.replacing(target, _is_checkpoint_file, size) as staged:
    for name, content in files.items():
      (staged / name).write_bytes(content)
    tensor_files.write_folder(staged, tensors)
    if read_params:
      orbax_layout.write_params(staged, read_params())


def _decoded(tensor: Any) -> Tensor:
  if not is_encoded(tensor):
    return tensor
  return Lazy(tensor.shape, tensor.dtype, lambda a, b: np.asarray(tensor[a:b], tensor.dtype))


def _is_checkpoint_file(name: str) -> bool:
  return any(fnmatch.fnmatch(name, pattern) for pattern in (*folders.SMALL_FILES, *_TENSOR_FILES))


def _check_replaceable(folder: Path) -> None:
  if staging.is_unused(folder):
    return
  try:
    Config.from_dict(parse_object((folder / "config.json").read_bytes(), "config.json"))
  except (OSError, FnxError) as error:
    raise FnxError(f"{folder} exists and is not a Flash-Next checkpoint to replace") from error


def _config_json(config: Config, dtype: np.dtype, files: Mapping[str, bytes]) -> dict[str, Any]:
  """The source's config with fnx's changes on top, so that keys which fnx ignores survive."""
  wanted = config.to_dict()
  wanted["vision_config"] = {**_NO_VISION, "out_hidden_size": config.hidden_size}
  text = wanted["text_config"]
  if "config.json" in files:
    source = parse_object(files["config.json"], "config.json")
    as_read = Config.from_dict(source).to_dict()["text_config"]
    changes = {key: value for key, value in text.items() if value != as_read[key]}
    stored = source.get("text_config", source)
    text = {**stored, **changes}
    if "rope_parameters" in changes:
      rope = {**(stored.get("rope_parameters") or {}), **(text.pop("rope_scaling", None) or {})}
      kept = {key: rope[key] for key in rope if key.startswith("mrope_")}
      if "mrope_section" in kept:
        kept["mrope_section"] = list(config.rope_parameters.mrope_section)
      text["rope_parameters"] |= kept
      text.pop("original_max_position_embeddings", None)  # it would overrule the new one
    if "text_config" in source:
      wanted.update(source, tie_word_embeddings=config.tie_word_embeddings)
  wanted.update(text_config={**text, "dtype": dtype.name}, dtype=dtype.name)
  for key in _STORAGE_KEYS:
    wanted.pop(key, None)
    wanted["text_config"].pop(key, None)
  return {**wanted, folders.NORMS_KEY: "raw"}
