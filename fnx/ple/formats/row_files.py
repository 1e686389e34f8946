"""Opening a file of one record per row: fnx's own, or MTPLX's. Both are safetensors files."""

import os
from collections.abc import Sequence
from typing import Any

import pydantic

from fnx.errors import FnxError, check_version
from fnx.ple.formats import codecs, provenance
from fnx.ple.formats.codecs import Described
from fnx.ple.formats.stored import PAGE, StoredRows, Strip
from fnx.storage import digests
from fnx.storage.lazy import FileTensor
from fnx.storage.paths import user_path
from fnx.storage.tensor_files import TensorFile, open_file
from fnx.validation.json_files import Fields, typed

FORMAT = "fnx_ngram_rows"
VERSION = "1"
_MTPLX_FORMAT = "mtplx_ngram_rows_v1"


class _Origin(Fields):
  layers: list[dict[str, Any]]
  files: list[list[int]]
  sample: str
  sha256: str


class _Header(Fields):
  """Safetensors metadata holds only strings."""

  source: pydantic.Json[_Origin]
  codecs: pydantic.Json[list[Described]]
  padded: pydantic.Json[bool]
  records_sha256: str | None = None  # earlier releases wrote none


class _MtplxOrigin(Fields):
  size: int
  mtime_ns: int
  ctime_ns: int


class _MtplxHeader(Fields):
  source: pydantic.Json[_MtplxOrigin]


def is_row_file(opened: TensorFile) -> bool:
  return opened.metadata.get("format") in (FORMAT, _MTPLX_FORMAT)


def open_rows(path: str | os.PathLike[str], source: Sequence[StoredRows]) -> list[StoredRows]:
  """The file's rows. It is refused unless it was made from `source` as that is now."""
  if not user_path(path).exists():
    raise FnxError(f"the packed table {path} does not exist; `fnx table pack` makes one")
  opened = open_file(user_path(path))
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


def stored_in(tensor: FileTensor, rows: int, codec: codecs.RowFormat, padded: bool) -> StoredRows:
  if padded and codec.record_bytes > PAGE:
    raise FnxError(f"{tensor.file.path} cannot hold records of {codec.record_bytes} bytes in pages")
  shape = shape_of(rows, codec.record_bytes, padded)
  if (tensor.shape, tensor.dtype.name) != (shape, "uint8"):
    raise FnxError(f"{tensor.file.path} must hold uint8 {list(shape)}, not {list(tensor.shape)}")
  return StoredRows(codec, [[Strip(tensor.file, tensor.start, rows, codec.record_bytes, padded)]])


def _open_own(opened: TensorFile, source: Sequence[StoredRows]) -> list[StoredRows] | None:
  check_version(opened.file.path, opened.metadata.get("version"), VERSION)
  header = typed(_Header, opened.metadata, f"the header of {opened.file.path}")
  origin = header.source
  if (origin.layers, origin.sample) != (describe(source), provenance.sample_digest(source)):
    return None
  layers = []
  for i, (layer, described) in enumerate(zip(source, header.codecs, strict=True)):
    codec = codecs.from_json(described)
    is_whole = codec == layer.codec or isinstance(codec, codecs.Affine)  # all that `pack` writes
    if not is_whole or codec.width != layer.codec.width:
      raise ValueError("codecs")
    layers.append(stored_in(opened.tensors[f"records.{i}"], len(layer), codec, header.padded))
  if header.records_sha256 is not None:
    recorded = digests.FileDigest(sha256=header.records_sha256)
    digests.check_file(opened.file, recorded, opened.tensors["records.0"].start)
  is_current = provenance.is_current(layers, source, origin.files, lambda: origin.sha256)
  return layers if is_current else None


def _open_mtplx(opened: TensorFile, source: Sequence[StoredRows]) -> list[StoredRows] | None:
  """It stores neither a codec nor a digest of the rows, so its rows are compared themselves."""
  origin = typed(_MtplxHeader, opened.metadata, f"the header of {opened.file.path}").source
  tensor = opened.tensors["ngram.records"]
  if [(len(layer), layer.codec.record_bytes) for layer in source] != [tensor.shape]:
    return None
  layers = [stored_in(tensor, len(source[0]), source[0].codec, padded=False)]
  if provenance.sample_digest(layers) != provenance.sample_digest(source):
    return None
  files = [[origin.size, origin.mtime_ns, origin.ctime_ns]]
  is_current = provenance.is_current(layers, source, files, lambda: provenance.full_digest(layers))
  return layers if is_current else None
