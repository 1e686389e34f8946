"""A tree of arrays in an Orbax folder, with what is needed to tell that it is whole.

The arrays go straight through TensorStore, Orbax's storage. Orbax itself reads all at once, copies
all before it writes, and after a failed save its threads go on writing into the cleared folder.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import SequenceKey

from fnx.errors import FnxError, one_line
from fnx.storage import digests
from fnx.validation.json_files import Fields, Size, read_json

Keys = tuple[str, ...]

_SEQUENCE_KEY, _DICT_KEY = 1, 2  # Orbax's numbers for them
_CHUNK_ELEMENTS = 2**26
_COMMIT_BYTES = 2**28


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
  path = folder.absolute() / name
  arrays = {dotted(place): leaf for place, leaf in jax.tree.leaves_with_path(tree)}
  path.mkdir()
  try:
    _write_arrays(path, arrays)
  except ValueError as error:  # TensorStore's word for a full disk
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
      raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
    raise OSError(one_line(error).partition(" [")[0]) from error
  (path / "_METADATA").write_text(json.dumps(_metadata_of(tree)))
  (path / "commit_success.txt").touch()  # without it, Orbax takes the folder for unfinished
  data = sorted((folder / name).glob("d/*"))
  return Manifest(
    sizes={file.relative_to(folder).as_posix(): file.stat().st_size for file in data},
    digests={key: digests.of_array(array) for key, array in arrays.items()},
  )


def _write_arrays(path: Path, arrays: dict[str, Any]) -> None:
  """A commit writes one data file and is waited for, so a failure leaves no write under way."""
  import tensorstore

  base = {"driver": "file", "path": f"{path}/"}
  store = {"driver": "ocdbt", "base": base, "target_data_file_size": 0}  # 0 sets no limit
  context = tensorstore.Context()
  commit, pending_bytes = tensorstore.Transaction(atomic=True), 0
  for name, array in arrays.items():
    values = np.asarray(array)
    spec = {
      "driver": "zarr",
      "kvstore": store | {"path": name},
      "metadata": {"compressor": {"id": "zstd", "level": 1}},
      "store_data_equal_to_fill_value": True,  # so that an absent chunk means damage
    }
    stored = tensorstore.open(
      spec,
      create=True,
      dtype=tensorstore.dtype(values.dtype),
      shape=values.shape,
      chunk_layout=tensorstore.ChunkLayout(chunk_shape=_chunk_shape(values)),
      context=context,
      transaction=commit,
    )
    stored.result().write(values, can_reference_source_data_indefinitely=True).result()
    pending_bytes += values.nbytes
    if pending_bytes >= _COMMIT_BYTES:
      commit.commit_sync()
      commit, pending_bytes = tensorstore.Transaction(atomic=True), 0
  commit.commit_sync()


def _chunk_shape(values: np.ndarray) -> tuple[int, ...]:
  """Whole rows, in chunks of equal size, since the last one is stored padded."""
  chunks = max(1, -(-values.size // _CHUNK_ELEMENTS))
  rows = [-(-length // chunks) for length in values.shape[:1]]
  return tuple(max(1, length) for length in (*rows, *values.shape[1:]))


def _metadata_of(tree: Any) -> dict[str, Any]:
  nodes = {}
  for place, node in jax.tree.leaves_with_path(tree, is_leaf=_is_empty):
    keys = tuple(dotted([key]) for key in place)
    kinds = [_SEQUENCE_KEY if isinstance(key, SequenceKey) else _DICT_KEY for key in place]
    nodes[str(keys)] = {
      "key_metadata": [{"key": k, "key_type": kind} for k, kind in zip(keys, kinds, strict=True)],
      "value_metadata": {
        "value_type": "None" if _is_empty(node) else "np.ndarray",
        "skip_deserialize": _is_empty(node),
      },
    }
  return {
    "tree_metadata": nodes,
    "use_ocdbt": True,
    "use_zarr3": False,
    "store_array_data_equal_to_fill_value": True,
  }


def _is_empty(node: Any) -> bool:
  return not jax.tree.leaves(node)


def open_arrays(folder: Path, name: str, manifest: Manifest) -> dict[Keys, StoredArray]:
  """Each is read on its own."""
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
