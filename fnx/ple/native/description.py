"""One layer of a table as the `Description` of `kernels/host/gather.cc`: a row of 64-bit words."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fnx.ple.formats.stored import PAGE, StoredRows, Strip
from fnx.ple.hashing import NgramHash
from fnx.ple.native.encodings import Encoding
from fnx.ple.options import TableOptions
from fnx.ple.row_cache import RowCache
from fnx.storage import files
from fnx.storage.forms import Form

_NO_ENCODING = Encoding(Form((0, 0), 0, "plain", "float32"))


class Description:
  """It keeps alive the arrays that its words point to."""

  def __init__(
    self,
    stored: StoredRows,
    hash_: NgramHash,
    cache: RowCache,
    encoding: Encoding | None,
    options: TableOptions,
  ) -> None:
    self._fields = [
      len(stored),
      *_layout(stored, options),
      *cache.arrays(),
      *_hash(hash_),
      *(encoding or _NO_ENCODING).fields,
      *_patch(stored),
    ]
    self.words = _integers(map(_word, self._fields))


def _word(field: Any) -> int:
  if isinstance(field, np.ndarray):
    return field.ctypes.data
  if isinstance(field, float):
    return int(np.float64(field).view(np.int64))
  return int(field or 0)


def _integers(values: Iterable[Any]) -> np.ndarray:
  return np.array(list(values), np.int64)


def _layout(stored: StoredRows, options: TableOptions) -> tuple[Any, ...]:
  numbers = {file: number for number, file in enumerate(stored.files)}

  def placed(strip: Strip) -> tuple[int, ...]:
    home = strip.home
    file, start = (-1, home.ctypes.data) if isinstance(home, np.ndarray) else (numbers[home], 0)
    return file, start + strip.start, strip.rows, strip.size, PAGE * strip.padded

  opened = _integers((file.descriptor, file.size, file.status.st_mtime_ns) for file in stored.files)
  strips = _integers(placed(strip) for shard in stored.shards for strip in shard)
  counts = len(stored.files), len(stored.shards), len(stored.shards[0])
  return *counts, opened, strips, options.workers, options.read_ahead and files.CAN_ADVISE


def _hash(hash_: NgramHash) -> tuple[Any, ...]:
  config = hash_.config
  counts = config.vocab_size, config.eos_token_id, config.ngram_size - 1, config.heads_per_ngram
  return *counts, _integers(hash_.multipliers), _integers(hash_.sizes)


def _patch(stored: StoredRows) -> tuple[Any, ...]:
  if not (patch := stored.patch):
    return 0, None, None
  ids = np.ascontiguousarray(patch.ids, np.int64)
  return len(ids), ids, np.ascontiguousarray(patch.values, np.float32)
