"""The saved prefixes that an engine holds in memory."""

import bisect
import collections
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fnx.images.prompts import Encoded, ImageKeys
from fnx.prefixes.prefix import NO_DRAFTER, Prefix

_BLOCK = 256  # tokens


class _Key(NamedTuple):
  blocks: bytes  # a digest of the salt and of the whole blocks
  rest: bytes  # the tokens after those
  images: ImageKeys
  drafter: str


class PrefixCache:
  """Holds up to `budget` bytes, and drops the least recently used. A budget of 0 turns it off."""

  def __init__(self, budget: int, grid: int) -> None:
    self.budget = budget
    self.grid = grid
    self._entries: collections.OrderedDict[_Key, Prefix] = collections.OrderedDict()
    # After each run of whole blocks, how many entries end at each length and with which drafter.
    self._ends: dict[bytes, collections.Counter[tuple[int, str]]] = {}
    self.nbytes = 0

  def __repr__(self) -> str:
    return f"PrefixCache({len(self)} entries, {self.nbytes:,} of {self.budget:,} bytes)"

  def __len__(self) -> int:
    return len(self._entries)

  def __iter__(self) -> Iterator[Prefix]:
    """The least recently used first."""
    return iter(list(self._entries.values()))

  def clear(self) -> None:
    self._entries.clear()
    self._ends.clear()
    self.nbytes = 0

  def longest(
    self, tokens: np.ndarray | Encoded, drafter: str = NO_DRAFTER, salt: str = ""
  ) -> Prefix | None:
    """The longest entry that `tokens` begin with and that holds this drafter's memory.

    Two images of one size have the same ids, so the pixels must match too.
    """
    prompt = tokens if isinstance(tokens, Encoded) else Encoded(tokens)
    ids = prompt.tokens.astype(np.int32)
    images = prompt.image_keys
    for count, blocks in reversed(list(enumerate(_digests_of_blocks(ids, salt)))):
      for length, owner in sorted(self._ends.get(blocks, ()), reverse=True):
        if length <= len(ids) and drafter in (owner, NO_DRAFTER):
          begun = images[: bisect.bisect(images, (length,))]
          key = _Key(blocks, ids[count * _BLOCK : length].tobytes(), begun, owner)
          if key in self._entries:
            self._entries.move_to_end(key)
            return self._entries[key]
    return None

  def add(self, entry: Prefix) -> None:
    if entry.nbytes > self.budget:
      return
    ids = entry.tokens.astype(np.int32)
    *_, blocks = _digests_of_blocks(ids, entry.salt)
    rest = ids[len(ids) - len(ids) % _BLOCK :]
    key = _Key(blocks, rest.tobytes(), entry.fed.image_keys, entry.drafter)
    if key in self._entries:
      self._drop(key)
    self._entries[key] = entry
    self._ends.setdefault(blocks, collections.Counter())[len(ids), entry.drafter] += 1
    self.nbytes += entry.nbytes
    while self.nbytes > self.budget:
      self._drop(next(iter(self._entries)))

  def _drop(self, key: _Key) -> None:
    entry = self._entries.pop(key)
    self.nbytes -= entry.nbytes
    self._ends[key.blocks] -= collections.Counter([(len(entry.tokens), entry.drafter)])
    if not self._ends[key.blocks]:
      del self._ends[key.blocks]


def _digests_of_blocks(ids: np.ndarray, salt: str) -> Iterator[bytes]:
  """Of the first 0, 1, 2, ... whole blocks."""
  running = hashlib.sha256(hashlib.sha256(ascii(salt).encode()).digest())
  yield running.digest()
  for stop in range(_BLOCK, len(ids) + 1, _BLOCK):
    running.update(ids[stop - _BLOCK : stop].tobytes())
    yield running.digest()
