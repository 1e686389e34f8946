"""The bridge from a compiled program to the table on the host."""

import collections
import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.sharding import Mesh, PartitionSpec

from fnx.config import Config
from fnx.ops.host_calls import PendingRows, require_host_device
from fnx.ple.counters import Counters
from fnx.ple.layer_gather import Begun
from fnx.ple.prefetch import Prefetcher
from fnx.ple.table import Table

Gathered = tuple[Any, Any]  # rows [B, T, PLE layers, ple_embed_dim], and success [B]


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

  def __call__(self, tokens: jax.Array, counts: jax.Array) -> Gathered:
    require_host_device()
    # Not a pure callback: XLA may drop one of those, or merge two, and the counters would show it.
    call_back = functools.partial(io_callback, self._on_host)
    return _through_host(call_back, self.table.config, self._mesh, tokens, counts)

  def _on_host(self, tokens: jax.Array, counts: jax.Array) -> Gathered:
    def read(row: int, window: np.ndarray) -> np.ndarray | None:
      prefetcher = self.prefetchers.get(row)
      counters = prefetcher.counters if prefetcher else self.counters[row]
      try:
        with _blocking(counters):
          return prefetcher.gather(window) if prefetcher else self.table.gather(window, counters)
      except Exception as error:
        self.errors[row] = error
        return None

    return _each_row(read, self.table.config, tokens, counts)


class RowSource(Prefetcher):
  """One request's way to the table, which a compiled program names by its number."""

  def __init__(self, table: Table, number: int) -> None:
    super().__init__(table)
    self.number = number
    self.error: Exception | None = None
    self._begun: Begun | None = None

  def read(self, window: np.ndarray) -> np.ndarray | None:
    return self._attempt(self.gather, window)

  def begin(self, window: np.ndarray) -> bool:
    """Whether `finish` would have to wait."""
    is_off = self.table.options.prefetch == "off"
    self._begun = self._attempt(self.gather if is_off else self._begin, window)
    return callable(self._begun)

  def finish(self, _: np.ndarray) -> np.ndarray | None:
    begun = self._begun
    self._begun = None
    return self._attempt(begun) if callable(begun) else begun

  def _attempt(self, function: Callable[..., Any], *arguments: np.ndarray) -> Any:
    began = time.perf_counter()
    try:
      return function(*arguments)
    except Exception as error:
      self.error = error
      return None
    finally:
      self.counters.ngram_blocked_s += time.perf_counter() - began


class SourceGather:
  """The engine's gather. Each batch row says which source is its own, so steps share nothing.

  A program gathers once and uses the rows, so a pure callback runs exactly once too. An effect
  would make JAX dispatch every call in Python, at a cost for each parameter.
  With `hides_reads`, rows that need the disk are waited for in a second call, at the PLE layer.
  """

  def __init__(
    self,
    config: Config,
    mesh: Mesh | None,
    host_function: Callable[..., Any],
    hides_reads: bool = False,
  ) -> None:
    self._config = config
    self._mesh = mesh
    self._hides_reads = hides_reads and mesh is None
    self._call_back = host_function(self._begin if self._hides_reads else self._read)
    self._call_again = host_function(self._finish) if self._hides_reads else None
    self._numbers = itertools.count()
    self._sources: weakref.WeakValueDictionary[int, RowSource] = weakref.WeakValueDictionary()

  def open(self, table: Table) -> RowSource:
    source = RowSource(table, next(self._numbers) % 2**31)
    self._sources[source.number] = source
    return source

  def __call__(
    self, numbers: jax.Array, tokens: jax.Array, counts: jax.Array
  ) -> Gathered | PendingRows:
    arguments = tokens, counts, numbers
    if not (call_again := self._call_again):
      return _through_host(self._call_back, self._config, self._mesh, *arguments)
    results = _results(self._config, tokens.shape)
    *at_hand, waiting = self._call_back((*results, jax.ShapeDtypeStruct((), np.int32)), *arguments)

    def wait(after: jax.Array) -> Gathered:
      return lax.cond(waiting, lambda: call_again(results, *arguments, after), lambda: (*at_hand,))

    return PendingRows(waiting, wait)

  def _read(self, tokens: jax.Array, counts: jax.Array, numbers: jax.Array) -> Gathered:
    return self._each_source(RowSource.read, tokens, counts, numbers)

  def _begin(self, tokens: np.ndarray, counts: np.ndarray, numbers: np.ndarray) -> Any:
    span = self._config.ngram_size - 1
    rows = zip(self._sources_of(numbers), tokens, counts.tolist(), strict=True)
    waiting = sum(
      each.begin(window[: span + count]) for each, window, count in rows if each and count
    )
    return (0, True, waiting) if waiting else (*self._finish(tokens, counts, numbers), 0)

  def _finish(self, tokens: Any, counts: Any, numbers: Any, *_after: Any) -> Gathered:
    return self._each_source(RowSource.finish, tokens, counts, numbers)

  def _each_source(self, read: Callable[..., Any], tokens: Any, counts: Any, numbers: Any) -> Any:
    sources = self._sources_of(numbers)

    def read_row(row: int, window: np.ndarray) -> np.ndarray | None:
      return read(sources[row], window) if sources[row] else None

    return _each_row(read_row, self._config, tokens, counts)

  def _sources_of(self, numbers: Any) -> list[RowSource | None]:
    """One is gone if its batch was dropped with a round still queued."""
    return [self._sources.get(number) for number in np.asarray(numbers).tolist()]


