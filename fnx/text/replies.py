"""Taking a reply apart while it grows: the thinking, the answer and the tool calls."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from fnx.text.streaming import open_match
from fnx.text.tokenizer import Tokenizer
from fnx.text.turns import END_THINK, THINK

_CALL = "<tool_call>"
_END_CALL = "</tool_call>"
# No decoded text holds it. It tells a marker's own token from text that only spells the marker.
_TOKEN = "\ud800"
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.S)


@dataclasses.dataclass(frozen=True)
class ToolCall:
  name: str
  arguments: dict[str, Any]


@dataclasses.dataclass
class Parts:
  reasoning: str = ""
  content: str = ""
  calls: list[ToolCall] = dataclasses.field(default_factory=list)


class ReplyParser:
  """The parts are the same however the reply is cut up. Space around a marker is dropped.

  Calls are looked for only if there are `tools`. One that is malformed or cut off stays content.
  """

  def __init__(
    self, tokenizer: Tokenizer, is_thinking: bool, tools: Sequence[Mapping[str, Any]] = ()
  ) -> None:
    ids = {name: tokenizer.id_of(name) for name in (THINK, END_THINK, _CALL, _END_CALL)}
    self._marker_ids = set(ids.values())
    self._marker = {name: name if id_ is None else _TOKEN + name for name, id_ in ids.items()}
    self._functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    self._closer = END_THINK if is_thinking else None  # of the block that the text is in
    self._may_think = not is_thinking
    self._follows_a_marker = is_thinking
    self._held = ""

  def feed(self, tokens: Iterable[int], pieces: Iterable[str], is_last: bool = False) -> Parts:
    for token, piece in zip(tokens, pieces, strict=True):
      if token in self._marker_ids:
        piece = re.sub("(?=<[^<]*$)", _TOKEN, piece)
      self._held += piece
    parts = Parts()
    while self._pass_a_marker(parts):
      pass
    if is_last or self._closer != _END_CALL:
      self._release(parts, is_last)
    return parts

  def _awaited(self) -> list[str]:
    if self._closer:
      return [self._marker[self._closer]]
    opening = self._held.lstrip()[: len(self._marker[THINK])]
    may_think = self._may_think and self._marker[THINK].startswith(opening)
    return [self._marker[THINK]] * may_think + [self._marker[_CALL]] * bool(self._functions)

  def _pass_a_marker(self, parts: Parts) -> bool:
    found = [(at, marker) for marker in self._awaited() if (at := self._held.find(marker)) >= 0]
    if not found:
      return False
    at, marker = min(found)
    before = self._held[:at]
    self._held = self._held[at + len(marker) :]
    if self._closer != _END_CALL:
      self._emit(parts, before.rstrip())
    elif call := self._call(before.replace(_TOKEN, "")):
      parts.calls.append(call)
    else:
      self._emit(parts, _CALL + before + _END_CALL)
    self._closer = {THINK: END_THINK, _CALL: _END_CALL}.get(marker.lstrip(_TOKEN))
    self._may_think = False
    self._follows_a_marker = True
    return True

  def _release(self, parts: Parts, is_last: bool) -> None:
    if is_last:
      self._emit(parts, _CALL * (self._closer == _END_CALL) + self._held)
      self._held = ""
      return
    sure = self._held[: len(self._held) - open_match(self._held, self._awaited())].rstrip()
    self._held = self._held[len(sure) :]
    self._emit(parts, sure)

  def _emit(self, parts: Parts, text: str) -> None:
    text = text.replace(_TOKEN, "")
    if not (text := text.lstrip() if self._follows_a_marker else text):
      return
    self._follows_a_marker = self._may_think = False
    if self._closer == END_THINK:
      parts.reasoning += text
    else:
      parts.content += text

  def _call(self, body: str) -> ToolCall | None:
    """In the published template's XML, or as the JSON object that other templates ask for."""
    if not (match := _FUNCTION.fullmatch(body)):
      call = _json_or_text(body)
      is_call = isinstance(call, dict) and isinstance(call.get("arguments"), dict)
      return ToolCall(call["name"], call["arguments"]) if is_call and "name" in call else None
    name, inside = match.groups()
    if _PARAMETER.sub("", inside).strip():
      return None
    values = {key: self._typed(name, key, text) for key, text in _PARAMETER.findall(inside)}
    return ToolCall(name, values)

  def _typed(self, function: str, parameter: str, text: str) -> Any:
    """The template writes a string as it is and all else as JSON, so only the schema can tell."""
    kinds: list[Any] = []
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # a schema is any JSON
      schema = self._functions[function]["parameters"]["properties"][parameter]
      for option in (schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())):
        kind = option.get("type", [])
        kinds += kind if isinstance(kind, list) else [kind]
    if "string" in kinds and not (text == "null" and "null" in kinds):
      return text
    return _json_or_text(text.lower() if "boolean" in kinds and text.istitle() else text)


def _json_or_text(text: str) -> Any:
  def refuse(constant: str) -> NoReturn:
    raise ValueError(constant)

  try:
    return json.loads(text, parse_constant=refuse)
  except (ValueError, RecursionError):
    return text
