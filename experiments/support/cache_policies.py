"""Policies for a cache that is asked for several items at once. Each gives every step's misses.

An item that finds no slot is used and dropped, as in a card's cache of experts.
"""

import collections
import heapq
import math
from collections.abc import Callable, Iterator, Sequence

Steps = Sequence[Sequence[int]]


def least_recently_used(steps: Steps, slots: int) -> Iterator[int]:
  """The card's own, which a test holds to `kernels/cuda/expert_cache.h`."""
  held: collections.OrderedDict[int, None] = collections.OrderedDict()  # the oldest use first
  for step in steps:
    used = list(dict.fromkeys(reversed(step)))[::-1]  # in the order of their last uses
    missed = sorted(item for item in used if item not in held)
    left_out = set(missed[slots - (len(used) - len(missed)) :])
    for item in (item for item in used if item not in left_out):
      held[item] = None
      held.move_to_end(item)
    while len(held) > slots:
      held.popitem(last=False)
    yield len(missed)


def first_in_first_out(steps: Steps, slots: int) -> Iterator[int]:
  held: collections.OrderedDict[int, None] = collections.OrderedDict()
  for step in steps:
    missed = dict.fromkeys(item for item in step if item not in held)
    held |= missed
    while len(held) > slots:
      held.popitem(last=False)
    yield len(missed)


def least_frequently_used(steps: Steps, slots: int) -> Iterator[int]:
  """It counts all uses so far, and breaks ties by the latest."""
  counts: collections.Counter[int] = collections.Counter()
  worths = []
  for time, step in enumerate(steps):
    counts.update(set(step))
    worths.append({item: counts[item] * len(steps) + time for item in step})
  return _keeping_the_worthiest(worths, slots)


def optimum(steps: Steps, slots: int) -> Iterator[int]:
  """Belady's: it knows the future, and keeps what is needed soonest."""
  next_use: dict[int, float] = {}
  worths = []
  for time, step in reversed(list(enumerate(steps))):
    worths.append({item: -next_use.get(item, math.inf) for item in step})
    next_use |= dict.fromkeys(step, time)
  return _keeping_the_worthiest(worths[::-1], slots)


def _keeping_the_worthiest(steps: Sequence[dict], slots: int) -> Iterator[int]:
  """Each step gives its items the worth that they have until their next use."""
  held: dict[int, float] = {}
  queue: list[tuple[float, int]] = []
  for worths in steps:
    yield sum(item not in held for item in worths)
    held |= worths
    for item, worth in worths.items():
      heapq.heappush(queue, (worth, item))
    while len(held) > slots:
      worth, item = heapq.heappop(queue)
      if held.get(item) == worth:  # or the entry is outdated
        del held[item]


POLICIES: dict[str, Callable[[Steps, int], Iterator[int]]] = {
  "least recently used (the card's)": least_recently_used,
  "first in, first out": first_in_first_out,
  "least frequently used": least_frequently_used,
  "optimum": optimum,
}
