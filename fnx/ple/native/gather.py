"""Calling the gather in C++, which runs without the GIL."""

import ctypes
import enum
import functools
import os
import weakref
from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from fnx.errors import FnxError
from fnx.ops.cpu import library
from fnx.ple.counters import Counters
from fnx.ple.formats.stored import StoredRows
from fnx.ple.hashing import NgramHash
from fnx.ple.native.description import Description
from fnx.ple.native.encodings import encoding_of
from fnx.ple.options import TableOptions
from fnx.ple.plain_gather import check_row_ids
from fnx.storage import files
from fnx.system import forks


class _Status(enum.IntEnum):
  DONE = 0
  OUT_OF_RANGE = 1
  UNREADABLE = 2
  QUEUED = 3
  OUT_OF_MEMORY = 4


class _Stage(enum.IntEnum):
  WHOLE = 0
  BEGIN = 1
  FINISH = 2


_Report = ctypes.c_int64 * 8  # four counts, then a failed read's file, start, size and errno
_SEEDED_AT_ONCE = 2**15

Begun = np.ndarray | Callable[[], np.ndarray]  # rows that were at hand, or what waits for them


def is_available() -> bool:
  return library.is_built()


@functools.cache
def _functions() -> ctypes.CDLL:
  loaded = library.loaded()
  pointer = ctypes.c_void_p
  for name in ("records", "values", "of_tokens", "seed"):
    arguments = [pointer, pointer, ctypes.c_int64, pointer, pointer, ctypes.c_int]
    getattr(loaded, f"fnx_table_{name}").argtypes = arguments
  for name in ("open", "prewarmed", "close", "free", "renew_after_fork"):
    getattr(loaded, f"fnx_table_{name}").argtypes = [pointer]
  loaded.fnx_table_open.restype = pointer
  return loaded


class NativeGather:
  """One PLE layer's: duplicates first, then the row cache, then the disk."""

  def __init__(self, stored: StoredRows, hash_: NgramHash, options: TableOptions) -> None:
    self.stored = stored
    self.hash = hash_
    for file in stored.files if files.CAN_ADVISE else ():
      os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # one page, not its neighbours
    self._native = _functions()
    self._overlay = stored.overlay
    self._encoding = encoding_of(stored.codec)
    description = Description(stored, hash_, self._encoding, options)
    self.cached_rows = description.cached_rows
    self._handle = self._native.fnx_table_open(description.words.ctypes.data)
    if not self._handle:
      raise MemoryError("the table's gather could not be opened")
    # At exit another thread may still be in a gather.
    weakref.finalize(self, _free, self._handle, description, stored).atexit = False
    forks.renew_in_children(self)

  def _renew_after_fork(self) -> None:
    self._native.fnx_table_renew_after_fork(self._handle)

  def decodes_like(self, stored: StoredRows) -> bool:
    is_same = (
      stored is self.stored and type(stored) is StoredRows and stored.overlay is self._overlay
    )
    return is_same and self._encoding is not None

  def records(self, ids: np.ndarray, counters: Counters | None) -> np.ndarray:
    out = np.empty((len(ids), self.stored.codec.record_bytes), np.uint8)
    if self._call(self._native.fnx_table_records, ids, out, counters):
      check_row_ids(ids, len(self.stored))
    return out

  def values(self, ids: np.ndarray, counters: Counters | None) -> np.ndarray:
    out = np.empty((len(ids), self.stored.codec.width), np.float32)
    if self._call(self._native.fnx_table_values, ids, out, counters):
      check_row_ids(ids, len(self.stored))
    return out

  def of_tokens(self, tokens: np.ndarray, counters: Counters | None) -> np.ndarray:
    """Rows [T, ple_embed_dim]."""
    return self._of_tokens(tokens, counters, _Stage.WHOLE)[0]

  def begin(self, tokens: np.ndarray, counters: Counters | None) -> Begun:
    """Queues the reads that would wait for the disk."""
    rows, status = self._of_tokens(tokens, counters, _Stage.BEGIN)
    if status == _Status.QUEUED:
      return lambda: self._of_tokens(tokens, counters, _Stage.FINISH)[0]
    return rows

  def seed(self, ids: np.ndarray) -> None:
    """Takes the hottest first."""
    ids = ids[: self.cached_rows]
    with tqdm(desc="seeding the row cache", total=len(ids), delay=2, leave=False) as bar:
      for at in reversed(range(0, len(ids), _SEEDED_AT_ONCE)):  # the hottest last, so they stay
        piece = ids[at : at + _SEEDED_AT_ONCE][::-1]
        self._call(self._native.fnx_table_seed, piece, self.records(piece, None), None)
        bar.update(len(piece))

  def prewarm(self) -> None:
    self.stored.page_in()
    self._native.fnx_table_prewarmed(self._handle)

  def close(self) -> None:
    self._native.fnx_table_close(self._handle)

  def _of_tokens(
    self, tokens: np.ndarray, counters: Counters | None, stage: _Stage
  ) -> tuple[np.ndarray, int]:
    config = self.hash.config
    out = np.empty((len(tokens) - (config.ngram_size - 1), config.ple_embed_dim), np.float32)
    status = self._call(self._native.fnx_table_of_tokens, tokens, out, counters, stage)
    if status == _Status.OUT_OF_RANGE:
      self.hash.row_ids(tokens)  # which names the token
    return out, status

  def _call(
    self,
    function: Callable[..., int],
    given: np.ndarray,
    out: np.ndarray,
    counters: Counters | None,
    stage: _Stage = _Stage.WHOLE,
  ) -> int:
    given = np.ascontiguousarray(given, np.int64)
    report = _Report()
    status = function(self._handle, given.ctypes.data, len(given), out.ctypes.data, report, stage)
    if not status:
      if counters is not None:
        counters.count_gather(*report[:4])
    elif status == _Status.UNREADABLE:
      raise self._failure(*report[4:])
    elif status == _Status.OUT_OF_MEMORY:
      raise MemoryError("no memory is left for a gather of the table")
    return status

  def _failure(self, number: int, start: int, size: int, error: int) -> FnxError:
    file = self.stored.files[number]
    if not size:
      file.check_unchanged()
    if error:
      return file.unreadable(start, OSError(error, os.strerror(error)))
    return file.cut_off(start + size) if size else file.changed()


def _free(handle: int, *_kept_until_now: object) -> None:
  _functions().fnx_table_free(handle)
