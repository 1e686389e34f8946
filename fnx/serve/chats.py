"""From a chat as OpenAI's clients send it to what the checkpoint's template knows."""

import contextlib
from collections.abc import Mapping
from typing import Any

from fnx.errors import FnxError
from fnx.serve.bodies import EFFORTS, Chat, Refusal, check_counts
from fnx.text.chat import ChatTemplate
from fnx.text.messages import Message
from fnx.text.schemas import strict_json

_ROLES = {"developer": "system", "function": "tool"}
_QUESTION = {"role": "user", "content": "a"}
_OF_THE_TEMPLATE = (
  "reasoning_effort",
  "enable_thinking",
  "documents",
  "add_generation_prompt",
  "continue_final_message",
)


class Dialect:
  """What a template knows is found by trying it."""

  def __init__(self, files: Mapping[str, bytes]) -> None:
    self._files = files

  def messages(self, given: list[Message], options: Mapping[str, Any]) -> list[Message]:
    messages = list(map(_with_todays_fields, given))
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    arguments = [x for call in calls if isinstance(x := call["function"].get("arguments"), str)]
    check_counts([text.encode(errors="replace") for text in arguments], is_chat=True)
    for call in calls:
      call["function"] = _parsed(call["function"])
    if not any(each["role"] == "system" for each in messages[1:]):
      return messages
    if self._keeps_a_late_system_message(options):
      return messages
    systems = [each.get("content") for each in messages if each["role"] == "system"]
    contents = [_as_parts(content) for content in systems if content]
    if any(part["type"] != "text" for parts in contents for part in parts):
      raise Refusal("a system message may hold only text", "messages")
    texts = ("".join(part["text"] for part in parts) for parts in contents)
    merged = {"role": "system", "content": "\n\n".join(texts)}
    return [merged, *(each for each in messages if each["role"] != "system")]

  def options(self, body: Chat, raw: Mapping[str, Any]) -> dict[str, Any]:
    for name in ("chat_template", "sanitize_control_tokens", "messages", "self"):
      if name in body.chat_template_kwargs:
        raise Refusal(f"a client may not set {name}", f"chat_template_kwargs.{name}")
    options = body.chat_template_kwargs | {x: raw[x] for x in _OF_THE_TEMPLATE if x in raw}
    if body.tools and body.tool_choice != "none":
      options["tools"] = raw["tools"]
    if options.get("reasoning_effort") in EFFORTS:
      options = self._effort(options.pop("reasoning_effort"), options) | options
    for name in ChatTemplate(self._files, options).unread_options:
      raise Refusal(f"{name}: this model's chat template does not read it", name)
    return options

  def _effort(self, wanted: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The nearest that the template takes. Between two, the one further from the middle."""
    template = self._template(options)
    has_a_switch = template.reads("enable_thinking")
    if wanted == "none" and (has_a_switch or not template.reads("reasoning_effort")):
      return {"enable_thinking": False}
    if has_a_switch and not template.reads("reasoning_effort"):
      return {"enable_thinking": True}
    known = [x for x in EFFORTS if self._template(options, reasoning_effort=x).accepts([_QUESTION])]

    def distance(effort: str) -> tuple[int, int]:
      rank = EFFORTS.index(effort)
      return abs(rank - EFFORTS.index(wanted)), -abs(rank - EFFORTS.index("medium"))

    return {"reasoning_effort": min(known, key=distance, default=wanted)}

  def _keeps_a_late_system_message(self, options: Mapping[str, Any]) -> bool:
    with contextlib.suppress(FnxError):
      late = {"role": "system", "content": "Late."}
      return late["content"] in self._template(options).render([_QUESTION, late, _QUESTION])
    return False

  def _template(self, options: Mapping[str, Any], **trial: Any) -> ChatTemplate:
    """A checkpoint may have another for chats with tools."""
    return ChatTemplate(self._files, trial | ({"tools": []} if "tools" in options else {}))


def _with_todays_fields(given: Message) -> Message:
  message: Message = given | {"role": _ROLES.get(given["role"], given["role"])}
  calls: list[Any] = list(message.get("tool_calls") or ())
  if function := message.pop("function_call", None):
    calls.append({"type": "function", "function": function})
  if calls:
    message["tool_calls"] = calls
  return message


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
  """The API has a call's arguments as a string of JSON, and templates want them as a dict."""
  if not isinstance(text := function.get("arguments") or {}, str):
    return function | {"arguments": text}
  with contextlib.suppress(ValueError, RecursionError):
    if isinstance(arguments := strict_json(text), dict | None):
      return function | {"arguments": arguments or {}}
  # It was cut off, or never right. The model should see what it is being corrected for.
  return function | {"arguments": {"arguments": text} if text.strip() else {}}


def _as_parts(content: Any) -> list[Any]:
  return [{"type": "text", "text": content}] if isinstance(content, str) else content