def _through_host(
  call_back: Callable[..., Any], config: Config, mesh: Mesh | None, *arguments: jax.Array
) -> Gathered:
  """The first of `arguments` are the tokens."""
  shape = _rows_shape(config, arguments[0].shape)
  gather = functools.partial(call_back, _results(config, arguments[0].shape))
  if mesh is None:
    return gather(*arguments)
  axes = mesh.axis_names
  hosts = [device.process_index for device in mesh.devices.flat]
  callers = np.array([hosts.index(host) for host in hosts])

  def idle(*_: jax.Array) -> Gathered:
    return jnp.zeros(shape, np.float32), jnp.ones(shape[:1], bool)

  def on_each_device(*arguments: jax.Array) -> Gathered:
    own = lax.axis_index(axes)
    caller = jnp.asarray(callers)[own]
    rows, succeeded = lax.cond(own == caller, gather, idle, *arguments)
    # A failure on any host must reach them all, or they would go different ways.
    return lax.all_gather(rows, axes)[caller], lax.psum(1 - succeeded.astype(np.int32), axes) == 0

  whole = PartitionSpec()
  spread = jax.shard_map(
    on_each_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
  )
  return spread(*arguments)


def _results(config: Config, tokens_shape: tuple[int, ...]) -> tuple[jax.ShapeDtypeStruct, ...]:
  shape = _rows_shape(config, tokens_shape)
  return jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(shape[:1], bool)


def _rows_shape(config: Config, tokens_shape: tuple[int, ...]) -> tuple[int, ...]:
  batch, width = tokens_shape
  return batch, width - (config.ngram_size - 1), len(config.ple_layer_ids), config.ple_embed_dim


def _each_row(
  read: Callable[[int, np.ndarray], np.ndarray | None], config: Config, tokens: Any, counts: Any
) -> Gathered:
  """`read` gives None for a batch row that fails."""
  rows = np.zeros(_rows_shape(config, tokens.shape), np.float32)
  succeeded = np.ones(len(rows), bool)
  for row, (window, count) in enumerate(zip(np.asarray(tokens), np.asarray(counts), strict=True)):
    if count:
      values = read(row, window[: config.ngram_size - 1 + count])
      succeeded[row] = values is not None
      rows[row, :count] = 0 if values is None else values
  return rows, succeeded


@contextlib.contextmanager
def _blocking(counters: Counters) -> Iterator[None]:
  began = time.perf_counter()
  try:
    yield
  finally:
    counters.ngram_blocked_s += time.perf_counter() - began
