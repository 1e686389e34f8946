"""Rewriting a table as one record per row."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fnx.errors import FnxError, check_integer
from fnx.ple.formats import codecs, provenance, row_files
from fnx.ple.formats.codecs import Affine, RowFormat
from fnx.ple.formats.stored import PAGE, StoredRows
from fnx.ple.table import Table
from fnx.storage import digests, files
from fnx.storage.files import OpenFile
from fnx.storage.lazy import FileTensor
from fnx.storage.paths import user_path
from fnx.storage.staging import replacing_file
from fnx.storage.tensor_files import open_file
from fnx.validation.arguments import checked

_GROUP = 32


@checked
def pack(
  table: Table,
  out: str | os.PathLike[str],
  *,
  bits: int | None = None,
  group_size: int | None = None,
  pad: bool = False,
) -> None:
  """Writes the file that `table_file=` takes. Without `bits`, every row keeps its bits.

  With `pad`, no record straddles a page. `out` appears only once every row has been read back.
  """
  source = table.stored
  path = user_path(out)
  if not source:
    raise FnxError("this model has no n-gram table")
  if table.to_save != source or any(x.overlay and x.overlay.is_an_edit for x in source):
    raise FnxError("a packed table holds only a checkpoint's own rows, and this one is edited")
  targets = [_target(layer.codec, bits, group_size, pad) for layer in source]
  shapes = [
    row_files.shape_of(len(layer), codec.record_bytes, pad)
    for layer, codec in zip(source, targets, strict=True)
  ]
  of_source = hashlib.sha256()
  of_packed = hashlib.sha256()

  def header() -> bytes:
    return _header(source, targets, shapes, pad, of_source.hexdigest(), of_packed.hexdigest())

  _check_replaceable(path, source)
  start = len(header())
  size = start + sum(map(math.prod, shapes))
  with replacing_file(path, size) as file, provenance.row_bar("packing", source) as bar:
    written = OpenFile(path, file.fileno())
    for layer, codec, shape in zip(source, targets, shapes, strict=True):
      tensor = FileTensor(written, file.seek(start), shape, np.uint8)
      packed = row_files.stored_in(tensor, len(layer), codec, pad)
      start += tensor.nbytes
      for first, records in layer.pieces(PAGE // codec.record_bytes if pad else 1):
        of_source.update(records.data)
        if bits is not None:
          records = codec.encode(layer.codec.decode(records))
        data = _paged(records) if pad else records
        of_packed.update(data.data)
        _write_to_disk(file, data)
        if not np.array_equal(packed.records(first, first + len(records)), records):
          raise FnxError(f"{path} reads back wrong from row {first} on; the disk may be faulty")
        bar.update(len(records))
      for opened in layer.files:
        opened.check_unchanged()
    file.seek(0)
    file.write(header())
  digests.note_as_checked(OpenFile(path), of_packed.hexdigest())


def _target(codec: RowFormat, bits: int | None, group_size: int | None, pad: bool) -> RowFormat:
  if bits is not None:
    group = math.gcd(codec.width, _GROUP) if group_size is None else group_size
    check_integer("group_size", group, 1)
    codec = Affine(codec.width, bits, group)
  elif group_size is not None:
    raise FnxError("group_size needs bits")
  if pad and codec.record_bytes > PAGE:
    raise FnxError(f"a record of {codec.record_bytes} bytes cannot be padded into a page of {PAGE}")
  return codec


def _check_replaceable(path: Path, source: Sequence[StoredRows]) -> None:
  if not path.parent.is_dir():
    raise FnxError(f"the folder of {path} does not exist")
  if path.exists():
    if any(os.path.samestat(path.stat(), f.status) for layer in source for f in layer.files):
      raise FnxError(f"{path} holds the table that is to be packed; name another file")
    try:
      replaceable = path.is_file() and row_files.is_row_file(open_file(path))
    except FnxError:
      replaceable = False
    if not replaceable:
      raise FnxError(f"{path} exists and is not a whole packed table; remove it or name another")


def _header(
  source: Sequence[StoredRows],
  targets: list[RowFormat],
  shapes: list[tuple[int, int]],
  pad: bool,
  source_digest: str,
  packed_digest: str,
) -> bytes:
  """Padded to whole pages, so that the records begin on one."""
  origin = {
    "layers": row_files.describe(source),
    "files": provenance.stamps(source),
    "sample": provenance.sample_digest(source),
    "sha256": source_digest,
  }
  metadata = {
    "format": row_files.FORMAT,
    "version": row_files.VERSION,
    "codecs": json.dumps(list(map(codecs.to_json, targets))),
    "padded": json.dumps(bool(pad)),
    "source": json.dumps(origin),
    "records_sha256": packed_digest,
  }
  header: dict[str, object] = {"__metadata__": metadata}
  start = 0
  for i, shape in enumerate(shapes):
    offsets = [start, start := start + math.prod(shape)]
    header[f"records.{i}"] = {"dtype": "U8", "shape": shape, "data_offsets": offsets}
  text = json.dumps(header).encode()
  text += b" " * (-(8 + len(text)) % PAGE)
  return len(text).to_bytes(8, "little") + text


def _paged(records: np.ndarray) -> np.ndarray:
  per_page = PAGE // records.shape[1]
  whole = np.pad(records, [(0, -len(records) % per_page), (0, 0)])
  pages = whole.reshape(len(whole) // per_page, -1)
  return np.pad(pages, [(0, 0), (0, PAGE - pages.shape[1])])


def _write_to_disk(file: BinaryIO, data: np.ndarray) -> None:
  """Drops the pages too, so that reading back checks the disk and not the OS's copy."""
  file.write(data.data)
  file.flush()
  os.fsync(file.fileno())
  if files.CAN_ADVISE:
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
