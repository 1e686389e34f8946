"""The bridge from a compiled program to the table on the host."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from fnx.config import Config
from fnx.ops.backend import Backend, find_backend
from fnx.ops.host_calls import HostFunction
from fnx.ops.table_rows import PendingRows
from fnx.ple.counters import Counters
from fnx.ple.native.gather import Begun
from fnx.ple.prefetch import Prefetcher
from fnx.ple.table import Table

Gathered = tuple[Any, Any]  # rows [B, T, PLE layers, ple_embed_dim], and success [B]

# Programs find these by their numbers.
_gathers: "weakref.WeakValueDictionary[int, HostGather]" = weakref.WeakValueDictionary()
_sources: "weakref.WeakValueDictionary[int, RowSource]" = weakref.WeakValueDictionary()
_gather_numbers = itertools.count()
_source_numbers = itertools.count()


class _Sizes(NamedTuple):
  history: int  # tokens before a step's own
  layers: int
  width: int

  @classmethod
  def of(cls, config: Config) -> Self:
    return cls(config.ngram_size - 1, len(config.ple_layer_ids), config.ple_embed_dim)

  def results(self, tokens_shape: tuple[int, ...]) -> tuple[jax.ShapeDtypeStruct, ...]:
    batch, count = tokens_shape
    rows = batch, count - self.history, self.layers, self.width
    return jax.ShapeDtypeStruct(rows, np.float32), jax.ShapeDtypeStruct((batch,), bool)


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
    host_function = find_backend("xla").host_function(functools.partial(_gathered_by))
    # XLA may drop a pure call, or merge two, and the counters would show it.
    call_back = functools.partial(host_function, has_effects=True)
    arguments = [jnp.asarray(each, np.int32) for each in (tokens, counts, self._number)]
    return _through_host(call_back, _Sizes.of(self.table.config), self._mesh, *arguments)

  @functools.cached_property
  def _number(self) -> int:
    """Counted from the first that is traced, so that a script's programs are alike in every run."""
    number = next(_gather_numbers)
    _gathers[number] = self
    self.table.dependants.append(self)
    return number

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

    return _each_row(read, _Sizes.of(self.table.config), tokens, counts)


def _gathered_by(tokens: Any, counts: Any, number: Any) -> Gathered:
  return _gathers[int(number)]._on_host(tokens, counts)


class RowSource(Prefetcher):
  """One request's way to the table, which a compiled program names by its number."""

  def __init__(self, table: Table) -> None:
    super().__init__(table)
    self.number = next(_source_numbers) % 2**31
    _sources[self.number] = self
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


@dataclasses.dataclass(frozen=True)
class SourceGather:
  """The engine's gather. Each batch row says which source is its own, so steps share nothing.

  A program gathers once and uses the rows, so a pure call runs exactly once too. An effect would
  make JAX dispatch every call in Python, at a cost for each parameter.
  """

  sizes: _Sizes
  mesh: Mesh | None
  call_back: HostFunction
  call_again: HostFunction | None  # at the PLE layer, to wait for rows that need the disk

  @classmethod
  def of(cls, config: Config, mesh: Mesh | None, backend: Backend) -> Self:
    sizes = _Sizes.of(config)

    def on_host(function: Callable[..., Any]) -> HostFunction:
      return backend.host_function(functools.partial(function, sizes))

    if backend.name.startswith("cpu") and mesh is None:  # a GPU would stop for the host twice
      return cls(sizes, mesh, on_host(_begin), on_host(_finish))
    return cls(sizes, mesh, on_host(_read), None)

  def __call__(
    self, numbers: jax.Array, tokens: jax.Array, counts: jax.Array
  ) -> Gathered | PendingRows:
    arguments = tokens.astype(np.int32), counts.astype(np.int32), numbers
    if not (call_again := self.call_again):
      return _through_host(self.call_back, self.sizes, self.mesh, *arguments)
    results = self.sizes.results(tokens.shape)
    *at_hand, waiting = self.call_back((*results, jax.ShapeDtypeStruct((), np.int32)), *arguments)

    def wait(after: jax.Array) -> Gathered:
      return lax.cond(waiting, lambda: call_again(results, *arguments, after), lambda: (*at_hand,))

    return PendingRows(waiting, wait)


def _read(sizes: _Sizes, tokens: Any, counts: Any, numbers: Any) -> Gathered:
  return _each_source(RowSource.read, sizes, tokens, counts, numbers)


def _begin(sizes: _Sizes, tokens: np.ndarray, counts: np.ndarray, numbers: np.ndarray) -> Any:
  rows = zip(_sources_of(numbers), tokens, counts.tolist(), strict=True)
  waiting = sum(
    each.begin(window[: sizes.history + count]) for each, window, count in rows if each and count
  )
  return (0, True, waiting) if waiting else (*_finish(sizes, tokens, counts, numbers), 0)


def _finish(sizes: _Sizes, tokens: Any, counts: Any, numbers: Any, *_after: Any) -> Gathered:
  return _each_source(RowSource.finish, sizes, tokens, counts, numbers)


def _each_source(
  read: Callable[..., Any], sizes: _Sizes, tokens: Any, counts: Any, numbers: Any
) -> Gathered:
  sources = _sources_of(numbers)

  def read_row(row: int, window: np.ndarray) -> np.ndarray | None:
    return read(sources[row], window) if sources[row] else None

  return _each_row(read_row, sizes, tokens, counts)


def _sources_of(numbers: Any) -> list[RowSource | None]:
  """One is gone if its batch was dropped with a round still queued."""
  return [_sources.get(number) for number in np.asarray(numbers).tolist()]


def _through_host(
  call_back: Callable[..., Any], sizes: _Sizes, mesh: Mesh | None, *arguments: jax.Array
) -> Gathered:
  """The first of `arguments` are the tokens."""
  results = sizes.results(arguments[0].shape)
  shape = results[0].shape
  gather = functools.partial(call_back, results)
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


def _each_row(
  read: Callable[[int, np.ndarray], np.ndarray | None], sizes: _Sizes, tokens: Any, counts: Any
) -> Gathered:
  """`read` gives None for a batch row that fails."""
  rows = np.zeros(sizes.results(tokens.shape)[0].shape, np.float32)
  succeeded = np.ones(len(rows), bool)
  for row, (window, count) in enumerate(zip(np.asarray(tokens), np.asarray(counts), strict=True)):
    if count:
      values = read(row, window[: sizes.history + count])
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
