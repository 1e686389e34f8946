"""The Orbax layout: parameters in `params/`, and the rest as in the published layout.

The table stays in safetensors files, because it is read by row and Orbax can only load it.
Version 2 adds quantised parameters, each a group of arrays whose format is in the marker.
Version 3 adds GGUF's blocks, scales that are powers of two, and experts of two formats.
Version 4 adds more types of block, and other projections that keep their own formats.
"""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from flax import traverse_util

from fnx.errors import FnxError
from fnx.model import Params
from fnx.ops import is_encoded
from fnx.ops.composites import Concatenated
from fnx.storage import digests
from fnx.storage.forms import Format
from fnx.storage.gguf_blocks import BlockQuantised
from fnx.storage.lazy import Lazy
from fnx.storage.quantised import LEAVES, Quantised
from fnx.validation.json_files import Fields, FileName, Size, read_versioned
from fnx.weights.formats import orbax_tree
from fnx.weights.formats.gguf.earlier import KEPT_AS_BLOCKS
from fnx.weights.formats.matrices import (
  Matrix,
  Tensors,
  concatenated,
  flat_shape,
  interleaved,
  peek,
  reader,
)
from fnx.weights.tree import TreePath, on_host, published_name

MARKER = "fnx_format.json"
PARAMS = "params"
_PLAIN = 1
_QUANTISED = 2
_BLOCKS = 3
_LOW_BITS = 4
_LEAVES = (*LEAVES, "blocks")
# What stands in place of a parameter of two formats: the experts' gate and up, or the indexer's.
_PARTS = {"gate_up_proj": ("gate_half", "up_half"), "weight": ("query_part", "key_part")}
_POWERS_OF_TWO = "float8_e8m0fnu"


class _Codes(Fields):
  bits: Annotated[int, pydantic.Field(ge=1, le=8)]
  group: Annotated[int, pydantic.Field(ge=1, le=2**20)]
  levels: Literal["unsigned", "centred", "fp8", "fp4", "iq4"]
  scales: Literal["float8_e4m3fn", "float8_e8m0fnu"] = "float8_e4m3fn"  # where they are bytes


class _GgufBlocks(Fields):
  gguf_type: str
  runs: list[Size]

  @pydantic.field_validator("runs")
  @classmethod
  def _is_an_order(cls, runs: list[int]) -> list[int]:
    if sorted(runs) != list(range(len(runs))):
      raise ValueError("it should list each place once")
    return runs


class _Marker(orbax_tree.Manifest):
  formats: dict[str, _Codes | _GgufBlocks] = {}
  files: dict[FileName, digests.FileDigest] = {}


def write_params(folder: Path, params: Params) -> None:
  """After the table's files. It writes the lowest version that will do, for older releases."""
  flat: dict[Any, Any] = {}
  for path, leaf in traverse_util.flatten_dict(params).items():
    if isinstance(leaf, Concatenated):
      parts = zip(_PARTS[path[-1]], leaf.parts, strict=True)
      flat |= {(*path[:-1], name): _whole(part) for name, part in parts}
    else:
      flat[path] = _whole(leaf)
  coded = {path: leaf for path, leaf in flat.items() if isinstance(leaf, Quantised)}
  for path, leaf in coded.items():  # Orbax has no FP8
    flat[path] = leaf.map(lambda x: x.view(np.uint8) if x.itemsize == 1 else x).leaves
  formats = {published_name(path): _format_of(leaf) for path, leaf in coded.items()}
  marker: dict[str, Any] = {"layout": "orbax", "version": _version(list(flat), formats)}
  if coded:
    marker["formats"] = formats
  marker |= orbax_tree.write_tree(folder, PARAMS, traverse_util.unflatten_dict(flat)).model_dump()
  marker["files"] = {name: x.model_dump() for name, x in digests.of_tensor_files(folder).items()}
  (folder / MARKER).write_text(json.dumps(marker, indent=2) + "\n")


