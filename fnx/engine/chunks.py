"""Cutting a prompt into steps, with the table's rows kept one step ahead of them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fnx.memory.size_classes import step_widths, width_for
from fnx.ple import Prefetcher
from fnx.ple.hashing import with_blank_history


@dataclasses.dataclass(frozen=True)
class Chunks:
  prompt: np.ndarray
  source: Prefetcher
  most: int  # tokens in a chunk
  frontiers: Sequence[int] = ()  # no chunk crosses one
  cached: int | None = None  # where they begin. Without it, every step has the width `most`.
  streams_experts: bool = False  # so that another step costs more than any padding

  def width(self, start: int) -> int:
    """Of the step at `start`. A short stretch between two frontiers gets a narrow one."""
    if self.cached is None:
      return self.most
    if self.streams_experts:
      left = self._next_frontier(start) - start
      return next((width for width in step_widths(self.most) if width >= left), self.most)
    first = max([self.cached, *(at for at in self.frontiers if at <= start)])
    return width_for(self._next_frontier(start) - first, self.most)

  def stop(self, start: int) -> int:
    return min(start + self.width(start), self._next_frontier(start))

  def _next_frontier(self, start: int) -> int:
    return min([len(self.prompt), *(at for at in self.frontiers if at > start)])

  def hint(self, start: int, stop: int) -> None:
    table = self.source.table
    history = table.config.ngram_size - 1
    if table.options.prefetch != "off" and table.config.ple_layer_ids and stop > start:
      known = with_blank_history(table.config, self.prompt[max(start - history, 0) : stop])
      self.source.hint(known[start - stop - history :])

  def take(self, start: int) -> np.ndarray:
    """The tokens of the chunk at `start`. The gather for the next one begins."""
    stop = self.stop(start)
    if self.source.table.options.prefetch == "across" or stop not in self.frontiers:
      self.hint(start, stop)  # on its own, so that this step need not wait for the next one's rows
      self.hint(start, self.stop(stop))
    return self.prompt[start:stop]


def padded(tokens: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
  """Tokens [1, width] and their count [1]."""
  return np.pad(tokens, (0, width - len(tokens)))[None], np.array([len(tokens)], np.int32)
