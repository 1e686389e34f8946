"""A table in a safetensors file of its own, which the index does not list."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fnx.errors import FnxError
from fnx.storage import tensor_files
from fnx.storage.files import unfinished
from fnx.storage.remote import Location
from fnx.storage.tensor_files import TensorFile
from fnx.weights.matrices import Tensors

_USUAL_NAMES = ("ngram-table.safetensors", "ngram_table.bin")  # MTPLX's and mlx-serve's
_NAMING_KEYS = {"mlx_lm_extra_tensors": "ngram_file", "ngram_table": "file"}  # the same tools'


def open_file(
  folder: Location, published: Mapping[str, Any], tensors: Tensors, prefixes: list[str]
) -> TensorFile | None:
  """Only if `tensors` lack the table. `published` is the config, which may name the file."""
  if not prefixes:
    return None
  module = f"{prefixes[0]}ngram_embedding"
  if any(name.startswith((module, "ngram.")) and not name.endswith("_scale") for name in tensors):
    return None
  both_levels = {**published, **published.get("text_config", {})}
  named = [
    str(settings[key])
    for section, key in _NAMING_KEYS.items()
    if isinstance(settings := both_levels.get(section), dict) and key in settings
  ]
  if present := [name for name in (*named, *_USUAL_NAMES) if (folder / name).is_file()]:
    opened = tensor_files.open_file(folder / present[0])
    if "trellis" in str(opened.metadata.get("format")):
      raise FnxError(f"{folder / present[0]} is an EXL3 table, which fnx cannot read")
    # mlx-serve's tensors are called just `weight`, `scales` and `biases`.
    renamed = {name if "." in name else f"{module}.{name}": x for name, x in opened.tensors.items()}
    return dataclasses.replace(opened, tensors=renamed)
  if named:
    raise unfinished(f"{folder / named[0]} is missing; it should hold the n-gram table")
  if both_levels.get("ple_storage"):
    raise FnxError(
      f"{folder} keeps its table in mlx-vlm's external PLE store, which fnx cannot read;"
      " name the folder that it was made from"
    )
  return None
