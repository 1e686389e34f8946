"""Rendering the checkpoint's own chat template, in the dialect that transformers defines."""

import contextlib
import datetime
import functools
import itertools
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox

from fnx.errors import FnxError, one_line
from fnx.text import media
from fnx.text.messages import REASONING, Message, is_list_of_dicts
from fnx.text.settings import chat_templates, named_tokens

Guard = Callable[[Any], Any]

_MOST_CHARACTERS = 2**26
_MOST_PROBES = 4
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


class _Compiled(NamedTuple):
  template: jinja2.Template
  variables: set[str]  # those that it reads
  words: frozenset[str]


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
      if not is_list_of_dicts(options.get(name) or []):
        raise FnxError(f"{name} must be a list of dicts")
    self._named_tokens = named_tokens(files, "special_tokens_map.json") | named_tokens(files)

  def reads(self, option: str) -> bool:
    return option in _compiled(self._source).variables

  @property
  def words(self) -> frozenset[str]:
    """The keys that it looks up, and the words that it compares strings with."""
    return _compiled(self._source).words

  @property
  def unread_options(self) -> list[str]:
    """Those that ask for something. A template that never thinks has its thinking off."""
    asking = {name: x for name, x in self._options.items() if x not in (None, [], {})}
    if asking.get("enable_thinking") is False and "think>" not in self._source:
      del asking["enable_thinking"]
    return [name for name in asking if not self.reads(name)]

  def refuse_what_it_drops(self, messages: list[Message], has_images: bool) -> None:
    for name in self.unread_options:
      raise FnxError(f"this checkpoint's chat template does not read {name}")
    remains = {"an image": media.without_image_parts(messages)} if has_images else {}
    for role in {each["role"] for each in messages} - {"user", "assistant", *self.words}:
      remains[f"the role {role!r:.40}"] = [each for each in messages if each["role"] != role]
    for what, rest in itertools.islice(remains.items(), _MOST_PROBES):
      if self.accepts(rest) and self.render(rest) == self.render(messages):
        raise FnxError(f"the chat has {what}, but this checkpoint's chat template leaves it out")

  def accepts(self, messages: Sequence[Message]) -> bool:
    with contextlib.suppress(FnxError):
      self.render(messages)
      return True
    return False

  def render(self, messages: Sequence[Message], guard: Guard = lambda value: value) -> str:
    """`guard` is applied to the messages and to each option."""
    if not self._continued:
      return self._rendered(messages, guard)
    if not messages:
      raise FnxError("continue_final_message needs a message")
    field = self._continued if isinstance(self._continued, str) else "content"
    end = f"{uuid.uuid4().int} "
    text = self._rendered([*messages[:-1], _with_end(messages[-1], field, end)], guard)
    before, found, after = text.rpartition(end.strip())
    if not found:
      raise FnxError(f"continue_final_message is set, but the template leaves that {field} out")
    return before if after.startswith(" ") else before.rstrip()  # the template trims, or not

  def _rendered(self, messages: Sequence[Message], guard: Guard) -> str:
    template = _compiled(self._source).template
    options = {name: guard(value) for name, value in self._options.items()}
    variables = {"tools": None, "documents": None, **self._named_tokens, **options}
    variables.update(messages=guard(list(messages)), add_generation_prompt=self._opens_a_turn)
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
    same = [x for x in REASONING if message.get(x) == value] if field in REASONING else [field]
    return message | dict.fromkeys(same, value + end)
  parts = list(value) if isinstance(value, list) else []
  for i in reversed(range(len(parts))):
    if isinstance(parts[i], dict) and isinstance(parts[i].get("text"), str):
      parts[i] = parts[i] | {"text": parts[i]["text"] + end}
      return message | {field: parts}
  raise FnxError(f"continue_final_message is set, but the last message has no text in {field}")


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> _Compiled:
  # Sandboxed, because a template is code that came with a download.
  environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarks, jinja2.ext.loopcontrols]
  )
  environment.filters["tojson"] = _to_json
  environment.globals.update(raise_exception=_refuse, strftime_now=_now)
  try:
    parsed = environment.parse(source)
    words = [node.attr for node in parsed.find_all(jinja2.nodes.Getattr)]
    words += [str(node.value) for node in parsed.find_all(jinja2.nodes.Const)]
    variables = jinja2.meta.find_undeclared_variables(parsed)
    plain_words = frozenset(filter(str.isidentifier, words))
    return _Compiled(environment.from_string(source), variables, plain_words)
  except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
    raise FnxError(f"the chat template failed: {one_line(error)}") from error


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
  """Jinja's own sorts keys and escapes HTML."""
  return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _now(format_: str) -> str:
  return datetime.datetime.now().strftime(format_)


def _refuse(message: str) -> NoReturn:
  raise jinja2.TemplateError(message)
