"""The n-gram table: duplicates first, then the row cache, then the disk."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from fnx.config import Config
from fnx.errors import FnxError, check_integer
from fnx.ple.counters import Counters
from fnx.ple.formats.stored import StoredRows
from fnx.ple.hashing import NgramHash, ngram_hashes
from fnx.ple.hotness import read_hotness
from fnx.ple.options import TableOptions
from fnx.ple.reader import Reader
from fnx.ple.row_cache import RowCache
from fnx.ple.workers import Workers
from fnx.system import machine
from fnx.validation.arguments import checked

_SEEDED_AT_ONCE = 2**15


class Table:
  """The tables of all PLE layers. `shards[i]` lists layer i's arrays [rows, width] in row order.

  It may also be another table's `stored[i]`. Several threads may gather at once.
  """

  @checked
  def __init__(
    self,
    config: Config,
    shards: Sequence[Sequence[Any] | StoredRows],
    options: TableOptions | None = None,
  ) -> None:
    self.config = config
    self.hashes = ngram_hashes(config)
    self.options = options = options or TableOptions()
    if len(shards) != len(self.hashes):
      raise FnxError(f"{len(shards)} tables were given for {len(self.hashes)} PLE layers")
    self.stored = tuple(map(_checked, shards, self.hashes))

    self._workers = Workers(options.workers, "fnx-read")
    self._background = Workers(1, "fnx-hint")
    self._readers = [Reader(layer, self._workers, options.read_ahead) for layer in self.stored]
    self._caches = [
      RowCache(options.cache_bytes // len(shards), len(layer), layer.codec.record_bytes)
      for layer in self.stored
    ]
    if options.prewarm:
      self.prewarm()
    if not isinstance(options.hotness, bool):
      self.seed(options.hotness)

  @property
  def shards(self) -> tuple[tuple[Any, ...], ...]:
    """Each layer's values. Those of a quantised or padded table are decoded as they are indexed."""
    return tuple(layer.values() for layer in self.stored)

  def with_options(self, **changes: Any) -> Self:
    """A table of the same rows, with a new cache and workers of its own."""
    return type(self)(self.config, self.stored, dataclasses.replace(self.options, **changes))

  def gather(self, tokens: np.ndarray, counters: Counters | None = None) -> np.ndarray:
    """Maps tokens [ngram_size - 1 + T], history first, to float32 [T, layers, ple_embed_dim]."""
    count = len(tokens) - (self.config.ngram_size - 1)
    out = np.empty((count, len(self.hashes), self.config.ple_embed_dim), np.float32)
    for layer, hash_ in enumerate(self.hashes):
      values = self.values(hash_.row_ids(tokens).ravel(), counters, layer=layer)
      out[:, layer] = values.reshape(out[:, layer].shape)
    return out

  def values(
    self, ids: np.ndarray, counters: Counters | None = None, *, layer: int = 0
  ) -> np.ndarray:
    """The float32 rows ids [N]."""
    return self.stored[layer].decode(np.asarray(ids), self.records(ids, counters, layer=layer))

  def records(
    self, ids: np.ndarray, counters: Counters | None = None, *, layer: int = 0
  ) -> np.ndarray:
    """The undecoded bytes [N, record size] of the rows ids [N]."""
    stored = self.stored[layer]
    ids = np.asarray(ids)
    if not ids.size:
      return np.empty((0, stored.codec.record_bytes), np.uint8)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
      raise FnxError(f"row ids must be one sequence of integers, not {ids.dtype} {list(ids.shape)}")
    distinct, back = _distinct(ids)
    if distinct[0] < 0 or distinct[-1] >= len(stored):
      check_integer("a row id", int(distinct[0 if distinct[0] < 0 else -1]), 0, len(stored) - 1)
    records, hits, pages = self._fetch(layer, distinct)
    if counters is not None:  # only now, so that a failed gather leaves the sum true
      counters.ngram_rows += len(ids)
      counters.ngram_dedup_rows += len(ids) - len(distinct)
      counters.ngram_cache_hits += hits
      counters.ngram_disk_reads += len(distinct) - hits
      counters.ngram_pages += pages
    return records.take(back, 0)

  @checked
  def seed(self, hotness: str | os.PathLike[str]) -> None:
    """Fills the cache with the first rows that a hotness file lists. No request is charged."""
    room = sum(cache.capacity for cache in self._caches)
    listed = read_hotness(hotness, sum(map(len, self.stored)), room)
    start = 0
    for stored, reader, cache in zip(self.stored, self._readers, self._caches, strict=True):
      own = listed[(listed >= start) & (listed < start + len(stored))][: cache.capacity] - start
      start += len(stored)
      with tqdm(desc="seeding the row cache", total=len(own), delay=2, leave=False) as bar:
        for at in reversed(range(0, len(own), _SEEDED_AT_ONCE)):  # the hottest last, so they stay
          piece = own[at : at + _SEEDED_AT_ONCE][::-1]
          distinct, back = _distinct(piece)
          cache.add(piece, reader.read(distinct)[0][back])
          bar.update(len(piece))

  def prewarm(self) -> None:
    """Pages the whole table in. From then on it is read through its mapping."""
    size = sum(len(layer) * layer.codec.record_bytes for layer in self.stored if layer.files)
    memory = machine.memory_bytes()
    if size > memory:
      raise FnxError(f"cannot prewarm a table of {size / 1e9:.1f} GB in {memory / 1e9:.1f} GB")
    for reader in self._readers:
      reader.prewarm()

  def close(self) -> None:
    """Joins the table's threads."""
    self._background.close()
    self._workers.close()

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *_: object) -> None:
    self.close()

  def _fetch(self, layer: int, ids: np.ndarray) -> tuple[np.ndarray, int, int]:
    """The records of sorted, distinct ids, with the counts of cache hits and of pages."""
    reader = self._readers[layer]
    cache = self._caches[layer]
    if not cache.capacity:
      records, pages = reader.read(ids)
      return records, 0, pages
    found, cached = cache.find(ids)
    if len(found) == len(ids):
      return cached, len(found), 0
    missed = np.delete(np.arange(len(ids)), found) if len(found) else slice(None)
    records, pages = reader.read(ids[missed])
    cache.add(ids[missed], records)
    if len(found):
      fresh = records
      records = np.empty((len(ids), records.shape[1]), np.uint8)
      records[found] = cached
      records[missed] = fresh
    return records, len(found), pages


def _checked(layer: Sequence[np.ndarray] | StoredRows, hash_: NgramHash) -> StoredRows:
  shape = hash_.table_shape
  misshapen = FnxError(f"the shards of a table must make up {shape[0]} rows of {shape[1]} values")
  if not isinstance(layer, StoredRows):
    if not len(layer) or any(shard.shape[1:] != shape[1:] for shard in layer):
      raise misshapen
    layer = StoredRows.of_floats(layer)
  if len(layer) not in hash_.row_counts or layer.codec.width != shape[1]:
    raise misshapen
  return layer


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
