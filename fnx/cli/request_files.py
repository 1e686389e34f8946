"""Requests in JSON Lines or a JSON array, run as one batch. A bad line spoils no other."""

import collections
import contextlib
import dataclasses
import inspect
import io
import json
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from tqdm import tqdm

from fnx.cli.streaming import as_json
from fnx.engine import Batch, Settings, Ticket, Validator
from fnx.errors import FnxError, one_line
from fnx.storage.paths import read_input
from fnx.validation.arguments import check_call
from fnx.validation.json_files import parse_object

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their marks
_BEGINS_A_DOCUMENT = re.compile(r"\s*(\[\s*\{|\{ *\n)")
_PROMPTS = {"prompt": (str, list), "tokens": list, "messages": list}
_SETTINGS = {*inspect.signature(Settings).parameters, "chat", "template_options", "images"}


class Line(NamedTuple):
  number: int  # or its place in an array
  content: str


@dataclasses.dataclass
class Request:
  label: dict[str, Any]  # the line's number, and its id if it has one
  arguments: dict[str, Any] = dataclasses.field(default_factory=dict)  # of `Batch.submit`
  positions: int = 1
  error: FnxError | None = None


def read(path: str) -> list[Line]:
  data = read_input(path)
  try:
    # A byte that is not UTF-8 is kept, to be refused with its own line.
    file = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape")
    text = file.read()
  except UnicodeDecodeError as error:
    raise FnxError(f"{path} is not UTF-8 text (byte {error.start})") from error
  try:
    lines = list(_objects(text))
  except (ValueError, RecursionError) as error:
    lines = [Line(*each) for each in enumerate(text.split("\n"), 1) if each[1].strip()]
    if _BEGINS_A_DOCUMENT.match(text) or not any(_is_an_object(line.content) for line in lines):
      cause = one_line(error)
      raise FnxError(f"{path} is neither JSON Lines nor a JSON array: {cause}") from error
  if not lines:
    raise FnxError(f"{path} holds no request")
  return lines


def _objects(text: str) -> Iterator[Line]:
  """Those of an array, or a row of them that may each take several lines."""
  at = 0
  number = 1
  while match := _NOT_SPACE.search(text, at):
    value, end = json.JSONDecoder().raw_decode(text, match.start())
    if isinstance(value, list) and not at and not _NOT_SPACE.search(text, end):
      yield from (Line(i, json.dumps(item)) for i, item in enumerate(value, 1))
      return
    yield Line(number + text.count("\n", at, match.start()), text[match.start() : end])
    number += text.count("\n", at, end)
    at = end


def _is_an_object(text: str) -> bool:
  with contextlib.suppress(FnxError):
    return isinstance(parse_object(text, ""), dict)
  return False


def checked(
  validator: Validator,
  line: Line,
  defaults: dict[str, Any],
  chat: bool,
  template_options: dict[str, Any],
) -> Request:
  """The flags are the defaults of each line's fields."""
  request = Request({"line": line.number})
  try:
    if re.search("[\udc80-\udcff]", line.content):
      raise FnxError("it is not UTF-8 text")
    fields = {name: x for name, x in parse_object(line.content, "it").items() if x is not None}
    if "id" in fields:
      request.label["id"] = fields.pop("id")
    prompt = _take_prompt(fields)
    if unknown := fields.keys() - _SETTINGS:
      raise FnxError(f"there is no setting named {min(unknown)}")
    check_call(Batch.submit, None, prompt, **fields)
    is_chat = fields.pop("chat", chat and isinstance(prompt, str))
    has_messages = is_chat or any(isinstance(item, dict) for item in prompt[:1])
    options = (template_options if has_messages else {}) | fields.pop("template_options", {})
    images = fields.pop("images", None)
    encoded = validator.encode(prompt, chat=is_chat, template_options=options, images=images)
    request.arguments = {**defaults, **fields, "prompt": encoded}
    request.positions = validator.positions(encoded, Settings(**defaults | fields))
  except FnxError as error:
    request.error = error
  return request


def _take_prompt(fields: dict[str, Any]) -> Any:
  if len(names := fields.keys() & _PROMPTS.keys()) != 1:
    given = ", ".join(fields)[:80] or "nothing"
    raise FnxError(f"a request needs one of prompt, tokens and messages, and this has {given}")
  (name,) = names
  if not isinstance(prompt := fields.pop(name), _PROMPTS[name]):  # type: ignore[arg-type]
    raise FnxError(f"{name} must be {'text' if name == 'prompt' else 'a list'}")
  return prompt


def run(batch: Batch, requests: list[Request]) -> int:
  """Prints a line for each, in order, as soon as it can. Returns how many failed."""
  pending: collections.deque[tuple[Request, Ticket | None]] = collections.deque(
    (each, None if each.error else batch.submit(**each.arguments)) for each in requests
  )
  with tqdm(desc="requests", total=len(requests), unit="request") as bar:
    while pending:
      request, ticket = pending.popleft()
      try:
        fields = as_json(ticket.result()) if ticket else {}
      except FnxError as error:
        request.error = error
      if request.error:
        fields = {"error": str(request.error)}
        bar.write(f"line {request.label['line']}: {request.error}", file=sys.stderr)
      bar.write(json.dumps(request.label | fields), file=sys.stdout)
      sys.stdout.flush()
      bar.update()
  return sum(request.error is not None for request in requests)
