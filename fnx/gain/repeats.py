"""Lookup on the host, where it costs a round nothing while the text does not repeat."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fnx.gain.offers import COPIED

SIZES = np.array([2, 3, 4, 6, 8, 12, 16])  # of a match. Each is a grade of evidence.
_GRADES = SIZES.searchsorted(np.arange(SIZES[-1] + COPIED), "right") - 1  # by size
_LONG_COPY = 8  # tokens. One that ends is often taken up again, after a few others.
_SOON = 16


class Match(NamedTuple):
  size: int
  end: int  # where it ended, the last time that it occurred

  @property
  def grades(self) -> np.ndarray:
    """Of the tokens that followed it. Each that holds makes the match longer."""
    return _GRADES[self.size :]


class Repeats:
  """One request's text. Each token is a character, since Python searches strings quickly."""

  def __init__(self, prompt: np.ndarray) -> None:
    self._text = _as_text(prompt.tolist())
    self._prompt_length = len(prompt)
    self._copy_ended_at = -_SOON
    self.match: Match | None = None  # the longest of its latest tokens, and of equals the latest

  def __len__(self) -> int:
    return len(self._text)

  @property
  def has_just_copied(self) -> bool:
    return len(self) < self._copy_ended_at + _SOON

  @property
  def guess(self) -> list[int]:
    """The next `COPIED` tokens. A copy that catches up with the present repeats itself."""
    assert self.match
    following = self._text[self.match.end :][:COPIED]
    return list(map(ord, itertools.islice(itertools.cycle(following), COPIED)))

  def follow(self, reply: Sequence[int]) -> tuple[np.ndarray, np.ndarray] | None:
    """Finds the new `match`. Returns the grades of the last one's tokens, and which held."""
    start = len(self)
    if not (new := _as_text(reply[start - self._prompt_length :])):
      return None
    self._text += new
    last = self.match
    self.match = self._longest()
    if not last:
      return None
    new = new[:COPIED]
    held = next((i for i, x in enumerate(new) if x != self._text[last.end + i]), len(new))
    if last.size + held >= _LONG_COPY:
      self._copy_ended_at = start + held
    tried = min(held + 1, len(new))
    return last.grades[:tried], np.arange(tried) < held

  def _longest(self) -> Match | None:
    found = None
    end = len(self) - 1
    for size in SIZES.tolist():
      if size > end or (start := self._text.rfind(self._text[-size:], 0, end)) < 0:
        break
      end = start + size
      found = Match(size, end)
    return found


def _as_text(tokens: Iterable[int]) -> str:
  return "".join([chr(min(token, sys.maxunicode)) for token in tokens])
