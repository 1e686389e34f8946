"""Finding the tool calls in the end of a reply.

The template puts each tag on a line of its own and escapes nothing, so a string may hold any tag.
Where that leaves several readings, the schema decides, and then whether the tags in the strings
pair up. A call that still has two readings is no call.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fnx.text.schemas import Parameters, as_json, strict_json

# No decoded text holds it. It tells a marker's own token from text that only spells the marker.
TOKEN = "\ud800"
CALL = f"{TOKEN}<tool_call>"
END_CALL = f"{TOKEN}</tool_call>"
_END_PARAMETER = "\n</parameter>\n"
_END = f"</function>\n{END_CALL}"
_ALL_ENDS = re.compile(_END_PARAMETER + _END)
_BORDER = re.compile(f"(?=({_END_PARAMETER}<parameter=(.*)>\n))")
_TAG_LINE = re.compile(r"^(?:<parameter=.*>|(</parameter>))$", re.MULTILINE)
_ANY_TAG = re.compile(f"</?(?:parameter|function)[=>]|{TOKEN}")
_LOOSE_FUNCTION = re.compile(rf"(?:{CALL}\s*)?<function=([^<>\n]+)>\s*")
_LOOSE_PARAMETER = re.compile(
  r"<parameter=([^<>\n]+)>\n?(.*?)\n?"
  rf"(?:</parameter>\s*|(?=^<parameter=|</function>|{END_CALL}))",
  re.DOTALL | re.MULTILINE,
)
_NO_PROSE = re.compile(rf"(?=\s*(?:{CALL}|\Z))")
_LOOSE_END = re.compile(rf"(?:</function>\s*)?{END_CALL}|</function>{_NO_PROSE.pattern}")
_MOST_DOUBTFUL_BORDERS = 12  # every choice among them is tried


@dataclasses.dataclass(frozen=True)
class ToolCall:
  name: str
  arguments: dict[str, Any]


class Found(NamedTuple):
  call: ToolCall
  start: int
  end: int


class _Reading(NamedTuple):
  call: ToolCall | None  # None if another reading is as good
  end: int
  violations: int = 0  # of the schema


class CallFinder:
  def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
    functions = [tool["function"] for tool in tools]
    self._schemas = {each["name"]: Parameters(each.get("parameters")) for each in functions}
    # Models sometimes leave the marker out.
    self.openings = [CALL, *(f"<function={name}>" for name in self._schemas)] if tools else []

  def find(self, text: str) -> Iterator[Found]:
    passed = 0
    for match in re.finditer("|".join(map(re.escape, self.openings)) or "(?!)", text):
      if match.start() >= passed and (reading := self._read(text, match.start())):
        passed = reading.end
        if reading.call:
          yield Found(reading.call, match.start(), reading.end)

  def _read(self, text: str, start: int) -> _Reading | None:
    strict = self._by_the_grammar(text, start)
    other = self._repaired(text, start) or _in_json(text, start)
    if strict and not (other and other.end == strict.end and other.violations < strict.violations):
      return strict
    return other

  def _schema_of(self, function: str) -> Parameters:
    return self._schemas.get(function) or Parameters(None)

  def _by_the_grammar(self, text: str, start: int) -> _Reading | None:
    opening = re.compile(rf"{CALL}\n<function=(.*)>\n(?=<parameter=.*>\n|{_END})")
    if not (head := opening.match(text, start)):
      return None
    if text.startswith(_END, head.end()):
      return self._reading(head[1], [], head.end() + len(_END))
    if not (tail := _last_value_end(text, head.end(), opening)):
      return None
    body = text[head.end() : tail.start()]
    # The reply may have been cut off in a string, after a call that the string quotes.
    is_in_a_quote = len(opening.findall(body)) > len(_ALL_ENDS.findall(body))
    arguments = _arguments(body, self._schema_of(head[1]))
    if arguments is None or (is_in_a_quote and not _NO_PROSE.match(text, tail.end())):
      return _Reading(None, tail.end(), 1)
    return self._reading(head[1], arguments, tail.end())

  def _repaired(self, text: str, start: int) -> _Reading | None:
    """Tags may share lines, and one closing tag may be missing. So no value may hold a tag."""
    if not (head := _LOOSE_FUNCTION.match(text, start)):
      return None
    arguments = []
    at = head.end()
    while (match := _LOOSE_PARAMETER.match(text, at)) and not _ANY_TAG.search(match[2]):
      arguments.append((match[1], match[2]))
      at = match.end()
    if not (tail := _LOOSE_END.match(text, at)) or len(dict(arguments)) < len(arguments):
      return None
    lacks_both_markers = not text.startswith(CALL, start) and not tail[0].endswith(END_CALL)
    return None if lacks_both_markers else self._reading(head[1], arguments, tail.end())

  def _reading(self, function: str, texts: list[tuple[str, str]], end: int) -> _Reading:
    schema = self._schema_of(function)
    values = {_spelt(name): schema.value(_spelt(name), _spelt(text)) for name, text in texts}
    call = ToolCall(_spelt(function), {name: value for name, (value, _) in values.items()})
    misfits = sum(not fits for _, fits in values.values())
    return _Reading(call, end, misfits + len(schema.required - values.keys()))


def _last_value_end(text: str, start: int, opening: re.Pattern[str]) -> re.Match[str] | None:
  """Ends may lie in a string: that of a call which it quotes, or one that another end follows."""
  ends = list(_ALL_ENDS.finditer(text, start))
  quoted = 0  # calls that have begun in the strings, and have not ended
  doubtful = None
  for end, following in itertools.zip_longest(ends, ends[1:]):
    quoted += len(opening.findall(text, start, end.end()))
    start = end.end()
    if following is None or opening.search(text, start, following.end()):
      if not quoted:
        return end
      doubtful = doubtful or end
    quoted = max(quoted - 1, 0)
  return doubtful


def _arguments(body: str, schema: Parameters) -> list[tuple[str, str]] | None:
  """The names and texts in a `body` that lacks its last closing tag. None if it is ambiguous."""
  body = _END_PARAMETER + body
  declared = schema.names
  opening, *later = _BORDER.finditer(body + "\n")
  borders = [opening, *(x for x in later if x[2] in declared or not re.search("[<>]", x[2]))]
  ends = [*(border.start() for border in borders), len(body)]
  count = len(borders)
  required = schema.required

  def text_between(first: int, stop: int) -> str:
    """Models write an empty one with no line for it."""
    return body[borders[first].end(1) : ends[stop]]

  @functools.cache
  def faults_of(first: int, stop: int) -> tuple[int, int]:
    text = text_between(first, stop)
    name = _spelt(borders[first][2])
    # A value of the wrong type is the model's slip, and no sign that it lies in a string.
    is_wrong = not schema.value(name, _spelt(text))[1] if stop > first + 1 else schema.forbids(name)
    return is_wrong, _unpaired_tags(text)

  def faults(chosen: Sequence[int]) -> tuple[int, ...]:
    """Of the reading in which arguments begin at these borders, with the gravest first."""
    names = {borders[i][2] for i in chosen}
    spans = itertools.pairwise((*chosen, count))
    misfits, unpaired = map(sum, zip(*(faults_of(*span) for span in spans), strict=True))
    violations = misfits + len(required - names)
    return len(chosen) - len(names), violations, unpaired, len(names - declared), -len(names)

  between_pairs = [0]
  for i in range(1, count):
    if not _unpaired_tags(text_between(between_pairs[-1], i)):
      between_pairs.append(i)
  readings = [tuple(between_pairs)]
  if any(faults(between_pairs)[:3]) and count <= _MOST_DOUBTFUL_BORDERS:
    choices = (itertools.combinations(range(1, count), size) for size in range(count))
    readings = [(0, *chosen) for chosen in itertools.chain(*choices)]
  best, *others = sorted(readings, key=faults)
  has_repeats = faults(best)[0]
  if has_repeats or (others and faults(others[0]) == faults(best)):
    return None
  return [(borders[i][2], text_between(i, stop)) for i, stop in itertools.pairwise((*best, count))]


def _unpaired_tags(text: str) -> int:
  still_open = 0
  stray = 0
  for tag in _TAG_LINE.finditer(text):
    still_open += -1 if tag[1] else 1
    stray += still_open < 0
    still_open = max(still_open, 0)
  return still_open + stray


def _in_json(text: str, start: int) -> _Reading | None:
  """As other templates ask for."""
  if head := re.compile(rf"{CALL}\s*(?=\{{)").match(text, start):
    with contextlib.suppress(ValueError, RecursionError):
      _, stop = json.JSONDecoder(strict=False).raw_decode(text, head.end())
      call = as_json(json.loads(_spelt(text[head.end() : stop]), strict=False))
      name = call.pop("name", None)
      arguments = call.pop("arguments" if "arguments" in call else "parameters", {})
      arguments = strict_json(arguments) if isinstance(arguments, str) else arguments
      tail = re.compile(rf"\s*(?:{END_CALL}|\Z)").match(text, stop)
      if tail and isinstance(name, str) and isinstance(arguments, dict) and not call:
        return _Reading(ToolCall(name, arguments), tail.end())
  return None


def _spelt(text: str) -> str:
  return text.replace(TOKEN, "")
