"""Choosing each round's depth from measured costs and acceptance. Plain bookkeeping."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence

# Each depth is a compiled program, so only a few are tried.
_RUNGS = (0, 1, 3, 7)
_PROBE_EVERY = 24
_FADE = 0.95


@dataclasses.dataclass
class Acceptance:
  """One request's recent chance that a draft holds, given that those before it did."""

  held: float = 1.0
  tried: float = 2.0

  def record(self, accepted: int, depth: int) -> None:
    if depth:
      self.held = _FADE * self.held + accepted
      self.tried = _FADE * self.tried + min(accepted + 1, depth)

  def expected_tokens(self, depth: int) -> float:
    return sum((self.held / self.tried) ** drafts for drafts in range(depth + 1))


class DepthChooser:
  """Picks the depth with the most expected tokens per second at the current batch width."""

  def __init__(self) -> None:
    self._seconds: dict[tuple[int, int], collections.deque[float]] = {}
    self._rounds = 0

  def record(self, width: int, depth: int, seconds: float) -> None:
    self._seconds.setdefault((width, depth), collections.deque(maxlen=5)).append(seconds)

  def choose(self, width: int, requests: Sequence[tuple[Acceptance, int]]) -> int:
    """`requests` pairs each one's acceptance with its own depth limit."""
    deepest = max(limit for _, limit in requests)
    rungs = [*(depth for depth in _RUNGS if depth < deepest), deepest]
    for depth in rungs:
      if len(self._seconds.get((width, depth), ())) < 3:  # a program's first run is slow
        return depth

    def rate(depth: int) -> float:
      tokens = sum(seen.expected_tokens(min(depth, limit)) for seen, limit in requests)
      return tokens / statistics.median(self._seconds[width, depth])

    best = rungs.index(max(rungs, key=rate))
    # Costs and text both drift, and a depth that is never run would never be measured again.
    self._rounds += 1
    turn, since = divmod(self._rounds, _PROBE_EVERY)
    neighbour = best + (0 if since else 1 if turn % 2 else -1)
    return rungs[min(max(neighbour, 0), len(rungs) - 1)]
