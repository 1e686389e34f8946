"""What the files beside `tokenizer.json` say: the named tokens and the chat templates."""

from collections.abc import Mapping
from typing import Any

from fnx.errors import FnxError
from fnx.validation.json_files import Fields, parse_object, read_json, typed

_CONFIG = "tokenizer_config.json"


class _Token(Fields):
  content: str


class _NamedTemplate(Fields):
  name: str
  template: str


class _Templates(Fields):
  chat_template: str | list[_NamedTemplate] | None = None


def named_tokens(files: Mapping[str, bytes], name: str = _CONFIG) -> dict[str, str]:
  """Their spellings, by names such as `eos_token`."""
  stored: dict[str, Any] = parse_object(files.get(name, b"{}"), name)
  names = [key for key in stored if key.endswith("_token") and not key.startswith("add_")]
  kind = dict[str, str | _Token | bool | None]
  tokens = typed(kind, {key: stored[key] for key in names}, name)
  spellings = {key: x.content if isinstance(x, _Token) else x for key, x in tokens.items()}
  return {key: spelling for key, spelling in spellings.items() if isinstance(spelling, str)}


def chat_templates(files: Mapping[str, bytes]) -> dict[str, str]:
  """By name. The usual one is called "default"."""
  if "chat_template.jinja" in files:
    try:
      return {"default": files["chat_template.jinja"].decode("utf-8-sig")}
    except UnicodeDecodeError as error:
      raise FnxError(f"chat_template.jinja is not UTF-8 text (byte {error.start})") from error
  for name in ("chat_template.json", _CONFIG):
    if stored := read_json(_Templates, files.get(name, b"{}"), name).chat_template:
      if isinstance(stored, str):
        return {"default": stored}
      return {each.name: each.template for each in stored}
  return {}
