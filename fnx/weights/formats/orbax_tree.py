"""A tree of arrays in an Orbax folder, with what is needed to tell that it is whole."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import absl.logging
import jax
import numpy as np

from fnx.errors import FnxError, one_line
from fnx.storage import digests
from fnx.validation.json_files import Fields, Size, read_json

Keys = tuple[str, ...]


class Manifest(Fields):
  """It is kept in the JSON file of whatever holds the tree. Earlier releases wrote less of it."""

  sizes: dict[str, Size] = {}  # of the data files
  digests: dict[str, str] = {}  # of the arrays, by their dotted keys


class _Key(Fields):
  key: str


class _Value(Fields):
  skip_deserialize: bool = False  # an empty node


class _Node(Fields):
  key_metadata: list[_Key]
  value_metadata: _Value


class _Metadata(Fields):
  tree_metadata: dict[str, _Node]
  use_zarr3: bool


class StoredArray:
  def __init__(self, path: Path, name: str, is_zarr3: bool, digest: str | None) -> None:
    import tensorstore

    self._path = path
    self._name = name
    self._digest = digest
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}, "path": name}
    spec = {"driver": "zarr3" if is_zarr3 else "zarr", "kvstore": store}
    with _named_errors(path):
      self._array = tensorstore.open(spec, read=True).result()
    self.shape = tuple(self._array.shape)
    self.dtype = self._array.dtype.numpy_dtype

  def read(self) -> np.ndarray:
    with _named_errors(self._path):
      values = self._array.read().result()
    if self._digest is not None and digests.of_array(values) != self._digest:
      raise FnxError(f"{self._path} is damaged: {self._name} has other bits than were saved")
    return values


def dotted(path: Any) -> str:
  """A leaf's name in a folder, from its path in a pytree."""
  return jax.tree_util.keystr(path, simple=True, separator=".")


def write_tree(folder: Path, name: str, tree: Any) -> Manifest:
  """Writes `folder`/`name`."""
  import orbax.checkpoint as ocp  # takes seconds, and most runs never need it

  try:
    with _failing_quietly(), ocp.StandardCheckpointer() as checkpointer:
      checkpointer.save(folder.absolute() / name, tree)
  except ValueError as error:  # TensorStore's word for a full disk
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
      raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
    raise OSError(one_line(error).partition(" [")[0]) from error
  data = sorted((folder / name).rglob("d/*"))
  return Manifest(
    sizes={path.relative_to(folder).as_posix(): path.stat().st_size for path in data},
    digests={dotted(path): digests.of_array(x) for path, x in jax.tree.leaves_with_path(tree)},
  )


@contextlib.contextmanager
def _failing_quietly() -> Iterator[None]:
  """Each of Orbax's threads would print the error that the save then raises."""
  usual_hook = sys.unraisablehook

  def hook(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
      usual_hook(unraisable)

  def is_from_elsewhere(record: logging.LogRecord) -> bool:
    return "orbax" not in record.pathname

  sys.unraisablehook = hook
  absl.logging.get_absl_logger().addFilter(is_from_elsewhere)
  yield
  # After a failure both stay, since its threads end later.
  absl.logging.get_absl_logger().removeFilter(is_from_elsewhere)
  sys.unraisablehook = usual_hook


def open_arrays(folder: Path, name: str, manifest: Manifest) -> dict[Keys, StoredArray]:
  """Each is read on its own. Orbax itself would read all at once."""
  for file, size in manifest.sizes.items():
    if not (folder / file).is_file() or (folder / file).stat().st_size != size:
      raise FnxError(f"{folder / file} is missing or cut off")
  path = folder.absolute() / name
  with _named_errors(path):
    metadata = read_json(_Metadata, (path / "_METADATA").read_bytes(), "_METADATA")
  nodes = (x for x in metadata.tree_metadata.values() if not x.value_metadata.skip_deserialize)
  names = {keys: ".".join(keys) for x in nodes if (keys := tuple(k.key for k in x.key_metadata))}
  if manifest.digests and (odd := manifest.digests.keys() ^ names.values()):
    raise FnxError(f"{path} is damaged: {min(odd)} is listed only in part")
  return {
    keys: StoredArray(path, name, metadata.use_zarr3, manifest.digests.get(name))
    for keys, name in names.items()
  }


@contextlib.contextmanager
def _named_errors(path: Path) -> Iterator[None]:
  try:
    yield
  except Exception as error:  # TensorStore raises many kinds, bare ones included
    raise FnxError(f"{path} is damaged: {one_line(error).partition(' [')[0]}") from error
