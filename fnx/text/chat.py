"""Rendering the checkpoint's own chat template, in the dialect that transformers defines."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from fnx.errors import FnxError, one_line
from fnx.text.settings import chat_templates, named_tokens


def render_chat(
  files: Mapping[str, bytes], messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
) -> str:
  if not (template := chat_templates(files).get("default")):
    raise FnxError("this checkpoint has no chat template; give it a plain prompt")
  # Sandboxed, because a template is code that came with a download.
  environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
  )
  environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
  environment.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime)
  variables = {
    **named_tokens(files),
    "add_generation_prompt": True,
    **options,
    "messages": messages,
  }
  try:
    return environment.from_string(template).render(variables)
  except Exception as error:  # a template can raise whatever its expressions do
    raise FnxError(f"the chat template failed: {one_line(error)}") from error


def _refuse(message: str) -> NoReturn:
  raise jinja2.TemplateError(message)
