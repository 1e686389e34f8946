"""Reading scattered records.

A cold row is read with a system call. That reports an error where a mapping would crash, and adds
nothing to the process's memory. A mapping is faster only once its pages are in, so it serves
after `prewarm`.
"""

import mmap
import os

import numpy as np
from tqdm import tqdm

from fnx.ple.formats.stored import StoredRows, Strip
from fnx.ple.workers import Workers
from fnx.storage import files
from fnx.storage.files import OpenFile

_PAGE_BITS = mmap.PAGESIZE.bit_length() - 1
_QUEUED_ROWS = 256  # per part, which is about what a disk's queue holds
_UNQUEUED_PARTS = 512
_WARM_READ_S = 15e-6  # a read that takes longer has probably waited for the disk
_PREWARM_BYTES = 2**26

Runs = list[tuple[int, int, int]]  # a shard, and the start and stop of its part of the ids


class Reader:
  def __init__(self, stored: StoredRows, workers: Workers, read_ahead: bool) -> None:
    self._stored = stored
    self._workers = workers
    self._queues = read_ahead and files.CAN_ADVISE
    self._strips = stored.shards[0]
    self._starts = np.array([[strip.start for strip in shard] for shard in stored.shards]).T
    self._mapped = not stored.files
    for file in stored.files if files.CAN_ADVISE else ():
      os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # one page, not its neighbours

  def read(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
    """The records of sorted, distinct ids, and the number of pages of files that they touch."""
    if len(self._stored.shards) == 1:  # a packed table, whose gather is worth every microsecond
      runs = [(0, 0, len(ids))]
      rows = ids
      offsets = [strip.offsets(ids) + strip.start for strip in self._strips]
    else:
      runs, rows, offsets = self._locate(ids)
    records = self._read_mapped(runs, rows) if self._mapped else self._read_files(runs, offsets)
    pages = sum(map(_pages, self._strips, offsets)) if self._stored.files else 0
    return records, pages

  def prewarm(self, maps: bool = True) -> None:
    strips = [strip for shard in self._stored.shards for strip in shard]
    spans = [(strip, strip.offsets(strip.rows - 1) + strip.size) for strip in strips]
    total = sum(size for _, size in spans)
    with tqdm(desc="prewarming", total=total, unit="B", unit_scale=True, delay=2) as bar:
      for strip, size in spans:
        for start in range(strip.start, strip.start + size, _PREWARM_BYTES):
          length = min(_PREWARM_BYTES, strip.start + size - start)
          _page_in(strip, start, length, maps)
          bar.update(length)
    self._mapped |= maps

  def _locate(self, ids: np.ndarray) -> tuple[Runs, np.ndarray, list[np.ndarray]]:
    starts = self._stored.starts
    edges = ids.searchsorted(starts)
    shards = starts.searchsorted(ids, "right") - 1
    runs = [(i, int(edges[i]), int(edges[i + 1])) for i in np.diff(edges).nonzero()[0].tolist()]
    rows = ids - starts[shards]
    strips = zip(self._strips, self._starts, strict=True)
    return runs, rows, [strip.offsets(rows) + first_bytes[shards] for strip, first_bytes in strips]

  def _read_mapped(self, runs: Runs, rows: np.ndarray) -> np.ndarray:
    pieces = []
    for shard, low, high in runs:
      columns = []
      for strip in self._stored.shards[shard]:
        _check(strip)  # before, since a page past the end is a crash
        columns.append(strip.take(rows[low:high]))
        _check(strip)  # after, since a cut within a page reads as zeros
      pieces.append(_joined(columns, axis=1))
    return _joined(pieces, axis=0)

  def _read_files(self, runs: Runs, offsets: list[np.ndarray]) -> np.ndarray:
    count = len(offsets[0])
    strips = list[Strip]()
    for shard, low, high in runs:
      strips += self._stored.shards[shard] * (high - low)
    in_order = _joined([at[:, None] for at in offsets], axis=1).ravel().tolist()
    reads = list(zip(strips, in_order, strict=True))
    rows = _QUEUED_ROWS if self._queues else -(-count // _UNQUEUED_PARTS)
    step = rows * len(offsets)

    def read_part(index: int) -> bytes:
      part: list = reads[index * step : (index + 1) * step]
      for strip, at in part if self._queues else ():
        os.posix_fadvise(strip.home.descriptor, at, strip.size, os.POSIX_FADV_WILLNEED)
      return b"".join([strip.home.read(at, strip.size) for strip, at in part])

    parts = self._workers.map(read_part, -(-len(reads) // step), step * _WARM_READ_S)
    for strip in set(strips):
      _check(strip)
    return np.frombuffer(bytearray().join(parts), np.uint8).reshape(count, -1)


def _page_in(strip: Strip, start: int, length: int, maps: bool) -> None:
  if isinstance(strip.home, OpenFile):
    strip.home.read_array(start, length)  # meets any error before the mapping does
  if maps:
    strip.mapped[start : start + length : mmap.PAGESIZE].max()


def _check(strip: Strip) -> None:
  if isinstance(strip.home, OpenFile):
    strip.home.check_unchanged()


def _joined(arrays: list[np.ndarray], axis: int) -> np.ndarray:
  return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _pages(strip: Strip, offsets: np.ndarray) -> int:
  """Offsets are in row order, so a page that two rows share is counted once."""
  first = offsets >> _PAGE_BITS
  last = offsets + (strip.size - 1) >> _PAGE_BITS
  straddled = (last - first).sum() if strip.size > mmap.PAGESIZE else np.count_nonzero(last - first)
  return int(straddled) + 1 + int(np.count_nonzero(first[1:] - last[:-1]))
