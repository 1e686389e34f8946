"""One layer of a table as the `Description` of `kernels/host/gather.cc`: a row of 64-bit words."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fnx.ple.formats.stored import PAGE, StoredRows, Strip
from fnx.ple.hashing import NgramHash
from fnx.ple.native.encodings import Encoding
from fnx.ple.options import TableOptions
from fnx.storage import files
from fnx.storage.forms import Form

_NO_ENCODING = Encoding(Form((0, 0), 0, "plain", "float32"))
_WAYS = 8  # slots in a set of the row cache
_INDEX_BYTES = 16  # of a slot


class Description:
  """It keeps alive the arrays that its words point to."""

  def __init__(
    self,
    stored: StoredRows,
    hash_: NgramHash,
    encoding: Encoding | None,
    options: TableOptions,
  ) -> None:
    budget = options.cache_bytes // len(hash_.config.ple_layer_ids)
    cache = _cache(budget, len(stored), stored.codec.record_bytes)
    self.cached_rows = cache[0] * _WAYS
    self._fields = [
      len(stored),
      *_layout(stored, options),
      *cache,
      *_hash(hash_),
      *(encoding or _NO_ENCODING).fields,
      *_overlay(stored),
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


def _cache(budget: int, rows: int, record_bytes: int) -> tuple[Any, ...]:
  """It takes at most `budget` bytes, and no more than holds all the `rows`."""
  sets = min(budget // (_WAYS * (record_bytes + _INDEX_BYTES)), -(-rows // _WAYS))
  ids = np.full((sets, _WAYS), -1, np.int64)
  last_uses = np.full((sets, _WAYS), 0, np.int64)
  # All sets' first slots lie together, so the OS backs this with memory only as it fills. Those
  # are touched now, or the first gathers would each wait for a huge page to be cleared.
  records = np.zeros((_WAYS, sets, record_bytes), np.uint8)
  records[0] = 0
  return sets, _WAYS, record_bytes, ids, last_uses, records


def _hash(hash_: NgramHash) -> tuple[Any, ...]:
  config = hash_.config
  counts = config.vocab_size, config.eos_token_id, config.ngram_size - 1, config.heads_per_ngram
  return *counts, _integers(hash_.multipliers), _integers(hash_.sizes)


def _overlay(stored: StoredRows) -> tuple[Any, ...]:
  if not (overlay := stored.overlay):
    return 0, None, None
  ids = np.ascontiguousarray(overlay.ids, np.int64)
  return len(ids), ids, np.ascontiguousarray(overlay.values, np.float32)
