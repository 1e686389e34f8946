"""A JSON Lines file of requests, run as one batch. A bad line spoils no other."""

import collections
import dataclasses
import inspect
import json
import sys
from typing import Any, NamedTuple

from tqdm import tqdm

from fnx.cli.streaming import as_json
from fnx.engine import Batch, Ticket
from fnx.engine.validation import Validator
from fnx.errors import FnxError
from fnx.storage.paths import read_input
from fnx.validation.arguments import check_call
from fnx.validation.json_files import parse_object

_PROMPTS = {"prompt": (str, list), "tokens": list, "messages": list}
_SETTINGS = set(inspect.signature(Batch.submit).parameters) - {"self", "on_tokens"}


class Line(NamedTuple):
  number: int
  content: bytes


@dataclasses.dataclass
class Request:
  label: dict[str, Any]  # the line's number, and its id if it has one
  arguments: dict[str, Any] = dataclasses.field(default_factory=dict)  # of `Batch.submit`
  positions: int = 1
  error: FnxError | None = None


def read(path: str) -> list[Line]:
  numbered = enumerate(read_input(path).removeprefix(b"\xef\xbb\xbf").splitlines(), 1)
  if not (lines := [Line(number, content) for number, content in numbered if content.strip()]):
    raise FnxError(f"{path} holds no request")
  return lines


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
    request.positions = validator.settings(**request.arguments).positions
  except FnxError as error:
    request.error = error
  return request


def _take_prompt(fields: dict[str, Any]) -> Any:
  if len(names := fields.keys() & _PROMPTS.keys()) != 1:
    raise FnxError("a request needs one of prompt, tokens and messages")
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
