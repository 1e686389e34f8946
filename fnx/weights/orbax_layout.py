"""The Orbax layout: parameters in `params/`, and the rest as in the published layout.

The table stays in safetensors files, because it is read by row and Orbax can only load it.
Version 2 adds quantised parameters, each a group of arrays whose format is in the marker.
"""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from fnx.errors import FnxError, check_version, parse_json_object
from fnx.model import Params
from fnx.storage.lazy import Lazy
from fnx.storage.quantised import LEAVES, Format, Quantised
from fnx.weights import orbax_tree
from fnx.weights.matrices import Matrix, Tensors, flat_shape, reader
from fnx.weights.tree import TreePath, on_host, published_name

MARKER, PARAMS = "fnx_format.json", "params"
_PLAIN, _QUANTISED = 1, 2


def write_params(folder: Path, params: Params) -> None:
  """Without a quantised parameter it writes version 1, which older releases open too."""
  flat = {path: on_host(leaf) for path, leaf in traverse_util.flatten_dict(params).items()}
  coded = {path: leaf for path, leaf in flat.items() if isinstance(leaf, Quantised)}
  for path, leaf in coded.items():  # Orbax has no FP8
    flat[path] = leaf.map(lambda x: x.view(np.uint8) if x.itemsize == 1 else x).leaves
  marker: dict[str, Any] = {"layout": "orbax", "version": _QUANTISED if coded else _PLAIN}
  if coded:
    marker["formats"] = {published_name(p): dataclasses.asdict(x.format) for p, x in coded.items()}
  marker["sizes"] = orbax_tree.write_tree(folder, PARAMS, traverse_util.unflatten_dict(flat))
  (folder / MARKER).write_text(json.dumps(marker, indent=2) + "\n")


def read_params(folder: Path) -> Tensors:
  """The parameters under their published names."""
  marker = parse_json_object((folder / MARKER).read_bytes(), MARKER)
  if marker.get("version") != _PLAIN:
    check_version(folder, marker.get("version"), _QUANTISED)
  stores = orbax_tree.open_arrays(folder, PARAMS, marker.get("sizes", {}))

  # An array is one chunk, so it is read whole. One parameter's are kept while it is loaded.
  @functools.lru_cache(maxsize=1)
  def parameter(path: TreePath) -> dict[TreePath, np.ndarray]:
    return {key: read() for key, (_, _, read) in stores.items() if key[: len(path)] == path}

  def lazy(path: TreePath, key: TreePath) -> Lazy:
    return Lazy(*stores[key][:2], lambda first, stop: parameter(path)[key][first:stop])

  tensors: Tensors = {}
  for path in dict.fromkeys(key[:-1] if key[-1] in LEAVES else key for key in stores):
    if path in stores:
      tensors[published_name(path)] = lazy(path, path)
      continue
    try:
      format_ = Format(**marker["formats"][published_name(path)])
    except (KeyError, TypeError) as error:
      raise FnxError(f"{folder / MARKER} is damaged at {error}") from error
    leaves = {name: lazy(path, (*path, name)) for name in LEAVES if (*path, name) in stores}
    tensors[published_name(path)] = _quantised(format_, leaves)
  return tensors


def _quantised(format_: Format, leaves: dict[str, Lazy]) -> Matrix:
  readers = {name: reader(leaf, leaf.shape[-1]) for name, leaf in leaves.items()}

  def read(*span: int) -> Quantised:
    arrays: dict[str, Any] = dict.fromkeys(LEAVES) | {
      name: rows(*span) for name, rows in readers.items()
    }
    if arrays["scales"].dtype == np.uint8:
      arrays["scales"] = arrays["scales"].view("float8_e4m3fn")
    return Quantised(**arrays, format=format_)

  rows, groups = flat_shape(leaves["scales"].shape)
  return Matrix(rows, groups * format_.group, read)
