"""A reply's text while it grows, and the stop strings that end it."""

from collections.abc import Sequence

from fnx.text.tokenizer import Tokenizer


class ReplyText:
  """Each token's piece of the text. A token inside a character has an empty one."""

  def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
    self._tokenizer = tokenizer
    self._decode = tokenizer.streaming_decoder()
    self._stops = stops
    self._longest = max(map(len, stops), default=0)
    self._tail = ""  # as much of the text as a stop string could begin in
    self._is_final = False
    self.pieces: list[str] = []
    self.has_stopped = False

  def extend(self, tokens: Sequence[int]) -> None:
    """Takes the whole reply so far. After a stop string it leaves the other tokens out."""
    while len(self.pieces) < len(tokens) and not self.has_stopped:
      self.pieces.append("")
      self._add(self._decode([tokens[len(self.pieces) - 1]]))

  def finish(self, tokens: Sequence[int]) -> None:
    """Adds what was held back as a part of a character."""
    self.extend(tokens)
    if self.pieces and not (self._is_final or self.has_stopped):
      self._add(self._tokenizer.decode(tokens)[sum(map(len, self.pieces)) :])
    self._is_final = True

  @property
  def settled(self) -> int:
    """How many of the pieces no later stop string can cut."""
    count = len(self.pieces)
    unsure = 0 if self._is_final or self.has_stopped else open_match(self._tail, self._stops)
    while unsure > 0:
      count -= 1
      unsure -= len(self.pieces[count])
    return count

  def _add(self, text: str) -> None:
    self.pieces[-1] += text
    tail = self._tail + text
    self._tail = tail[-self._longest :] if self._longest else ""
    if starts := [at for stop in self._stops if (at := tail.find(stop)) >= 0]:
      self.has_stopped = True
      self._cut(len(tail) - min(starts))

  def _cut(self, characters: int) -> None:
    for i in reversed(range(len(self.pieces))):
      piece = self.pieces[i]
      self.pieces[i] = piece[: max(len(piece) - characters, 0)]
      if (characters := characters - len(piece)) <= 0:
        return


def open_match(text: str, wanted: Sequence[str]) -> int:
  """The length of the longest end of `text` that more text could make one of `wanted`."""
  for length in range(min(len(text), max(map(len, wanted), default=0)), 0, -1):
    if any(each.startswith(text[-length:]) and len(each) > length for each in wanted):
      return length
  return 0
