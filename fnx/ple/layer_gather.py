"""One PLE layer's gather in Python: duplicates first, then the row cache, then the disk."""

from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from fnx.errors import check_integer
from fnx.ple.counters import Counters
from fnx.ple.formats.stored import StoredRows
from fnx.ple.hashing import NgramHash
from fnx.ple.options import TableOptions
from fnx.ple.reader import Reader
from fnx.ple.row_cache import RowCache
from fnx.ple.workers import Workers

_SEEDED_AT_ONCE = 2**15

Begun = np.ndarray | Callable[[], np.ndarray]  # rows that were at hand, or what waits for them


def finished(begun: Begun) -> np.ndarray:
  return begun() if callable(begun) else begun


class LayerGather:
  def __init__(
    self, stored: StoredRows, hash_: NgramHash, options: TableOptions, workers: Workers
  ) -> None:
    self.stored = stored
    self.hash = hash_
    self.reader = Reader(stored, workers, options.read_ahead)
    budget = options.cache_bytes // len(hash_.config.ple_layer_ids)
    self.cache = RowCache(budget, len(stored), stored.codec.record_bytes)

  def records(self, ids: np.ndarray, counters: Counters | None) -> np.ndarray:
    check_row_ids(ids, len(self.stored))
    distinct, back = _distinct(ids)
    records, hits, pages = self._fetch(distinct)
    if counters is not None:  # only now, so that a failed gather leaves the sum true
      counters.count_gather(len(ids) - len(distinct), hits, len(distinct) - hits, pages)
    return records.take(back, 0)

  def seed(self, ids: np.ndarray) -> None:
    """Takes the hottest first."""
    ids = ids[: self.cache.capacity]
    with tqdm(desc="seeding the row cache", total=len(ids), delay=2, leave=False) as bar:
      for at in reversed(range(0, len(ids), _SEEDED_AT_ONCE)):  # the hottest last, so they stay
        piece = ids[at : at + _SEEDED_AT_ONCE][::-1]
        distinct, back = _distinct(piece)
        self.keep(piece, self.reader.read(distinct)[0][back])
        bar.update(len(piece))

  def keep(self, ids: np.ndarray, records: np.ndarray) -> None:
    self.cache.add(ids, records)

  def prewarm(self) -> None:
    self.reader.prewarm()

  def close(self) -> None:
    """It has no threads of its own."""

  def _fetch(self, ids: np.ndarray) -> tuple[np.ndarray, int, int]:
    """The records of sorted, distinct ids, with the counts of cache hits and of pages."""
    if not self.cache.capacity:
      records, pages = self.reader.read(ids)
      return records, 0, pages
    found, cached = self.cache.find(ids)
    if len(found) == len(ids):
      return cached, len(found), 0
    missed = np.delete(np.arange(len(ids)), found) if len(found) else slice(None)
    records, pages = self.reader.read(ids[missed])
    self.cache.add(ids[missed], records)
    if len(found):
      fresh = records
      records = np.empty((len(ids), records.shape[1]), np.uint8)
      records[found] = cached
      records[missed] = fresh
    return records, len(found), pages


def check_row_ids(ids: np.ndarray, rows: int) -> None:
  for extreme in (ids.min(), ids.max()):
    check_integer("a row id", int(extreme), 0, rows - 1)


def _distinct(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
  """`np.unique` with its inverse, which takes as long as all the rest of a 16-row gather."""
  order = ids.argsort()
  ordered = ids[order].astype(np.int64, copy=False)
  steps = ordered[1:] != ordered[:-1]
  back = np.empty(len(ids), np.intp)
  if np.count_nonzero(steps) == len(steps):
    back[order] = np.arange(len(ids))
    return ordered, back
  first = np.concatenate([[True], steps])
  back[order] = first.cumsum() - 1
  return ordered[first], back
