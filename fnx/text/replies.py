"""Taking a reply apart while it grows: the thinking, the answer and the tool calls."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fnx.text import turns
from fnx.text.calls import CALL, END_CALL, TOKEN, CallFinder, Found, ToolCall
from fnx.text.tokenizer import Tokenizer

_THINK = TOKEN + turns.THINK
_END_THINK = TOKEN + turns.END_THINK
_MARKERS = _THINK, _END_THINK, CALL, END_CALL
_BODIES = "<function=", "{"  # with which a call goes on after its marker


@dataclasses.dataclass
class Parts:
  reasoning: str = ""
  content: str = ""
  calls: list[ToolCall] = dataclasses.field(default_factory=list)


class ReplyParser:
  """The parts are the same however the reply is cut up. Space around thinking or a call is dropped.

  Calls are looked for only if there are `tools`. Only the reply's end shows where one ends, so they
  come last. What is no call stays text, as it was written.
  """

  def __init__(
    self, tokenizer: Tokenizer, is_thinking: bool, tools: Sequence[Mapping[str, Any]] = ()
  ) -> None:
    ids = {name[1:]: tokenizer.id_of(name[1:]) for name in _MARKERS}
    self._marker_ids = set(ids.values())
    self._without_a_token = [name for name, id_ in ids.items() if id_ is None]
    self._finder = CallFinder(tools)
    self._is_thinking = is_thinking
    self._may_think = not is_thinking
    self._follows_a_marker = is_thinking
    self._is_in_a_call = False
    self._held = ""

  def feed(
    self, tokens: Iterable[int], pieces: Iterable[str], is_last: bool = False, is_cut: bool = False
  ) -> Parts:
    """A reply `is_cut` if it ends without the model having ended its turn."""
    for token, piece in zip(tokens, pieces, strict=True):
      self._held += re.sub("(?=<[^<]*$)", TOKEN, piece) if token in self._marker_ids else piece
    for name in self._without_a_token:
      self._held = re.sub(f"(?<!{TOKEN}){name}", TOKEN + name, self._held)
    parts = Parts()
    self._pass_the_thinkings_markers(parts)
    if is_last:
      self._finish(parts, is_cut)
    elif not self._is_in_a_call:
      sure = self._held[: self._first_doubt()].rstrip()
      self._held = self._held[len(sure) :]
      self._emit(parts, sure)
    return parts

  def _pass_the_thinkings_markers(self, parts: Parts) -> None:
    if self._may_think and self._held.lstrip().startswith(_THINK):
      self._held = self._held.partition(_THINK)[2]
      self._is_thinking = self._follows_a_marker = True
      self._may_think = False
    if self._is_thinking and _END_THINK in self._held:
      thought, _, self._held = self._held.partition(_END_THINK)
      self._emit(parts, thought.rstrip())
      self._is_thinking = self._is_in_a_call = False
      self._follows_a_marker = True

  def _first_doubt(self) -> int:
    """Where the held text may turn out to be a marker or a call."""
    held = self._held
    for match in re.finditer(f"{TOKEN}?<", held):
      rest = held[match.start() :]
      if any(each.startswith(rest) for each in (*self._without_a_token, *self._finder.openings)):
        return match.start()
      if rest.startswith(tuple(self._finder.openings)):
        body = rest.removeprefix(CALL).lstrip()
        self._is_in_a_call = body.startswith(_BODIES)
        if self._is_in_a_call or _BODIES[0].startswith(body):
          return match.start()
    return len(held)

  def _finish(self, parts: Parts, is_cut: bool) -> None:
    held = self._held
    found = list(self._finder.find(held))
    if self._is_thinking:
      found = [] if is_cut else _at_the_end(found, held)
    at = 0
    for call, start, end in found:
      self._emit(parts, held[at:start].rstrip())
      parts.calls.append(call)
      at = end
    self._emit(parts, held[at:] if held[at:].strip() or not found else "")
    self._held = ""

  def _emit(self, parts: Parts, text: str) -> None:
    text = text.replace(TOKEN, "")
    if not (text := text.lstrip() if self._follows_a_marker else text):
      return
    self._follows_a_marker = self._may_think = False
    if self._is_thinking:
      parts.reasoning += text
    else:
      parts.content += text


def _at_the_end(found: list[Found], text: str) -> list[Found]:
  """A call that more thought follows was only a draft."""
  first = len(found)
  stop = len(text)
  while first and not text[found[first - 1].end : stop].strip():
    first -= 1
    stop = found[first].start
  return found[first:]
