"""The Orbax layout: parameters in `params/`, and the rest as in the published layout.

The table stays in safetensors files, because it must be mapped and Orbax can only load it.
"""

import json
from pathlib import Path

import numpy as np

from fnx.errors import check_version, parse_json_object
from fnx.model import Params
from fnx.weights.orbax_tree import read_tree, write_tree
from fnx.weights.tree import param_tensors

MARKER, PARAMS = "fnx_format.json", "params"
_VERSION = 1


def write_params(folder: Path, params: Params) -> None:
  marker = {"layout": "orbax", "version": _VERSION, "sizes": write_tree(folder, PARAMS, params)}
  (folder / MARKER).write_text(json.dumps(marker, indent=2) + "\n")


def read_params(folder: Path) -> dict[str, np.ndarray]:
  """The parameters under their published names."""
  marker = parse_json_object((folder / MARKER).read_bytes(), MARKER)
  check_version(folder, marker.get("version"), _VERSION)
  return param_tensors(read_tree(folder, PARAMS, marker.get("sizes", {})))
