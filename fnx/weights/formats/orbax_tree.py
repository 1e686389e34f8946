"""A tree of arrays in an Orbax folder."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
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

  _check_sizes(folder, sizes)
  path = folder.absolute() / name
  with _named_errors(path), ocp.PyTreeCheckpointer() as checkpointer:
    described: Any = checkpointer.metadata(path).item_metadata
    on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), described.tree)
    return checkpointer.restore(path, restore_args=on_host)


def open_arrays(
  folder: Path, name: str, sizes: Mapping[str, int]
) -> dict[tuple[str, ...], tuple[tuple[int, ...], np.dtype, Callable[[], np.ndarray]]]:
  """Each array's shape and dtype, and a function that reads it. Orbax itself reads all at once."""
  import tensorstore

  _check_sizes(folder, sizes)
  path = folder.absolute() / name

  def opened(keys: tuple[str, ...]) -> Any:
    store = {
      "driver": "ocdbt",
      "base": {"driver": "file", "path": f"{path}/"},
      "path": ".".join(keys),
    }
    driver = "zarr3" if described["use_zarr3"] else "zarr"
    array = tensorstore.open({"driver": driver, "kvstore": store}, read=True).result()

    def read() -> np.ndarray:
      with _named_errors(path):
        return array.read().result()

    return tuple(array.shape), array.dtype.numpy_dtype, read

  with _named_errors(path):
    described = json.loads((path / "_METADATA").read_bytes())
    entries = described["tree_metadata"].values()
    paths = [tuple(key["key"] for key in entry["key_metadata"]) for entry in entries]
    return {keys: opened(keys) for keys in paths}


def _check_sizes(folder: Path, sizes: Mapping[str, int]) -> None:
  """Orbax would meet a half-copied file amid many reads, and the others then print tracebacks."""
  for file, size in sizes.items():
    if not (folder / file).is_file() or (folder / file).stat().st_size != size:
      raise FnxError(f"{folder / file} is missing or cut off")


@contextlib.contextmanager
def _named_errors(path: Path) -> Iterator[None]:
  try:
    yield
  except Exception as error:  # Orbax and TensorStore raise many kinds, bare ones included
    raise FnxError(f"{path} is damaged: {one_line(error)}") from error
