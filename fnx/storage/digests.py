"""SHA-256 digests of what fnx stores, so that damage is found before it is used."""

import contextlib
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fnx.errors import FnxError
from fnx.storage.files import OpenFile
from fnx.validation.json_files import Fields

_ALWAYS_READ_BYTES = 2**28
_BYTES_AT_ONCE = 2**24


class FileDigest(Fields):
  sha256: str
  stamp: str = ""  # of the file as it was written. A copy has another.


def of_parts(parts: Iterable[bytes | memoryview]) -> str:
  digest = hashlib.sha256()
  for part in parts:
    digest.update(part)
  return digest.hexdigest()


def of_array(array: Any) -> str:
  values = np.asarray(array)
  header = f"{values.dtype.name}{values.shape}".encode()
  return of_parts([header, values.ravel().view(np.uint8).data])


def of_file(file: OpenFile, start: int = 0) -> FileDigest:
  starts = range(start, file.size, _BYTES_AT_ONCE)
  bar = tqdm(starts, f"hashing {file.path.name}", delay=2, leave=False)
  parts = (file.read(at, min(_BYTES_AT_ONCE, file.size - at)) for at in bar)
  return FileDigest(sha256=of_parts(parts), stamp=_stamp(file))


def of_tensor_files(folder: Path) -> dict[str, FileDigest]:
  return {path.name: of_file(OpenFile(path)) for path in sorted(folder.glob("*.safetensors"))}


def check_files(folder: Path, recorded: Mapping[str, FileDigest]) -> None:
  for name, digest in recorded.items():
    check_file(OpenFile(folder / name), digest)


def check_file(file: OpenFile, recorded: FileDigest, start: int = 0) -> None:
  """A table takes minutes to read, so a large file is read only once after each copy or change."""
  note, checked = _note(file, recorded.sha256)
  was_checked = recorded.stamp == _stamp(file) or (note.is_file() and note.read_bytes() == checked)
  if file.size > _ALWAYS_READ_BYTES and was_checked:
    return
  if of_file(file, start).sha256 != recorded.sha256:
    raise FnxError(f"{file.path} is damaged: it has other bytes than were saved")
  note_as_checked(file, recorded.sha256)


def note_as_checked(file: OpenFile, sha256: str) -> None:
  note, checked = _note(file, sha256)
  if file.size > _ALWAYS_READ_BYTES:
    with contextlib.suppress(OSError):  # in a read-only folder, every load checks
      note.write_bytes(checked)


def _note(file: OpenFile, sha256: str) -> tuple[Path, bytes]:
  return file.path.with_name(f".{file.path.name}.whole"), f"{sha256} {_stamp(file)}".encode()


def _stamp(file: OpenFile) -> str:
  return f"{file.size} {file.status.st_mtime_ns} {file.status.st_ino}"
