"""Opening a file of one record per row: fnx's own, or MTPLX's. Both are safetensors files."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from fnx.errors import FnxError, check_version
from fnx.ple.formats import codecs, provenance
from fnx.ple.formats.stored import PAGE, StoredRows, Strip
from fnx.storage.lazy import FileTensor
from fnx.storage.tensor_files import TensorFile, open_file

FORMAT = "fnx_ngram_rows"
VERSION = "1"
_MTPLX_FORMAT = "mtplx_ngram_rows_v1"


def is_row_file(opened: TensorFile) -> bool:
  return opened.metadata.get("format") in (FORMAT, _MTPLX_FORMAT)


def open_rows(path: str | os.PathLike[str], source: Sequence[StoredRows]) -> list[StoredRows]:
  """The file's rows. It is refused unless it was made from `source` as that is now."""
  if not Path(path).expanduser().is_file():
    raise FnxError(f"the packed table {path} does not exist; `fnx table pack` makes one")
  opened = open_file(Path(path).expanduser())
  if not is_row_file(opened):
    raise FnxError(f"{path} is not a packed table; `fnx table pack` makes one")
  try:
    layers = (_open_own if opened.metadata["format"] == FORMAT else _open_mtplx)(opened, source)
  except FnxError:
    raise
  except (KeyError, TypeError, ValueError) as error:
    raise FnxError(f"the header of {path} is damaged at {error}") from error
  if layers is None:
    raise FnxError(f"{path} is stale: it was not made from this checkpoint's table; pack it again")
  return layers


def describe(source: Sequence[StoredRows]) -> list[dict[str, object]]:
  return [{"rows": len(layer), "codec": codecs.to_json(layer.codec)} for layer in source]


def shape_of(rows: int, record_bytes: int, padded: bool) -> tuple[int, int]:
  return (-(-rows // (PAGE // record_bytes)), PAGE) if padded else (rows, record_bytes)


def stored_in(tensor: FileTensor, rows: int, codec: codecs.Codec, padded: bool) -> StoredRows:
  shape = shape_of(rows, codec.record_bytes, padded)
  if (tensor.shape, tensor.dtype.name) != (shape, "uint8"):
    raise FnxError(f"{tensor.file.path} must hold uint8 {list(shape)}, not {list(tensor.shape)}")
  return StoredRows(codec, [[Strip(tensor.file, tensor.start, rows, codec.record_bytes, padded)]])


def _open_own(opened: TensorFile, source: Sequence[StoredRows]) -> list[StoredRows] | None:
  check_version(opened.file.path, opened.metadata.get("version"), VERSION)
  origin = json.loads(opened.metadata["source"])
  padded = json.loads(opened.metadata["padded"])
  if (origin["layers"], origin["sample"]) != (describe(source), provenance.sample_digest(source)):
    return None
  layers = [
    stored_in(opened.tensors[f"records.{i}"], len(layer), codecs.from_json(codec), padded)
    for i, (layer, codec) in enumerate(
      zip(source, json.loads(opened.metadata["codecs"]), strict=True)
    )
  ]
  is_current = provenance.is_current(layers, source, origin["files"], lambda: origin["sha256"])
  return layers if is_current else None


def _open_mtplx(opened: TensorFile, source: Sequence[StoredRows]) -> list[StoredRows] | None:
  """It stores neither a codec nor a digest of the rows, so its rows are compared themselves."""
  origin = json.loads(opened.metadata["source"])
  tensor = opened.tensors["ngram.records"]
  if [(len(layer), layer.codec.record_bytes) for layer in source] != [tensor.shape]:
    return None
  layers = [stored_in(tensor, len(source[0]), source[0].codec, padded=False)]
  if provenance.sample_digest(layers) != provenance.sample_digest(source):
    return None
  files = [[origin["size"], origin["mtime_ns"], origin["ctime_ns"]]]
  is_current = provenance.is_current(layers, source, files, lambda: provenance.full_digest(layers))
  return layers if is_current else None
