"""The bridge from a compiled program to the table on the host."""

import collections
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.sharding import Mesh, PartitionSpec

from fnx.ops.host_calls import require_host_device
from fnx.ple.counters import Counters
from fnx.ple.prefetch import Prefetcher
from fnx.ple.table import Table


class HostGather:
  """The gather function that `forward` takes, reading `table` through a host callback.

  The callback never raises, since that would destroy the whole batch's donated state. A batch row
  that fails is reported in the returned status. `counters` and `errors` are keyed by batch row.
  A row with an entry in `prefetchers` reads through that, and is counted there.
  On a `mesh`, one device of each process calls back, and shares the rows with the others.
  """

  def __init__(self, table: Table, mesh: Mesh | None = None) -> None:
    self.table = table
    self._mesh = mesh
    self.counters: dict[int, Counters] = collections.defaultdict(Counters)
    self.errors: dict[int, Exception] = {}
    self.prefetchers: dict[int, Prefetcher] = {}

  def __call__(self, tokens: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    if self._mesh is None:
      return self._call_back(tokens, counts)
    axes = self._mesh.axis_names
    hosts = [device.process_index for device in self._mesh.devices.flat]
    callers = np.array([hosts.index(host) for host in hosts])

    def idle(tokens: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
      return jnp.zeros(self._rows_shape(tokens.shape), np.float32), jnp.ones(counts.shape, bool)

    def on_each_device(tokens: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
      own = lax.axis_index(axes)
      caller = jnp.asarray(callers)[own]
      rows, succeeded = lax.cond(own == caller, self._call_back, idle, tokens, counts)
      # A failure on any host must reach them all, or they would go different ways.
      return lax.all_gather(rows, axes)[caller], lax.psum(1 - succeeded.astype(np.int32), axes) == 0

    whole = PartitionSpec()
    return jax.shard_map(
      on_each_device, mesh=self._mesh, in_specs=whole, out_specs=whole, check_vma=False
    )(tokens, counts)

  def _call_back(self, tokens: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    results = (
      jax.ShapeDtypeStruct(self._rows_shape(tokens.shape), np.float32),
      jax.ShapeDtypeStruct(counts.shape, bool),
    )
    return self._callback(results, tokens, counts)

  def _callback(self, results: Any, *arguments: jax.Array) -> Any:
    require_host_device()
    # Not a pure callback: XLA may drop one of those, or merge two, and the counters would show it.
    return io_callback(self._on_host, results, *arguments)

  def _rows_shape(self, tokens_shape: tuple[int, ...]) -> tuple[int, ...]:
    config = self.table.config
    batch, width = tokens_shape
    return batch, width - (config.ngram_size - 1), len(config.ple_layer_ids), config.ple_embed_dim

  def _on_host(self, tokens: jax.Array, counts: jax.Array) -> tuple[np.ndarray, np.ndarray]:
    rows = np.zeros(self._rows_shape(tokens.shape), np.float32)
    succeeded = np.ones(len(rows), bool)
    span = self.table.config.ngram_size - 1
    for i, (window, count) in enumerate(zip(np.asarray(tokens), np.asarray(counts), strict=True)):
      if not count:
        continue
      prefetcher = self.prefetchers.get(i)
      real = window[: span + count]
      began = time.perf_counter()
      counters = prefetcher.counters if prefetcher else self.counters[i]
      try:
        rows[i, :count] = (
          prefetcher.gather(real) if prefetcher else self.table.gather(real, counters)
        )
      except Exception as error:
        succeeded[i] = False
        self.errors[i] = error
      counters.ngram_blocked_s += time.perf_counter() - began
    return rows, succeeded
