"""Adaptive depth: each round runs at the depth that promises the most tokens per second."""

import collections
import dataclasses
import itertools
import operator
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from fnx.speculative import DEEPEST

# Each depth is a program to compile, so only these are tried, up to one past the best so far.
_RUNGS = (0, 1, 2, 3, 5, 7, 11)
_FIRST_DEPTH = 2
_LEAST_GAIN = 1.03  # in tokens, for which a deeper program is worth trying
_PROBE_EVERY = 192
_REST = 15  # rounds without drafts between two choices, since they teach nothing about drafts
# Times are compared only across a change of depth, since a machine's speed drifts.
_LEAST_COMPARISONS = 3
_KEPT_COMPARISONS = 15
# The weight that a round keeps with each later one: among all requests', and a request's own.
_SHARED_FADE = 0.998
_OWN_FADE = 0.9
_PRIOR_DRAFTS = 3.0  # how much evidence an estimate counts for before there is any
_PRIOR_MISS_RATE = 0.35  # hopeful, since too high a guess would stop the drafts that mend it
_USUAL_MISSES = 1.02  # above this ratio, a request is in a bad stretch that may soon end


def depths_up_to(limit: int) -> list[int]:
  return [*(depth for depth in _RUNGS if depth < limit), limit]


@dataclasses.dataclass
class Misses:
  """One request's recent rejections, and how many the other requests would have had."""

  seen: float = 0.0
  expected: float = 0.0

  @property
  def ratio(self) -> float:
    return (self.seen + _PRIOR_DRAFTS) / (self.expected + _PRIOR_DRAFTS)


class _Timed(NamedTuple):
  width: int
  depth: int
  seconds: float


class DepthChooser:
  """It learns from every request, so that a short reply need not start from nothing."""

  def __init__(self) -> None:
    self._tried = [0.0] * DEEPEST  # by a draft's place in its round
    self._missed = [0.0] * DEEPEST
    self._miss_rates = [_PRIOR_MISS_RATE] * DEEPEST
    # By batch width and two depths: how many times as long the deeper round took.
    self._slowdowns: dict[tuple[int, int, int], collections.deque[float]] = {}
    self._recent = collections.deque([_Timed(0, 0, 0.0)] * 4, maxlen=4)
    self._best: dict[int, int] = {}  # by width
    self._rounds = 0
    self._fade = 1.0  # that the rounds without drafts still owe to the shared counts

  def record_time(self, width: int, depth: int, seconds: float) -> None:
    """A depth's first round finds the processor's caches cold, so only later ones are compared."""
    self._recent.append(now := _Timed(width, depth, seconds))
    before = self._recent[1]
    programs = [each[:2] for each in self._recent]
    if before.depth != depth and programs == [(width, before.depth)] * 2 + [(width, depth)] * 2:
      shallow, deep = sorted([before, now])
      kept = collections.deque[float](maxlen=_KEPT_COMPARISONS)
      key = width, shallow.depth, deep.depth
      self._slowdowns.setdefault(key, kept).append(deep.seconds / shallow.seconds)

  def record_drafts(self, own: Misses, accepted: int, depth: int) -> None:
    tried = min(accepted + 1, depth)
    own.seen = _OWN_FADE * own.seen + (accepted < depth)
    own.expected = _OWN_FADE * own.expected + sum(self._miss_rates[:tried])
    self._fade *= _SHARED_FADE
    if not depth:
      return
    fade, self._fade = self._fade, 1.0
    rate = _PRIOR_MISS_RATE
    for place in range(DEEPEST):
      self._tried[place] = fade * self._tried[place] + (place < tried)
      self._missed[place] = fade * self._missed[place] + (place == accepted < depth)
      # A place that is seldom reached is taken to be like the one before.
      rate = (self._missed[place] + _PRIOR_DRAFTS * rate) / (self._tried[place] + _PRIOR_DRAFTS)
      self._miss_rates[place] = rate

  def choose(self, width: int, requests: Sequence[tuple[Misses, int]]) -> int:
    """`requests` pairs each one's misses with its own limit on the depth."""
    self._rounds += 1
    turn, since = divmod(self._rounds, _PROBE_EVERY)
    are_usual = all(own.ratio < _USUAL_MISSES for own, _ in requests)
    if since % (_REST + 1) and are_usual and self._is_resting(width):
      return 0
    deepest = max(limit for _, limit in requests)
    rungs = depths_up_to(deepest)
    each = [self._expected_tokens(own, limit, deepest) for own, limit in requests]
    tokens = [sum(by_depth[depth] for by_depth in each) for depth in rungs]
    slowdowns = [self._slowdown(width, *pair) for pair in itertools.pairwise(rungs)]

    at = min(sum(depth < self._best.get(width, _FIRST_DEPTH) for depth in rungs), len(rungs) - 1)
    # Any drafts at all have a cost, so none may be best even where one fewer is not better.
    timed = list(itertools.takewhile(bool, slowdowns))
    if at <= len(timed):
      costs = itertools.accumulate(timed, operator.mul, initial=1.0)
      speeds = list(map(operator.truediv, tokens, costs))
      at = speeds.index(max(speeds))
      self._best[width] = rungs[at]

    may_deepen = at + 1 < len(rungs) and (not at or tokens[at + 1] > _LEAST_GAIN * tokens[at])
    pairs = list(itertools.pairwise(rungs))[: at + may_deepen]
    if len(timed) < len(pairs):
      shallow, deep = pairs[len(timed)]
      return shallow if self._recent[-2][:2] == (width, deep) else deep  # each twice in turn
    # Costs and text both drift, and a depth that is never run would never be measured again.
    if pairs and since < 4:
      return pairs[-1 - turn % len(pairs)][since < 2]
    return rungs[at]

  def _is_resting(self, width: int) -> bool:
    is_timed = len(self._slowdowns.get((width, 0, 1), ())) >= _LEAST_COMPARISONS
    return is_timed and self._best.get(width) == 0 and self._recent[-1][:2] == (width, 0)

  def _expected_tokens(self, own: Misses, limit: int, deepest: int) -> list[float]:
    """By depth."""
    tokens = [1.0]
    chance = 1.0
    for place in range(deepest):
      chance *= max(1 - own.ratio * self._miss_rates[place], 0) * (place < limit)
      tokens.append(tokens[-1] + chance)
    return tokens

  def _slowdown(self, width: int, shallow: int, deep: int) -> float:
    """It is 0 until they have been timed."""
    seen = self._slowdowns.get((width, shallow, deep), ())
    return statistics.median(seen) if len(seen) >= _LEAST_COMPARISONS else 0.0
