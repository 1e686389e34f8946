"""A reply's text while it grows, and the stop strings that end it."""

from collections.abc import Sequence

from fnx.text.stops import before_any_text
from fnx.text.tokenizer import Tokenizer
from fnx.text.turns import END_THINK, THINK


class ReplyText:
  """Each token's piece of the text. A token inside a character has an empty one.

  For a chat, `is_thinking` says whether the reply begins so. Its `stops` then end only the answer.
  """

  def __init__(
    self, tokenizer: Tokenizer, stops: Sequence[str], is_thinking: bool | None = None
  ) -> None:
    self._tokenizer = tokenizer
    self._decode = tokenizer.streaming_decoder()
    self._stops = tuple(stops)
    self._progress = before_any_text(self._stops)
    self._is_final = False
    self._is_thinking = False
    self._may_think = is_thinking is False
    self._awaits_the_answer = False
    self.pieces: list[str] = []
    self.has_stopped = False
    if is_thinking:
      self._begin_thinking()

  def extend(self, tokens: Sequence[int]) -> None:
    """Takes the whole reply so far. After a stop string it leaves the other tokens out."""
    while len(self.pieces) < len(tokens) and not self.has_stopped:
      token = tokens[len(self.pieces)]
      self.pieces.append("")
      self._add(self._decode([token]))
      self._follow_the_thinking(token)

  def finish(self, tokens: Sequence[int]) -> None:
    """Adds what was held back as a part of a character."""
    self.extend(tokens)
    if self.pieces and not (self._is_final or self.has_stopped):
      self._add(self._tokenizer.decode(tokens)[sum(map(len, self.pieces)) :])
    self._is_final = True

  def whole(self, tokens: Sequence[int]) -> str:
    if not self._stops:
      return self._tokenizer.decode(tokens)
    self.finish(tokens)
    return "".join(self.pieces)

  @property
  def settled(self) -> int:
    """How many of the pieces no later stop string can cut."""
    count = len(self.pieces)
    unsure = 0 if self._is_final or self.has_stopped else self._progress.length
    while unsure > 0:
      count -= 1
      unsure -= len(self.pieces[count])
    return count

  def _add(self, text: str) -> None:
    self.pieces[-1] += text
    if self._awaits_the_answer:  # the template's blank line is no part of it
      text = text.lstrip()
      self._awaits_the_answer = not text
    from_the_end = 0
    for i, character in enumerate(text, 1):
      self._progress = self._progress.after(character)
      if self._progress.completed:
        from_the_end = max(from_the_end, self._progress.completed + len(text) - i)
    if from_the_end:
      self.has_stopped = True
      self._cut(from_the_end)

  def _follow_the_thinking(self, token: int) -> None:
    if self._may_think and self.pieces[-1].strip():
      self._may_think = False
      if token == self._tokenizer.id_of(THINK):
        self._begin_thinking()
    elif self._is_thinking and self.pieces[-1].endswith(END_THINK):
      self._is_thinking = False
      self._awaits_the_answer = True
      self._progress = before_any_text(self._stops)

  def _begin_thinking(self) -> None:
    """A stop string may name the end of thinking itself."""
    self._is_thinking = True
    self._progress = before_any_text(tuple(stop for stop in self._stops if END_THINK in stop))

  def _cut(self, characters: int) -> None:
    for i in reversed(range(len(self.pieces))):
      piece = self.pieces[i]
      self.pieces[i] = piece[: max(len(piece) - characters, 0)]
      if (characters := characters - len(piece)) <= 0:
        return
