"""A table in a safetensors file of its own, which the index does not list."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fnx.errors import FnxError
from fnx.storage import tensor_files
from fnx.storage.files import unfinished
from fnx.storage.remote import Location
from fnx.storage.tensor_files import TensorFile
from fnx.validation.json_files import Fields, FileName, typed
from fnx.weights.formats.matrices import Tensors

_USUAL_NAMES = ("ngram-table.safetensors", "ngram_table.bin")  # MTPLX's and mlx-serve's


class _MtplxFiles(Fields):
  mtp_file: FileName | None = None
  ngram_file: FileName | None = None


class _MlxServeTable(Fields):
  file: FileName | None = None


class NamedFiles(Fields):
  mlx_lm_extra_tensors: _MtplxFiles | None = None
  ngram_table: _MlxServeTable | None = None
  ple_storage: Any = None


def named_files(published: Mapping[str, Any]) -> NamedFiles:
  """The sidecars that either level of a config names."""
  return typed(NamedFiles, {**published, **published.get("text_config", {})}, "config.json")


def open_file(
  folder: Location, published: Mapping[str, Any], tensors: Tensors, prefixes: list[str]
) -> TensorFile | None:
  """Only if `tensors` lack the table. `published` is the config, which may name the file."""
  if not prefixes:
    return None
  module = f"{prefixes[0]}ngram_embedding"
  if any(name.startswith((module, "ngram.")) and not name.endswith("_scale") for name in tensors):
    return None
  files = named_files(published)
  of_mtplx = files.mlx_lm_extra_tensors and files.mlx_lm_extra_tensors.ngram_file
  named = [name for name in (of_mtplx, files.ngram_table and files.ngram_table.file) if name]
  if present := [name for name in (*named, *_USUAL_NAMES) if (folder / name).is_file()]:
    opened = tensor_files.open_file(folder / present[0])
    if "trellis" in str(opened.metadata.get("format")):
      raise FnxError(f"{folder / present[0]} is an EXL3 table, which fnx cannot read")
    # mlx-serve's tensors are called just `weight`, `scales` and `biases`.
    renamed = {name if "." in name else f"{module}.{name}": x for name, x in opened.tensors.items()}
    return dataclasses.replace(opened, tensors=renamed)
  if named:
    raise unfinished(f"{folder / named[0]} is missing; it should hold the n-gram table")
  if files.ple_storage:
    raise FnxError(
      f"{folder} keeps its table in mlx-vlm's external PLE store, which fnx cannot read;"
      " name the folder that it was made from"
    )
  return None