def _version(paths: list[TreePath], formats: dict[str, dict[str, Any]]) -> int:
  halves = [published_name(path) for path in paths if path[-1] in _PARTS["gate_up_proj"]]
  types = {format_["gguf_type"] for format_ in formats.values() if "gguf_type" in format_}
  has_parts = any(path[-1] in _PARTS["weight"] for path in paths)
  if has_parts or set(halves) - set(formats) or types - set(KEPT_AS_BLOCKS):
    return _LOW_BITS
  if halves or types or any("scales" in format_ for format_ in formats.values()):
    return _BLOCKS
  return _QUANTISED if formats else _PLAIN


def _whole(parameter: Any) -> Any:
  held = on_host(parameter)
  return held[:] if is_encoded(held) else held


def _format_of(weight: Quantised) -> dict[str, Any]:
  if isinstance(weight, BlockQuantised):
    return {"gguf_type": weight.gguf_type, "runs": list(weight.runs)}
  is_unusual = weight.scales.dtype.name == _POWERS_OF_TWO
  return dataclasses.asdict(weight.format) | ({"scales": _POWERS_OF_TWO} if is_unusual else {})


def read_params(folder: Path) -> Tensors:
  """The parameters under their published names."""
  marker = read_versioned(_Marker, (folder / MARKER).read_bytes(), folder / MARKER, _LOW_BITS)
  digests.check_files(folder, marker.files)
  stores = orbax_tree.open_arrays(folder, PARAMS, marker)

  # An array is one chunk, so it is read whole. One parameter's are kept while it is loaded.
  @functools.lru_cache(maxsize=2)
  def parameter(path: TreePath) -> dict[TreePath, np.ndarray]:
    return {key: array.read() for key, array in stores.items() if key[: len(path)] == path}

  def lazy(path: TreePath, key: TreePath) -> Lazy:
    array = stores[key]
    return Lazy(array.shape, array.dtype, lambda first, stop: parameter(path)[key][first:stop])

  tensors: Tensors = {}
  for path in dict.fromkeys(key[:-1] if key[-1] in _LEAVES else key for key in stores):
    if path in stores:
      tensors[published_name(path)] = lazy(path, path)
      continue
    leaves = {name: lazy(path, (*path, name)) for name in _LEAVES if (*path, name) in stores}
    try:
      tensors[published_name(path)] = _quantised(marker.formats[published_name(path)], leaves)
    except (KeyError, TypeError, ValueError) as error:
      raise FnxError(f"{folder / MARKER} is damaged at {error}") from error
  for key, array in stores.items():
    path = key[:-1] if key[-1] in _LEAVES else key
    for whole, names in _PARTS.items():
      if path[-1] == names[0] and published_name(path) in tensors:
        parts = [_take_part(tensors, (*path[:-1], name)) for name in names]
        joined = interleaved(parts, array.shape[1]) if len(array.shape) > 2 else concatenated(parts)
        tensors[published_name((*path[:-1], whole))] = joined
  return tensors


def _take_part(tensors: Tensors, path: TreePath) -> Matrix:
  part = peek(tensors, published_name(path))
  del tensors[published_name(path)]
  return part if isinstance(part, Matrix) else Matrix.of(part, *flat_shape(part.shape))


def _quantised(described: _Codes | _GgufBlocks, leaves: dict[str, Lazy]) -> Matrix:
  readers = {name: reader(leaf, leaf.shape[-1]) for name, leaf in leaves.items()}

  def read(*span: int) -> Quantised:
    arrays: dict[str, Any] = {name: rows(*span) for name, rows in readers.items()}
    if isinstance(described, _GgufBlocks):
      return BlockQuantised(arrays["blocks"], described.gguf_type, tuple(described.runs))
    if arrays["scales"].dtype == np.uint8:
      arrays["scales"] = arrays["scales"].view(described.scales)
    format_ = Format(described.bits, described.group, described.levels)
    return Quantised(**dict.fromkeys(LEAVES) | arrays, format=format_)

  rows, _ = flat_shape(next(iter(leaves.values())).shape)
  return Matrix(rows, read(0, 0).shape[-1], read)
