"""The n-gram table, read row by row from wherever its shards lie."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fnx.config import Config
from fnx.errors import FnxError
from fnx.ple.hashing import ngram_hashes


@dataclasses.dataclass
class Counters:
  """Every row asked for is a duplicate within its gather, a cache hit, or a read of the file."""

  ngram_rows: int = 0
  ngram_dedup_rows: int = 0
  ngram_cache_hits: int = 0
  ngram_disk_reads: int = 0


class Table:
  """The tables of all PLE layers. `shards[i]` lists layer i's arrays [rows, width] in row order.

  A shard is usually a view of a mapped file, so only the rows that are gathered are paged in.
  """

  def __init__(self, config: Config, shards: Sequence[Sequence[np.ndarray]]) -> None:
    self.config = config
    self.hashes = ngram_hashes(config)
    self.shards = tuple(map(tuple, shards))
    if len(self.shards) != len(self.hashes):
      raise FnxError(f"{len(self.shards)} tables were given for {len(self.hashes)} PLE layers")
    self._starts = [np.cumsum([0, *map(len, layer)]) for layer in self.shards]
    for layer, hash_, starts in zip(self.shards, self.hashes, self._starts, strict=True):
      rows, width = hash_.table_shape
      if starts[-1] != rows or any(shard.shape[1:] != (width,) for shard in layer):
        raise FnxError(f"the shards of a table must make up {rows} rows of {width} values")

  def gather(self, tokens: np.ndarray, counters: Counters | None = None) -> np.ndarray:
    """Maps tokens [ngram_size - 1 + T], history first, to float32 [T, layers, ple_embed_dim]."""
    count = len(tokens) - (self.config.ngram_size - 1)
    out = np.empty((count, len(self.hashes), self.config.ple_embed_dim), np.float32)
    for layer, hash_ in enumerate(self.hashes):
      ids = hash_.row_ids(tokens).ravel()
      distinct, back = np.unique(ids, return_inverse=True)
      out[:, layer] = self._read(layer, distinct)[back].reshape(count, self.config.ple_embed_dim)
      if counters is not None:
        counters.ngram_rows += len(ids)
        counters.ngram_dedup_rows += len(ids) - len(distinct)
        counters.ngram_disk_reads += len(distinct)
    return out

  def _read(self, layer: int, sorted_ids: np.ndarray) -> np.ndarray:
    shards, starts = self.shards[layer], self._starts[layer]
    rows = np.empty((len(sorted_ids), shards[0].shape[1]), np.float32)
    edges = np.searchsorted(sorted_ids, starts)
    for shard in np.flatnonzero(np.diff(edges)):
      part = slice(edges[shard], edges[shard + 1])
      rows[part] = shards[shard][sorted_ids[part] - starts[shard]]
    return rows
