"""One PLE layer's gather in plain Python: a system call for each distinct row, and no cache."""

import mmap

import numpy as np

from fnx.errors import check_integer
from fnx.ple.counters import Counters
from fnx.ple.formats.stored import StoredRows
from fnx.storage.files import OpenFile


class PlainGather:
  cached_rows = 0

  def __init__(self, stored: StoredRows) -> None:
    self.stored = stored

  def records(self, ids: np.ndarray, counters: Counters | None) -> np.ndarray:
    check_row_ids(ids, len(self.stored))
    distinct, places = np.unique(ids.astype(np.int64), return_inverse=True)
    shards = self.stored.starts.searchsorted(distinct, "right") - 1
    rows = distinct - self.stored.starts[shards]
    data = bytearray()
    pages: set[tuple[OpenFile, int, int]] = set()
    for shard, row in zip(shards.tolist(), rows.tolist(), strict=True):
      for column, strip in enumerate(self.stored.shards[shard]):
        start = strip.start + strip.offsets(row)
        if isinstance(strip.home, OpenFile):
          data += strip.home.read(start, strip.size)
          touched = range(start // mmap.PAGESIZE, (start + strip.size - 1) // mmap.PAGESIZE + 1)
          pages.update((strip.home, column, page) for page in touched)
        else:
          data += strip.home[start : start + strip.size].data
    for file in {file for file, _, _ in pages}:
      file.check_unchanged()
    if counters is not None:  # only now, so that a failed gather leaves the sum true
      counters.count_gather(len(ids) - len(distinct), 0, len(distinct), len(pages))
    return np.frombuffer(data, np.uint8).reshape(len(distinct), -1)[places]

  def seed(self, ids: np.ndarray) -> None:
    """It has no cache."""

  def prewarm(self) -> None:
    self.stored.page_in()

  def close(self) -> None:
    """It has no threads."""


def check_row_ids(ids: np.ndarray, rows: int) -> None:
  for extreme in (ids.min(), ids.max()):
    check_integer("a row id", int(extreme), 0, rows - 1)
