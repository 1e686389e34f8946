"""Cutting a prompt into steps, with the table's rows kept one step ahead of them."""

import dataclasses

import numpy as np

from fnx.engine.programs import padded
from fnx.ple import Prefetcher
from fnx.ple.hashing import with_blank_history


@dataclasses.dataclass(frozen=True)
class Pieces:
  prompt: np.ndarray
  rows: Prefetcher
  width: int
  frontiers: list[int]  # no piece crosses one; the last is the prompt's end

  def stop(self, start: int) -> int:
    return min([start + self.width, len(self.prompt), *(at for at in self.frontiers if at > start)])

  def hint(self, start: int, stop: int) -> None:
    config = self.rows.table.config
    if self.rows.table.options.prefetch != "off" and config.ple_layer_ids:
      known = self.prompt[max(start - config.ngram_size, 0) : stop]
      self.rows.hint(with_blank_history(config, known)[start - stop - config.ngram_size + 1 :])

  def take(self, start: int) -> tuple[int, tuple[np.ndarray, np.ndarray]]:
    """The end of the piece at `start`, and its padded tokens. The next one's gather begins."""
    stop = self.stop(start)
    if self.rows.table.options.prefetch == "across" or stop not in self.frontiers:
      self.hint(start, stop)  # on its own, so that this step need not wait for the next one's rows
      self.hint(start, self.stop(stop))
    return stop, padded(self.prompt[start:stop], self.width)
