"""Where one PLE layer's rows lie. Every layout is a list of shards, each made of strips."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from fnx.ple.formats.codecs import Floats, RowFormat
from fnx.storage.files import OpenFile
from fnx.storage.lazy import FileTensor, Lazy, Tensor

PAGE = 4096  # of padded files. Larger pages are multiples of it, so the padding serves them too.
_PIECE_BYTES = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class Strip:
  """The same `size` bytes of consecutive rows: whole records, or one of their parts."""

  home: OpenFile | np.ndarray  # an array holds flat bytes
  start: int
  rows: int
  size: int
  padded: bool = False  # each page then holds whole rows only

  @classmethod
  def of(cls, tensor: Tensor) -> Self:
    size = int(np.prod(tensor.shape[1:])) * tensor.dtype.itemsize
    if isinstance(tensor, FileTensor):
      return cls(tensor.file, tensor.start, len(tensor), size)
    return cls(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8), 0, len(tensor), size)

  @functools.cached_property
  def view(self) -> np.ndarray:
    """Mapped bytes [rows, size], of one that is not padded."""
    mapped = self.home.mapped if isinstance(self.home, OpenFile) else self.home
    return mapped[self.start :][: self.rows * self.size].reshape(self.rows, self.size)

  def offsets(self, rows: Any) -> Any:
    """Of one row or an array of them, from `start`."""
    if not self.padded:
      return rows * self.size
    per_page = PAGE // self.size
    return rows * self.size + rows // per_page * (PAGE - per_page * self.size)

  def read(self, first: int, stop: int) -> np.ndarray:
    """Bytes [stop - first, size]."""
    per_block, block = (PAGE // self.size, PAGE) if self.padded else (1, self.size)
    begin, end = (self.start + at * block for at in (first // per_block, -(-stop // per_block)))
    home = self.home
    data = home.read_array(begin, end - begin) if isinstance(home, OpenFile) else home[begin:end]
    rows = data.reshape(-1, block)[:, : per_block * self.size].reshape(-1, self.size)
    return rows[first % per_block :][: stop - first]


@dataclasses.dataclass(frozen=True, eq=False)
class Overlay:
  """Tuned or edited rows, which stand in for stored ones."""

  ids: np.ndarray  # sorted
  values: np.ndarray  # float32 [N, width]
  is_an_edit: bool = False  # that the checkpoint's own files do not hold


class StoredRows:
  """A shard's strips, side by side, make up its records."""

  def __init__(self, codec: RowFormat, shards: Sequence[Sequence[Strip]]) -> None:
    self.codec = codec
    self.shards = [tuple(shard) for shard in shards if shard[0].rows]
    self.starts = np.cumsum([0, *(shard[0].rows for shard in self.shards)])
    self.overlay: Overlay | None = None
    homes = (strip.home for shard in self.shards for strip in shard)
    self.files = list(dict.fromkeys(home for home in homes if isinstance(home, OpenFile)))

  @classmethod
  def of_floats(cls, shards: Sequence[Tensor], scale: float = 1.0) -> Self:
    dtype = shards[0].dtype
    if any(shard.dtype != dtype for shard in shards):
      dtype = np.dtype(np.float32)
      shards = [np.asarray(shard, np.float32) for shard in shards]
    return cls(Floats(shards[0].shape[1], dtype.name, scale), [[Strip.of(s)] for s in shards])

  def __len__(self) -> int:
    return int(self.starts[-1])

  @property
  def nbytes(self) -> int:
    return len(self) * self.codec.record_bytes

  def overlaid(self, overlay: Overlay | None) -> Self:
    """A copy with these rows laid over any that were there before."""
    layer = copy.copy(self)
    if overlay and self.overlay:
      ids, first = np.unique(np.concatenate([overlay.ids, self.overlay.ids]), return_index=True)
      values = np.concatenate([overlay.values, self.overlay.values])[first]
      overlay = dataclasses.replace(overlay, ids=ids, values=values)
    layer.overlay = overlay or self.overlay
    return layer

  def decode(self, ids: np.ndarray, records: np.ndarray) -> np.ndarray:
    """The float32 values of the rows `ids`, given their records."""
    values = self.codec.decode(records)
    if self.overlay and len(self.overlay.ids):
      places = self.overlay.ids.searchsorted(ids).clip(max=len(self.overlay.ids) - 1)
      is_tuned = self.overlay.ids[places] == ids
      values = np.where(is_tuned[:, None], self.overlay.values[places], values)
    return values

  def decoded(self, first: int, stop: int) -> np.ndarray:
    return self.decode(np.arange(first, stop), self.records(first, stop))

  def records(self, first: int, stop: int) -> np.ndarray:
    """Consecutive records [stop - first, record_bytes], past the row cache. Absent ones are 0."""
    out = np.zeros((stop - first, self.codec.record_bytes), np.uint8)
    for start, shard in zip(self.starts.tolist(), self.shards, strict=False):
      low = max(first, start)
      high = min(stop, start + shard[0].rows)
      column = 0
      for strip in shard if low < high else ():
        piece = strip.read(low - start, high - start)
        out[low - first : high - first, column : column + strip.size] = piece
        column += strip.size
    return out

  def pieces(self, multiple: int = 1) -> Iterator[tuple[int, np.ndarray]]:
    """All records, some megabytes at a time, each piece with the id of its first row."""
    step = max(1, _PIECE_BYTES // (self.codec.width * 4 * multiple)) * multiple
    for first in range(0, len(self), step):
      yield first, self.records(first, min(first + step, len(self)))

  def page_in(self) -> None:
    """Reads it all once, so that the operating system holds it."""
    with tqdm(desc="prewarming", total=len(self), unit="row", unit_scale=True, delay=2) as bar:
      for _, records in self.pieces() if self.files else ():
        bar.update(len(records))

  def values(self) -> tuple[Tensor, ...]:
    """Each shard's values: a view where they are stored plainly, and else decoded on demand."""
    codec = self.codec
    strips = [shard[0] for shard in self.shards]
    if isinstance(codec, Floats) and codec.scale == 1 and not (strips[0].padded or self.overlay):
      return tuple(strip.view.view(codec.dtype) for strip in strips)

    def decoded(start: int, strip: Strip) -> Lazy:
      def rows(first: int, stop: int) -> np.ndarray:
        return self.decoded(start + first, start + stop)

      return Lazy((strip.rows, codec.width), np.float32, rows)

    return tuple(map(decoded, self.starts.tolist(), strips))


class ComputedRows(StoredRows):
  """Rows that a function gives for their ids, in float32. They can only be read in order."""

  def __init__(self, like: StoredRows, values: Callable[[np.ndarray], np.ndarray]) -> None:
    super().__init__(Floats(like.codec.width, "float32"), [])
    self.starts = np.array([0, len(like)])
    self._values = values

  def records(self, first: int, stop: int) -> np.ndarray:
    out = np.zeros((stop - first, self.codec.width), np.float32)
    ids = np.arange(first, min(stop, len(self)))
    out[: len(ids)] = self._values(ids)
    return out.view(np.uint8)
