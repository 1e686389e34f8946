"""The bridge from a compiled program to the table on the host."""

import collections
import time

import jax
import numpy as np
from jax.experimental import io_callback

from fnx.ple.counters import Counters
from fnx.ple.prefetch import Prefetcher
from fnx.ple.table import Table


class HostGather:
  """The gather function that `forward` takes, reading `table` through a host callback.

  The callback never raises, since that would destroy the whole batch's donated state. A batch row
  that fails is reported in the returned status. `counters` and `errors` are keyed by batch row.
  A row with an entry in `prefetchers` reads through that, and is counted there.
  """

  def __init__(self, table: Table) -> None:
    self.table = table
    self.counters: dict[int, Counters] = collections.defaultdict(Counters)
    self.errors: dict[int, Exception] = {}
    self.prefetchers: dict[int, Prefetcher] = {}

  def __call__(self, tokens: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    results = (
      jax.ShapeDtypeStruct(self._rows_shape(tokens.shape), np.float32),
      jax.ShapeDtypeStruct(counts.shape, bool),
    )
    # Not a pure callback: XLA may drop or repeat one of those, and the counters would show it.
    return io_callback(self._on_host, results, tokens, counts)

  def _rows_shape(self, tokens_shape: tuple[int, ...]) -> tuple[int, ...]:
    config, (batch, width) = self.table.config, tokens_shape
    return batch, width - (config.ngram_size - 1), len(config.ple_layer_ids), config.ple_embed_dim

  def _on_host(self, tokens: jax.Array, counts: jax.Array) -> tuple[np.ndarray, np.ndarray]:
    rows = np.zeros(self._rows_shape(tokens.shape), np.float32)
    succeeded = np.ones(len(rows), bool)
    span = self.table.config.ngram_size - 1
    for i, (window, count) in enumerate(zip(np.asarray(tokens), np.asarray(counts), strict=True)):
      if not count:
        continue
      prefetcher, real, began = self.prefetchers.get(i), window[: span + count], time.perf_counter()
      counters = prefetcher.counters if prefetcher else self.counters[i]
      try:
        rows[i, :count] = (
          prefetcher.gather(real) if prefetcher else self.table.gather(real, counters)
        )
      except Exception as error:
        succeeded[i], self.errors[i] = False, error
      counters.ngram_blocked_s += time.perf_counter() - began
    return rows, succeeded
