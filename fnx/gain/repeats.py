"""Lookup on the host, where it costs a round nothing while the text does not repeat."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fnx.speculative.offers import COPIED

SIZES = np.array([2, 3, 4, 6, 8, 12, 16])  # of a match. Each is a grade of evidence.


class Match(NamedTuple):
  size: int
  following: list[int]  # `COPIED` tokens

  def grades(self, count: int) -> np.ndarray:
    """Of its first tokens. Each that holds makes the match longer."""
    return SIZES.searchsorted(self.size + np.arange(count), "right") - 1


class Repeats:
  """One request's text. Each token is a character, since Python searches strings quickly."""

  def __init__(self, prompt: np.ndarray) -> None:
    self._text = _as_text(prompt.tolist())
    self._prompt_length = len(prompt)
    self.match: Match | None = None

  def __len__(self) -> int:
    return len(self._text)

  def follow(self, reply: Sequence[int]) -> tuple[np.ndarray, np.ndarray] | None:
    """Finds the new `match`. Returns the grades of the last one's tokens, and which held."""
    if not (new := reply[len(self._text) - self._prompt_length :]):
      return None
    self._text += _as_text(new)
    last = self.match
    self.match = self._longest()
    if not last:
      return None
    held = np.equal(new[:COPIED], last.following[: len(new)])
    tried = len(held) if held.all() else int(held.argmin()) + 1
    return last.grades(tried), held[:tried]

  def _longest(self) -> Match | None:
    """Of equals, the latest."""
    text = self._text
    found = 0
    end = len(text) - 1
    for size in SIZES.tolist():
      if (start := text.rfind(text[-size:], 0, end)) < 0:
        break
      found = size
      end = start + size
    if not found:
      return None
    # A copy that catches up with the present goes on repeating itself.
    following = text[end : end + COPIED]
    following *= -(-COPIED // len(following))
    return Match(found, list(map(ord, following[:COPIED])))


def _as_text(tokens: Iterable[int]) -> str:
  return "".join([chr(min(token, sys.maxunicode)) for token in tokens])
