"""Undecoded rows in memory.

A row belongs to one set of a few slots, and replaces the least recently used of them. So a whole
gather is looked up with a few array operations, and the index costs 16 bytes a row.
"""

import threading

import numpy as np

from fnx.system import forks

_WAYS = 8
_INDEX_BYTES = 16


class RowCache:
  def __init__(self, budget: int, rows: int, record_bytes: int) -> None:
    """It takes at most `budget` bytes, and no more than holds all of the table's `rows`."""
    self._sets = min(budget // (_WAYS * (record_bytes + _INDEX_BYTES)), -(-rows // _WAYS))
    self.capacity = self._sets * _WAYS
    self.record_bytes = record_bytes
    self._tags = np.full((self._sets, _WAYS), -1, np.int64)  # row ids
    self._last_use = np.full((self._sets, _WAYS), 0, np.int64)
    # All sets' first slots lie together, so the OS backs this with memory only as it fills. Those
    # are touched now, or the first gathers would each wait for a huge page to be cleared.
    self._records = np.zeros((self.capacity, record_bytes), np.uint8)
    self._records[: self._sets] = 0
    self._record = np.dtype((np.void, record_bytes))
    self._clock = 0
    self._lock = threading.Lock()
    forks.renew_in_children(self)

  def _renew_after_fork(self) -> None:
    self._lock = threading.Lock()

  @property
  def nbytes(self) -> int:
    return self._tags.nbytes + self._last_use.nbytes + self._records.nbytes

  def arrays(self) -> tuple[int | np.ndarray, ...]:
    """With their shape, for the native gather, which then uses them in place of these methods."""
    return self._sets, _WAYS, self.record_bytes, self._tags, self._last_use, self._records

  def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in `ids` of the rows that it holds, and their records."""
    sets = ids % self._sets
    with self._lock:
      found, ways = (self._tags.take(sets, 0) == ids[:, None]).nonzero()
      sets = sets[found]
      self._clock += 1
      self._last_use.put(sets * _WAYS + ways, self._clock)
      return found, self._records.take(ways * self._sets + sets, 0)

  def add(self, ids: np.ndarray, records: np.ndarray) -> None:
    """Takes distinct ids. Where too many share a set, the later ones stay."""
    sets = ids % self._sets
    with self._lock:
      while len(ids):  # each pass places one row in each set
        order = sets.argsort(kind="stable")
        ordered = sets[order]
        deferred = order[1:][ordered[1:] == ordered[:-1]]
        if not len(deferred):
          return self._place(sets, ids, records)
        now = np.delete(np.arange(len(ids)), deferred)
        self._place(sets[now], ids[now], records.take(now, 0))
        sets = sets[deferred]
        ids = ids[deferred]
        records = records.take(deferred, 0)

  def _place(self, sets: np.ndarray, tags: np.ndarray, records: np.ndarray) -> None:
    present = self._tags.take(sets, 0) == tags[:, None]  # another thread may have added it
    ways = np.where(present, -1, self._last_use.take(sets, 0)).argmin(1)
    slots = sets * _WAYS + ways
    self._clock += 1
    self._tags.put(slots, -1)  # so that an interrupt cannot leave a tag on another row's record
    self._records.view(self._record).put(ways * self._sets + sets, records.view(self._record))
    self._tags.put(slots, tags)
    self._last_use.put(slots, self._clock)
