"""The Orbax layout: parameters in `params/`, and the rest as in the published layout.

The table stays in safetensors files, because it must be mapped and Orbax can only load it.
"""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fnx.errors import FnxError, one_line, parse_json_object
from fnx.model import Params
from fnx.weights.tree import param_tensors

MARKER, PARAMS = "fnx_format.json", "params"
_VERSION = 1


def write_params(folder: Path, params: Params) -> None:
  import orbax.checkpoint as ocp  # takes seconds, and most runs never need it

  with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(folder.absolute() / PARAMS, params)
  data = sorted((folder / PARAMS).rglob("d/*"))
  sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in data}
  marker = {"layout": "orbax", "version": _VERSION, "sizes": sizes}
  (folder / MARKER).write_text(json.dumps(marker, indent=2) + "\n")


def read_params(folder: Path) -> dict[str, np.ndarray]:
  """The parameters under their published names, whatever devices they were saved from."""
  import orbax.checkpoint as ocp

  marker = parse_json_object((folder / MARKER).read_bytes(), MARKER)
  if (version := marker.get("version")) != _VERSION:
    raise FnxError(f"{folder} has format version {version!r}; this fnx reads {_VERSION}")
  # Orbax would meet a half-copied file amid many reads, and the others then print tracebacks.
  for name, size in marker.get("sizes", {}).items():
    if not (folder / name).is_file() or (folder / name).stat().st_size != size:
      raise FnxError(f"{folder / name} is missing or cut off")
  path = folder.absolute() / PARAMS
  try:
    with ocp.PyTreeCheckpointer() as checkpointer:
      described: Any = checkpointer.metadata(path).item_metadata
      on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), described.tree)
      params = checkpointer.restore(path, restore_args=on_host)
  except Exception as error:  # Orbax and TensorStore raise many kinds, bare ones included
    raise FnxError(f"{path} is damaged: {one_line(error)}") from error
  return param_tensors(params)
