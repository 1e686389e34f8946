"""Gathering one sequence's rows in the background, ahead of the step that needs them."""

import collections
import dataclasses
import functools
from concurrent.futures import Future

import numpy as np

from fnx.ple.counters import Counters
from fnx.ple.native.gather import Begun
from fnx.ple.table import Table
from fnx.system import forks


@dataclasses.dataclass
class _Hint:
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
    self.table = table
    self.counters = Counters() if counters is None else counters
    self._span = table.config.ngram_size - 1
    self._renew_after_fork()
    forks.renew_in_children(self)

  def _renew_after_fork(self) -> None:
    self._tokens = np.zeros(0, np.int64)  # a history, then the tokens of all the hints
    self._hints: collections.deque[_Hint] = collections.deque()

  def hint(self, tokens: np.ndarray) -> None:
    """Starts to gather the tokens that are not held yet. Held ones that diverge are dropped."""
    shared = self._shared(tokens)
    wanted = len(tokens) - self._span
    if shared == wanted:
      return
    self._keep(shared)
    self._tokens = np.array(tokens)
    counters = Counters()
    task = functools.partial(self.table.gather, self._tokens[shared:], counters)
    self._hints.append(_Hint(self.table._background.submit(task), counters, 0, wanted - shared))

  def gather(self, tokens: np.ndarray) -> np.ndarray:
    """Claims the held rows that `tokens` begin with, and reads the rest."""
    shared = self._shared(tokens)
    claimed = 0
    rows = []
    while claimed < shared:
      hint = self._hints[0]
      if hint.rows.exception():  # the fault may lie past these tokens; if not, it recurs below
        self._keep(0)
        break
      self._charge(hint)
      count = min(hint.stop - hint.start, shared - claimed)
      rows.append(hint.rows.result()[hint.start : hint.start + count])
      claimed += count
      hint.start += count
      self._tokens = self._tokens[count:]
      if hint.start == hint.stop:
        self._hints.popleft()
    if not rows or claimed < len(tokens) - self._span:
      if rows:
        self._keep(0)  # the sequence has taken another way
      rows.append(self.table.gather(tokens[claimed:], self.counters))
    return rows[0] if len(rows) == 1 else np.concatenate(rows)

  def close(self) -> None:
    """Waits for a gather under way, and counts all that is held as unused."""
    self._keep(0)

  def _begin(self, tokens: np.ndarray) -> Begun:
    """A `gather` that leaves its waiting until later, where it can."""
    if not self._hints:
      return self.table._begin(tokens, self.counters)
    return self.gather(tokens) if self._hints[0].rows.done() else lambda: self.gather(tokens)

  def _shared(self, tokens: np.ndarray) -> int:
    """The length of the common prefix, or 0 if the histories differ."""
    length = min(len(tokens), len(self._tokens))
    differing = np.flatnonzero(np.asarray(tokens[:length]) != self._tokens[:length])
    return max(int(differing[0] if len(differing) else length) - self._span, 0)

  def _keep(self, count: int) -> None:
    """Drops the held tokens after the first `count`."""
    config = self.table.config
    while self._hints and (excess := len(self._tokens) - self._span - count) > 0:
      hint = self._hints[-1]
      dropped = min(excess, hint.stop - hint.start)
      hint.stop -= dropped
      self._tokens = self._tokens[:-dropped]
      if hint.start == hint.stop and self._hints.pop().rows.cancel():
        continue
      if not hint.rows.exception():
        self.counters.ngram_prefetch_unused += dropped * config.ngram_heads * len(self.table.hashes)
      self._charge(hint)

  def _charge(self, hint: _Hint) -> None:
    self.counters.add(hint.counters)
    hint.counters = Counters()
