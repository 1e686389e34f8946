"""Gathering one sequence's rows in the background, ahead of the step that needs them."""

import collections
import dataclasses
import functools
from concurrent.futures import Future

import numpy as np

from fnx.ple.counters import Counters
from fnx.ple.table import Table


@dataclasses.dataclass
class _Piece:
  """One background gather, whose tokens from `start` to `stop` are still held."""

  rows: Future[np.ndarray]
  counters: Counters
  start: int
  stop: int


class Prefetcher:
  """One sequence's way to the table. Its methods take tokens as `Table.gather` does.

  A row is counted once, when it is gathered. A claim adds nothing, and `close` settles the rest.
  """

  def __init__(self, table: Table, counters: Counters | None = None) -> None:
    self.table, self.counters = table, Counters() if counters is None else counters
    self._span = table.config.ngram_size - 1
    self._tokens = np.zeros(0, np.int64)  # a history, then the tokens of all the pieces
    self._pieces: collections.deque[_Piece] = collections.deque()

  def hint(self, tokens: np.ndarray) -> None:
    """Starts to gather the tokens that are not held yet. Held ones that diverge are dropped."""
    shared, wanted = self._shared(tokens), len(tokens) - self._span
    if shared == wanted:
      return
    self._keep(shared)
    self._tokens, counters = np.array(tokens), Counters()
    task = functools.partial(self.table.gather, self._tokens[shared:], counters)
    self._pieces.append(_Piece(self.table._background.submit(task), counters, 0, wanted - shared))

  def gather(self, tokens: np.ndarray) -> np.ndarray:
    """Claims the held rows that `tokens` begin with, and reads the rest."""
    shared, claimed, rows = self._shared(tokens), 0, []
    while claimed < shared:
      piece = self._pieces[0]
      if piece.rows.exception():  # the fault may lie past these tokens; if not, it recurs below
        self._keep(0)
        break
      self._charge(piece)
      count = min(piece.stop - piece.start, shared - claimed)
      rows.append(piece.rows.result()[piece.start : piece.start + count])
      claimed, piece.start, self._tokens = (
        claimed + count,
        piece.start + count,
        self._tokens[count:],
      )
      if piece.start == piece.stop:
        self._pieces.popleft()
    if not rows or claimed < len(tokens) - self._span:
      if rows:
        self._keep(0)  # the sequence has taken another way
      rows.append(self.table.gather(tokens[claimed:], self.counters))
    return rows[0] if len(rows) == 1 else np.concatenate(rows)

  def close(self) -> None:
    """Waits for a gather under way, and counts all that is held as unused."""
    self._keep(0)

  def _shared(self, tokens: np.ndarray) -> int:
    """The length of the common prefix, or 0 if the histories differ."""
    length = min(len(tokens), len(self._tokens))
    differing = np.flatnonzero(np.asarray(tokens[:length]) != self._tokens[:length])
    return max(int(differing[0] if len(differing) else length) - self._span, 0)

  def _keep(self, count: int) -> None:
    """Drops the held tokens after the first `count`."""
    config = self.table.config
    while self._pieces and (excess := len(self._tokens) - self._span - count) > 0:
      piece = self._pieces[-1]
      dropped = min(excess, piece.stop - piece.start)
      piece.stop, self._tokens = piece.stop - dropped, self._tokens[:-dropped]
      if piece.start == piece.stop and self._pieces.pop().rows.cancel():
        continue
      if not piece.rows.exception():
        self.counters.ngram_prefetch_unused += dropped * config.ngram_heads * len(self.table.hashes)
      self._charge(piece)

  def _charge(self, piece: _Piece) -> None:
    self.counters.add(piece.counters)
    piece.counters = Counters()
