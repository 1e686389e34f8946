"""Rendering the checkpoint's own chat template, in the dialect that transformers defines."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from fnx.errors import FnxError, one_line, parse_json_object


def render_chat(
  files: Mapping[str, bytes], messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
) -> str:
  settings = parse_json_object(files.get("tokenizer_config.json", b"{}"), "tokenizer_config.json")
  named_tokens = {
    name: value.get("content") if isinstance(value, dict) else value
    for name, value in settings.items()
    if name.endswith("_token") and isinstance(value, str | dict)
  }
  # Sandboxed, because a template is code that came with a download.
  environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
  )
  environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
  environment.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime)
  variables = {**named_tokens, "add_generation_prompt": True, **options, "messages": messages}
  try:
    return environment.from_string(_template(files, settings)).render(variables)
  except (jinja2.TemplateError, UnicodeDecodeError, TypeError) as error:
    raise FnxError(f"the chat template failed: {one_line(error)}") from error


def _template(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> str:
  if "chat_template.jinja" in files:
    return files["chat_template.jinja"].decode("utf-8-sig")
  legacy = parse_json_object(files.get("chat_template.json", b"{}"), "chat_template.json")
  template = legacy.get("chat_template") or settings.get("chat_template")
  if isinstance(template, list):
    template = {entry["name"]: entry["template"] for entry in template}.get("default")
  if not template:
    raise FnxError("this checkpoint has no chat template; give it a plain prompt")
  return template


def _refuse(message: str) -> NoReturn:
  raise jinja2.TemplateError(message)
