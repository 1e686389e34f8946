"""The table's rows that some lessons read, numbered through all PLE layers."""

import numpy as np
from tqdm import tqdm

from fnx.ple import Table
from fnx.train.lessons import Lessons

UNTAUGHT = -1
_TOKENS_AT_ONCE = 2**15


class TaughtRows:
  def __init__(self, table: Table, lessons: Lessons) -> None:
    self._table = table
    texts = zip(lessons.tokens, lessons.lengths, strict=True)
    read = np.concatenate([table.row_ids(tokens[:length]) for tokens, length in texts])
    self._ids = [np.unique(read[:, layer]) for layer in range(len(table.hashes))]
    self._firsts = np.cumsum([0, *map(len, self._ids)])[:-1]
    self.stored = np.concatenate([table.values(x, layer=i) for i, x in enumerate(self._ids)])

  def places(self, windows: np.ndarray) -> np.ndarray:
    """The numbers [B, T, PLE layers, heads] of the rows that windows [B, T + 1] read."""
    by_layer = np.moveaxis(self._table.row_ids(windows[:, :-1]), 2, 0)
    places = []
    for ids, taught, first in zip(by_layer, self._ids, self._firsts, strict=True):
      nearest = taught.searchsorted(ids).clip(max=len(taught) - 1)
      places.append(np.where(taught[nearest] == ids, first + nearest, UNTAUGHT))
    return np.stack(places, axis=2).astype(np.int32)

  def survey(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How often the windows read a taught row: in each window, and for each row."""
    hits = []
    reads = np.zeros(len(self.stored), np.int64)
    pieces = np.array_split(windows, min(-(-windows.size // _TOKENS_AT_ONCE), len(windows)))
    for places in map(self.places, tqdm(pieces, "searching the text", delay=2, leave=False)):
      hits.append((places != UNTAUGHT).sum((1, 2, 3)))
      reads += np.bincount(places[places != UNTAUGHT], minlength=len(reads))
    return np.concatenate(hits), reads

  def laid_over(self, values: np.ndarray) -> Table:
    table = self._table
    for layer, rows in enumerate(np.split(values, self._firsts[1:])):
      table = table.with_rows(self._ids[layer], rows, layer=layer)
    return table
