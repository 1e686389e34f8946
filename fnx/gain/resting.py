"""A head that rests while no draft pays, and is then shown the tokens that it has missed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fnx.config import Config
from fnx.model import Params, Trail

BACKLOG = 64  # the latest tokens that it catches up on


class Backlog(NamedTuple):
  tokens: Any  # [B, BACKLOG]
  streams: Any  # [B, BACKLOG, S, D], the trunk's after each
  counts: Any  # [B]

  @classmethod
  def of(
    cls, config: Config, width: int, missed: Mapping[int, Sequence[tuple[int, np.ndarray]]]
  ) -> Self:
    """From some rows' tokens, each with its streams."""
    tokens = np.zeros((width, BACKLOG), np.int32)
    streams = np.zeros((width, BACKLOG, config.hc_count, config.hidden_size), np.float32)
    counts = np.zeros(width, np.int32)
    for row, pairs in missed.items():
      counts[row] = len(pairs)
      tokens[row, : len(pairs)], streams[row, : len(pairs)] = zip(*pairs, strict=True)
    return cls(tokens, streams, counts)

  def shown_to(self, head: Any, params: Params, memory: Any) -> Any:
    """The head's memory after it."""
    unread: Any = None  # the head needs only the streams
    trail = Trail(unread, (), (self.streams,), unread, unread)
    return head.observe(params, memory, self.tokens, trail, self.counts)
