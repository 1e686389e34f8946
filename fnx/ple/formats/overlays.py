"""An overlay's file: some rows of a table, to lay over the stored ones in any layout.

It is safetensors, with `ids.N` and `rows.N` for each PLE layer. The metadata identify the hash,
and not the weights, so that it also fits a quantised copy of the model.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from fnx.errors import FnxError
from fnx.ple.formats.stored import Overlay, StoredRows
from fnx.ple.hashing import NgramHash
from fnx.storage import digests, small_tensor_files
from fnx.storage.paths import UserPath, user_path

FILE = "overlay.safetensors"
_KIND = small_tensor_files.Kind("fnx_overlay", "1", "an overlay of the n-gram table")


def write(path: UserPath, layers: Sequence[StoredRows], hashes: Sequence[NgramHash]) -> None:
  tensors = {}
  for i, layer in enumerate(layers):
    if overlay := layer.overlay:
      narrow = overlay.values.astype(ml_dtypes.bfloat16)
      tensors[f"ids.{i}"] = overlay.ids.astype(np.min_scalar_type(len(layer)))
      tensors[f"rows.{i}"] = narrow if (narrow == overlay.values).all() else overlay.values
  if not tensors:
    raise FnxError("no row of this table was changed by `with_rows`, so there is no overlay")
  _KIND.write(path, tensors, hash=_digest(hashes))


def laid_over(
  layers: Sequence[StoredRows], hashes: Sequence[NgramHash], path: UserPath
) -> list[StoredRows]:
  """`path` may be the folder of the run that wrote it."""
  tensors, metadata = _KIND.read(user_path(path) / FILE if user_path(path).is_dir() else path)
  if metadata.get("hash") != _digest(hashes):
    raise FnxError(f"{path} was made for a model with another hash or row width")
  return [
    with_rows(layer, tensors[f"ids.{i}"], tensors[f"rows.{i}"]) if f"ids.{i}" in tensors else layer
    for i, layer in enumerate(layers)
  ]


def with_rows(layer: StoredRows, ids: np.ndarray, values: np.ndarray) -> StoredRows:
  if ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= len(layer))).any():
    raise FnxError(f"row ids must be integers from 0 to {len(layer) - 1}")
  if values.shape != (wanted := (*ids.shape, layer.codec.width)):
    raise FnxError(f"the rows must have the shape {list(wanted)}, not {list(values.shape)}")
  rows = values.reshape(-1, layer.codec.width).astype(np.float32)
  if not np.isfinite(rows).all():
    raise FnxError("a row holds NaN or infinity")
  distinct, firsts, places = np.unique(ids.ravel(), return_index=True, return_inverse=True)
  if (is_odd := (rows != rows[firsts[places]]).any(1)).any():
    raise FnxError(f"row {ids.ravel()[is_odd][0]} is given twice, with different values")
  return layer.overlaid(Overlay(distinct.astype(np.int64), rows[firsts], is_an_edit=True))


def _digest(hashes: Sequence[NgramHash]) -> str:
  """Of what decides the rows that a text reads. Layouts spell its settings in different ways."""
  numbers = [
    [*each.multipliers, *each.sizes, each.config.eos_token_id, each.table_shape[1]]
    for each in hashes
  ]
  return digests.of_array(np.array(numbers, np.int64))
