"""Whether a row file still holds the rows of its source.

Reading a whole table takes minutes, so that is done only when the source files' times have
changed, as they do in a copy. A note beside the row file then spares the next load.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from tqdm import tqdm

from fnx.ple.formats.stored import StoredRows

_ALWAYS_READ_BYTES = 2**26
_SAMPLES = 64

Stamps = list[list[int]]


def stamps(layers: Sequence[StoredRows]) -> Stamps:
  """The change time is among them because no tool can set it back."""
  statuses = (file.status for layer in layers for file in layer.files)
  return [[status.st_size, status.st_mtime_ns, status.st_ctime_ns] for status in statuses]


def sample_digest(layers: Sequence[StoredRows]) -> str:
  """Of rows spread evenly. It refuses another model's table at once."""
  digest = hashlib.sha256()
  for layer in layers:
    for row in (len(layer) * i // _SAMPLES for i in range(_SAMPLES)):
      digest.update(layer.records(row, row + 1).data)
  return digest.hexdigest()


def full_digest(layers: Sequence[StoredRows]) -> str:
  digest = hashlib.sha256()
  with row_bar("checking the table", layers) as bar:
    for layer in layers:
      for _, records in layer.pieces():
        digest.update(records.data)
        bar.update(len(records))
  return digest.hexdigest()


def row_bar(label: str, layers: Sequence[StoredRows]) -> tqdm:
  total = sum(map(len, layers))
  return tqdm(desc=label, total=total, unit="row", unit_scale=True, delay=2, leave=False)


def is_current(
  packed: Sequence[StoredRows],
  source: Sequence[StoredRows],
  recorded: Stamps,
  expected_digest: Callable[[], str],
) -> bool:
  size = sum(layer.nbytes for layer in source)
  if size <= _ALWAYS_READ_BYTES or not stamps(source):
    return full_digest(source) == expected_digest()
  path: Path = packed[0].files[0].path
  note = path.with_name(f".{path.name}.checked")
  checked = json.dumps(stamps([*packed, *source]))
  if recorded == stamps(source) or (note.is_file() and note.read_bytes() == checked.encode()):
    return True
  if full_digest(source) != expected_digest():
    return False
  with contextlib.suppress(OSError):  # in a read-only folder, every load checks
    note.write_text(checked)
  return True
