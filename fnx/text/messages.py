"""Checking a chat's messages, before a template sees them."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fnx.errors import FnxError
from fnx.text.media import IMAGE_PART

Message = dict[str, Any]

ROLES = "system", "user", "assistant", "tool"
REASONING = "reasoning_content", "thinking", "reasoning"  # clients use all three
_LABELS = "role", "type", "name", "id", "tool_call_id"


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


def checked_messages(messages: Any, read: Collection[str]) -> list[Message]:
  """Fields that are None are left out, and reasoning gets each of the names that templates read.

  `read` holds the keys that the template knows.
  """
  if not is_list_of_dicts(messages := plain(messages)):
    raise FnxError("messages must be a list of dicts, each with a role")
  checked = []
  for number, given in enumerate(messages):
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str):
      raise FnxError(f"message {number} has no role")
    if not (message.get("content") or message.get("tool_calls")):
      structured = [key for key, x in message.items() if key in read and not isinstance(x, str)]
      _refuse_unread(message, f"message {number} has no content", (*structured, *REASONING))
    content = message.get("content")
    for part in content if isinstance(content, list) else [content]:
      if isinstance(part, dict) and part != IMAGE_PART and not part.get("text"):
        _refuse_unread(part, f"a part of message {number} has no text", ())
    if thoughts := [message[name] for name in REASONING if name in message]:
      thought = next(filter(None, thoughts), thoughts[0])
      message = {"thinking": thought, **message, "reasoning_content": thought}
    checked.append(message)
  return checked


def is_list_of_dicts(value: Any) -> bool:
  return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _refuse_unread(fields: dict[str, Any], fault: str, read: Collection[str]) -> None:
  for key, value in fields.items():
    if value and isinstance(value, str | list | dict) and key not in (*_LABELS, *read):
      raise FnxError(f"{fault}, and the chat template would drop what it has under {key!r:.40}")
