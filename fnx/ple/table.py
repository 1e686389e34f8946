"""The n-gram table: from tokens to their rows."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fnx.config import Config
from fnx.errors import FnxError, check_integer
from fnx.ple.background import Background
from fnx.ple.counters import Counters
from fnx.ple.formats import overlays
from fnx.ple.formats.stored import ComputedRows, StoredRows
from fnx.ple.hashing import NgramHash, ngram_hashes, rows_read
from fnx.ple.hotness import read_hotness
from fnx.ple.native.gather import Begun, NativeGather, is_available
from fnx.ple.options import TableOptions
from fnx.ple.plain_gather import PlainGather
from fnx.storage.paths import UserPath
from fnx.system import machine
from fnx.validation.arguments import checked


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

    self.dependants: list[Any] = []  # compiled programs may call these for as long as it lives
    self._background = Background()
    is_native = is_available() if options.native is None else options.native
    self._layers = [
      NativeGather(stored, hash_, options) if is_native else PlainGather(stored)
      for stored, hash_ in zip(self.stored, self.hashes, strict=True)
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

  @checked
  def with_rows(self, ids: Any, values: Any, *, layer: int = 0) -> Self:
    """A table in which the rows ids [...] have these values [..., width]. No file is changed."""
    check_integer("layer", layer, 0, len(self.stored) - 1)
    layers = list(self.stored)
    layers[layer] = overlays.with_rows(layers[layer], np.asarray(ids), np.asarray(values))
    return type(self)(self.config, layers, self.options)

  @checked
  def with_overlay(self, path: UserPath) -> Self:
    """The same, with the rows of an overlay's file."""
    return type(self)(self.config, overlays.laid_over(self.stored, self.hashes, path), self.options)

  @checked
  def save_overlay(self, path: UserPath) -> None:
    """Writes all the rows that lie over the stored ones."""
    if self.to_save != self.stored:
      raise FnxError("an overlay cannot hold what a subclass computes; give its rows to with_rows")
    overlays.write(path, self.stored, self.hashes)

  @property
  def to_save(self) -> tuple[StoredRows, ...]:
    """Each layer's rows as the model gets them, whatever a subclass does to them."""
    pairs = zip(self.hashes, ngram_hashes(self.config), strict=True)
    if not (self._is_original("gather") and all(own.is_like(usual) for own, usual in pairs)):
      raise FnxError(
        "this table has its own gather or hash, which no file can hold;"
        " to save it without them, use Table(table.config, table.stored)"
      )
    if self._is_original("values") and self._is_original("records"):
      return self.stored
    readers = (functools.partial(self.values, layer=i) for i in range(len(self.stored)))
    return tuple(map(ComputedRows, self.stored, readers))

  def row_ids(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
    """The rows [..., T, PLE layers, heads] that the tokens [..., T] of new sequences read."""
    return rows_read(self.config, self.hashes, np.asarray(tokens, np.int64))

  def gather(self, tokens: np.ndarray, counters: Counters | None = None) -> np.ndarray:
    """Maps tokens [ngram_size - 1 + T], history first, to float32 [T, layers, ple_embed_dim]."""
    count = len(tokens) - (self.config.ngram_size - 1)
    out = np.empty((count, len(self.hashes), self.config.ple_embed_dim), np.float32)
    for layer, hash_ in enumerate(self.hashes):
      if (native := self._hashing_natively(layer)) and np.ndim(tokens) == 1:
        out[:, layer] = native.of_tokens(tokens, counters)
      else:
        values = self.values(hash_.row_ids(tokens).ravel(), counters, layer=layer)
        out[:, layer] = values.reshape(out[:, layer].shape)
    return out

  def values(
    self, ids: np.ndarray, counters: Counters | None = None, *, layer: int = 0
  ) -> np.ndarray:
    """The float32 rows ids [N]."""
    ids = np.asarray(ids)
    if (native := self._decoding_natively(layer)) and ids.size:
      return native.values(_row_ids(ids), counters)
    return self.stored[layer].decode(ids, self.records(ids, counters, layer=layer))

  def records(
    self, ids: np.ndarray, counters: Counters | None = None, *, layer: int = 0
  ) -> np.ndarray:
    """The undecoded bytes [N, record size] of the rows ids [N]."""
    ids = np.asarray(ids)
    if not ids.size:
      return np.empty((0, self.stored[layer].codec.record_bytes), np.uint8)
    return self._layers[layer].records(_row_ids(ids), counters)

  @checked
  def seed(self, hotness: str | os.PathLike[str]) -> None:
    """Fills the cache with the first rows that a hotness file lists. No request is charged."""
    room = sum(layer.cached_rows for layer in self._layers)
    listed = read_hotness(hotness, sum(map(len, self.stored)), room)
    start = 0
    for layer in self._layers:
      stop = start + len(layer.stored)
      layer.seed(listed[(listed >= start) & (listed < stop)] - start)
      start = stop

  def prewarm(self) -> None:
    """Pages the whole table in."""
    size = sum(layer.nbytes for layer in self.stored if layer.files)
    memory = machine.memory_bytes()
    if size > memory:
      raise FnxError(f"cannot prewarm a table of {size / 1e9:.1f} GB in {memory / 1e9:.1f} GB")
    for layer in self._layers:
      layer.prewarm()

  def close(self) -> None:
    """Joins the table's threads."""
    self._background.close()
    for layer in self._layers:
      layer.close()

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *_: object) -> None:
    self.close()

  def _begin(self, tokens: np.ndarray, counters: Counters) -> Begun:
    """A `gather` that leaves its waiting for the disk until later, where it can."""
    natives = [own for layer in range(len(self.hashes)) if (own := self._hashing_natively(layer))]
    if len(natives) < len(self.hashes) or not self._is_original("gather"):
      return self.gather(tokens, counters)
    layers = [native.begin(tokens, counters) for native in natives]

    def finish() -> np.ndarray:
      rows = [(layer() if callable(layer) else layer)[:, None] for layer in layers]
      return rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)

    return finish if any(map(callable, layers)) else finish()

  def _decoding_natively(self, layer: int) -> NativeGather | None:
    """C++ runs several stages in one call only while none of them has been replaced."""
    own = self._layers[layer]
    if isinstance(own, NativeGather) and self._is_original("records"):
      return own if own.decodes_like(self.stored[layer]) else None
    return None

  def _hashing_natively(self, layer: int) -> NativeGather | None:
    own = self._decoding_natively(layer)
    return own if own and self._is_original("values") and own.hash is self.hashes[layer] else None

  def _is_original(self, method: str) -> bool:
    return getattr(getattr(self, method), "__func__", None) is _ORIGINALS[method]


_ORIGINALS = dict(vars(Table))


def _row_ids(ids: np.ndarray) -> np.ndarray:
  if ids.ndim != 1 or ids.dtype.kind not in "iu":
    raise FnxError(f"row ids must be one sequence of integers, not {ids.dtype} {list(ids.shape)}")
  return ids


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
