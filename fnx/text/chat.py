"""Rendering the checkpoint's own chat template, in the dialect that transformers defines."""

import dataclasses
import datetime
import functools
import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox
import numpy as np

from fnx.errors import FnxError, one_line
from fnx.text.settings import chat_templates, named_tokens

Message = dict[str, Any]

_REASONING = ("reasoning_content", "thinking", "reasoning")  # clients use all three
_MOST_CHARACTERS = 2**26
# Options of `apply_chat_template` that shape its result, with the values that give plain ids.
_RESULT_OPTIONS = {
  "tokenize": True,
  "padding": False,
  "truncation": False,
  "max_length": None,
  "return_tensors": None,
  "return_dict": False,
  "return_assistant_tokens_mask": False,
  "tokenizer_kwargs": None,
}


class _GenerationMarks(jinja2.ext.Extension):
  """`{% generation %}` marks what a trainer learns from, and changes no text."""

  tags = {"generation"}

  def parse(self, parser: Any) -> jinja2.nodes.Node:
    line = next(parser.stream).lineno
    body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
    return jinja2.nodes.Scope(body, lineno=line)


class ChatTemplate:
  """One of a checkpoint's templates, and the options for one rendering."""

  def __init__(self, files: Mapping[str, bytes], options: Mapping[str, Any]) -> None:
    self._options = options = dict(options)
    for name, usual in _RESULT_OPTIONS.items():
      if options.pop(name, usual) != usual:
        raise FnxError(f"a chat always becomes one list of ids, so {name} must be {usual}")
    self._source = _chosen(chat_templates(files), options.pop("chat_template", None), options)
    self._continued = options.pop("continue_final_message", False)
    self._opens_a_turn = options.pop("add_generation_prompt", not self._continued)
    if self._continued and self._opens_a_turn:
      raise FnxError("continue_final_message leaves a turn open, so add_generation_prompt cannot")
    for name in ("tools", "documents"):
      if not _is_list_of_dicts(options.get(name) or []):
        raise FnxError(f"{name} must be a list of dicts")
    self._named_tokens = named_tokens(files, "special_tokens_map.json") | named_tokens(files)

  @property
  def unread_options(self) -> list[str]:
    _, variables = _compiled(self._source)
    return [name for name, x in self._options.items() if name not in variables and x is not None]

  def render(self, messages: Sequence[Message]) -> str:
    if not self._continued:
      return self._rendered(messages)
    if not messages:
      raise FnxError("continue_final_message needs a message")
    field = self._continued if isinstance(self._continued, str) else "content"
    end = f"{uuid.uuid4().hex} "
    text = self._rendered([*messages[:-1], _with_end(messages[-1], field, end)])
    before, found, after = text.rpartition(end.strip())
    if not found:
      raise FnxError(f"continue_final_message is set, but the template leaves that {field} out")
    return before if after.startswith(" ") else before.rstrip()  # the template trims, or not

  def _rendered(self, messages: Sequence[Message]) -> str:
    template, _ = _compiled(self._source)
    variables = {"tools": None, "documents": None, **self._named_tokens, **self._options}
    variables.update(messages=messages, add_generation_prompt=self._opens_a_turn)
    parts = []
    length = 0
    try:
      for part in template.generate(variables):
        parts.append(part)
        if (length := length + len(part)) > _MOST_CHARACTERS:
          raise jinja2.TemplateError(f"it wrote over {_MOST_CHARACTERS} characters")
    except Exception as error:  # a template can raise whatever its expressions do
      raise FnxError(f"the chat template failed: {one_line(error)}") from error
    return "".join(parts)


def plain(value: Any) -> Any:
  """As JSON's own types, so that a template cannot call into an object."""
  if isinstance(value, np.generic):
    value = value.item()
  if value is None or isinstance(value, str | int | float):
    return value
  if dataclasses.is_dataclass(value) and not isinstance(value, type):
    return plain(dataclasses.asdict(value))
  if hasattr(value, "model_dump"):  # such as a message that the openai client returned
    return plain(value.model_dump())
  if isinstance(value, Mapping):
    return {plain(key): plain(item) for key, item in value.items()}
  if isinstance(value, list | tuple):
    return [plain(item) for item in value]
  raise FnxError(f"a chat holds only what JSON can, not a {type(value).__name__}")


def checked_messages(messages: Any) -> list[Message]:
  """Fields that are None are left out, and reasoning gets each of the names that templates read."""
  if not _is_list_of_dicts(messages := plain(messages)):
    raise FnxError("messages must be a list of dicts, each with a role")
  checked = []
  for number, given in enumerate(messages):
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str):
      raise FnxError(f"message {number} has no role")
    if thoughts := [message[name] for name in _REASONING if name in message]:
      message = {"thinking": thoughts[0], **message, "reasoning_content": thoughts[0]}
    checked.append(message)
  return checked


def _is_list_of_dicts(value: Any) -> bool:
  return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _chosen(templates: Mapping[str, str], given: Any, options: Mapping[str, Any]) -> str:
  if given is not None:
    return templates.get(str(given), str(given))
  if options.get("tools") is not None and "tool_use" in templates:
    return templates["tool_use"]
  if "default" not in templates:
    raise FnxError("this checkpoint has no chat template; give it a plain prompt")
  return templates["default"]


def _with_end(message: Message, field: str, end: str) -> Message:
  value = message.get(field)
  if isinstance(value, str):
    same = [x for x in _REASONING if message.get(x) == value] if field in _REASONING else [field]
    return message | dict.fromkeys(same, value + end)
  parts = list(value) if isinstance(value, list) else []
  for i in reversed(range(len(parts))):
    if isinstance(parts[i], dict) and isinstance(parts[i].get("text"), str):
      parts[i] = parts[i] | {"text": parts[i]["text"] + end}
      return message | {field: parts}
  raise FnxError(f"continue_final_message is set, but the last message has no text in {field}")


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> tuple[jinja2.Template, set[str]]:
  """With the names of the variables that it reads."""
  # Sandboxed, because a template is code that came with a download.
  environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarks, jinja2.ext.loopcontrols]
  )
  environment.filters["tojson"] = _to_json
  environment.globals.update(raise_exception=_refuse, strftime_now=_now)
  try:
    parsed = environment.parse(source)
    return environment.from_string(source), jinja2.meta.find_undeclared_variables(parsed)
  except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
    raise FnxError(f"the chat template failed: {one_line(error)}") from error


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
  """Jinja's own sorts keys and escapes HTML."""
  return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _now(format_: str) -> str:
  return datetime.datetime.now().strftime(format_)


def _refuse(message: str) -> NoReturn:
  raise jinja2.TemplateError(message)
