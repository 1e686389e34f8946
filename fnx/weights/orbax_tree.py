"""A tree of arrays in an Orbax folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fnx.errors import FnxError, one_line


def write_tree(folder: Path, name: str, tree: Any) -> dict[str, int]:
  """Writes `folder`/`name`. Returns the sizes of its data files, for `read_tree` to check."""
  import orbax.checkpoint as ocp  # takes seconds, and most runs never need it

  with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(folder.absolute() / name, tree)
  data = sorted((folder / name).rglob("d/*"))
  return {path.relative_to(folder).as_posix(): path.stat().st_size for path in data}


def read_tree(folder: Path, name: str, sizes: Mapping[str, int]) -> Any:
  """NumPy arrays, whatever devices they were saved from."""
  import orbax.checkpoint as ocp

  # Orbax would meet a half-copied file amid many reads, and the others then print tracebacks.
  for file, size in sizes.items():
    if not (folder / file).is_file() or (folder / file).stat().st_size != size:
      raise FnxError(f"{folder / file} is missing or cut off")
  path = folder.absolute() / name
  try:
    with ocp.PyTreeCheckpointer() as checkpointer:
      described: Any = checkpointer.metadata(path).item_metadata
      on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), described.tree)
      return checkpointer.restore(path, restore_args=on_host)
  except Exception as error:  # Orbax and TensorStore raise many kinds, bare ones included
    raise FnxError(f"{path} is damaged: {one_line(error)}") from error
