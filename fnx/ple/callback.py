"""The bridge from a compiled program to the table on the host."""

import collections

import jax
import numpy as np
from jax.experimental import io_callback

from fnx.ple.table import Counters, Table


class HostGather:
  """The gather function that `forward` takes, reading `table` through a host callback.

  The callback never raises, since that would destroy the whole batch's donated state. A batch row
  that fails is reported in the returned status. `counters` and `errors` are keyed by batch row.
  """

  def __init__(self, table: Table) -> None:
    self.table = table
    self.counters: dict[int, Counters] = collections.defaultdict(Counters)
    self.errors: dict[int, Exception] = {}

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
      try:
        rows[i, :count] = self.table.gather(window[: span + count], self.counters[i])
      except Exception as error:
        succeeded[i], self.errors[i] = False, error
    return rows, succeeded
