"""Undecoded rows in memory.

A row belongs to one set of a few slots, and replaces the least recently used of them. So a whole
gather is looked up with a few array operations, and the index costs 16 bytes a row.
"""

import threading

import numpy as np

_WAYS = 8
_INDEX_BYTES = 16


class RowCache:
  def __init__(self, budget: int, rows: int, record_bytes: int) -> None:
    """It takes at most `budget` bytes, and no more than holds all of the table's `rows`."""
    self._sets = min(budget // (_WAYS * (record_bytes + _INDEX_BYTES)), -(-rows // _WAYS))
    self.capacity = self._sets * _WAYS
    # Zero means empty, so the OS backs these with memory only as they fill.
    self._tags = np.zeros((self._sets, _WAYS), np.int64)  # row id + 1
    self._last_use = np.zeros((self._sets, _WAYS), np.int64)
    self._records = np.zeros((self.capacity, record_bytes), np.uint8)
    self._record = np.dtype((np.void, record_bytes))
    self._clock = 0
    self._lock = threading.Lock()

  @property
  def nbytes(self) -> int:
    return self._tags.nbytes + self._last_use.nbytes + self._records.nbytes

  def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in `ids` of the rows that it holds, and their records."""
    sets = ids % self._sets
    with self._lock:
      found, ways = (self._tags.take(sets, 0) == (ids + 1)[:, None]).nonzero()
      slots = sets[found] * _WAYS + ways
      self._clock += 1
      self._last_use.put(slots, self._clock)
      return found, self._records.take(slots, 0)

  def add(self, ids: np.ndarray, records: np.ndarray) -> None:
    """Takes distinct ids. Where too many share a set, the later ones stay."""
    sets = ids % self._sets
    with self._lock:
      while len(ids):  # each pass places one row in each set
        order = sets.argsort(kind="stable")
        ordered = sets[order]
        deferred = order[1:][ordered[1:] == ordered[:-1]]
        if not len(deferred):
          return self._place(sets, ids + 1, records)
        now = np.delete(np.arange(len(ids)), deferred)
        self._place(sets[now], ids[now] + 1, records.take(now, 0))
        sets, ids, records = sets[deferred], ids[deferred], records.take(deferred, 0)

  def _place(self, sets: np.ndarray, tags: np.ndarray, records: np.ndarray) -> None:
    present = self._tags.take(sets, 0) == tags[:, None]  # another thread may have added it
    slots = sets * _WAYS + np.where(present, -1, self._last_use.take(sets, 0)).argmin(1)
    self._clock += 1
    self._tags.put(slots, 0)  # so that an interrupt cannot leave a tag on another row's record
    self._records.view(self._record).put(slots, records.view(self._record))
    self._tags.put(slots, tags)
    self._last_use.put(slots, self._clock)
