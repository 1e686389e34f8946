"""Talk to the model in the terminal."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Any

from absl import flags

import fnx
from fnx.cli import decoding, inputs
from fnx.engine import Settings, Validator
from fnx.errors import FnxError
from fnx.images.prompts import Encoded
from fnx.text.replies import ReplyParser
from fnx.text.turns import Turns

_GREETING = "Ctrl-C stops a reply, /reset forgets the conversation, and /quit or Ctrl-D leaves."


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_engine_flags(values)
  inputs.define_chunk_flag(values)
  inputs.define_context_flag(values)
  decoding.define_speed_flags(values)
  decoding.define_request_flags(values, max_tokens=4096)
  flags.DEFINE_string("system", None, "A system message to begin with.", values)


def run(values: flags.FlagValues) -> None:
  settings = decoding.request_settings(values)
  options = decoding.template_options(values)
  opening = [] if values.system is None else [{"role": "system", "content": values.system}]
  checkpoint = inputs.open_for_a_run(values, decoding.needs_head(values))
  validator = Validator(checkpoint)
  # A bad template or flag is refused before loading.
  validator.encode([*opening, {"role": "user", "content": "a"}], template_options=options)
  validator.completed(Settings(**settings))
  context = inputs.context(values, checkpoint)
  engine = inputs.load_engine(values, checkpoint, context, **decoding.prefix_settings(values))
  assert validator.turns

  messages: list[dict[str, Any]] = list(opening)
  print(_GREETING, file=sys.stderr)
  for line in _lines():
    if line.strip() == "/reset":
      messages = list(opening)
      continue
    asked = [*messages, {"role": "user", "content": line}]
    try:
      prompt = validator.encode(asked, template_options=options)
      if len(prompt) >= context:
        raise FnxError(f"the conversation is past --context={context}; /reset starts a new one")
      most = {"max_tokens": min(values.max_tokens, context - len(prompt))}
      chosen = settings | most | decoding.batch_settings(values)
      messages = [*asked, _reply(engine, validator.turns, prompt, chosen)]
    except FnxError as error:
      print(f"fnx: {error}", file=sys.stderr)


def _lines() -> Iterator[str]:
  is_typed = sys.stdin.isatty()
  if is_typed:
    with contextlib.suppress(ImportError):
      import readline  # noqa: F401 (it gives `input` editing and a history)
  with contextlib.suppress(EOFError):
    while (line := input("> " if is_typed else "").strip("\ufeff\r")).strip() != "/quit":
      if line.strip():
        yield line


def _reply(
  engine: fnx.Engine, turns: Turns, prompt: Encoded, settings: dict[str, Any]
) -> dict[str, str]:
  """The thinking goes to standard error, and the answer to standard output."""
  assert engine.tokenizer
  parser = ReplyParser(engine.tokenizer, turns.is_thinking(prompt.tokens))
  reasoning = content = ""
  before = signal.signal(signal.SIGINT, signal.default_int_handler)
  try:
    with contextlib.suppress(KeyboardInterrupt):
      for delta in engine.stream(prompt, **settings):
        parts = parser.feed(delta.tokens, delta.pieces, is_last=bool(delta.result))
        gap = "\n\n" if parts.content and not content and (reasoning or parts.reasoning) else ""
        reasoning += parts.reasoning
        content += parts.content
        print(parts.reasoning + gap, end="", file=sys.stderr, flush=True)
        print(parts.content, end="", flush=True)
  finally:
    signal.signal(signal.SIGINT, before)
    print(flush=True)
  thoughts = {"reasoning_content": reasoning} if reasoning else {}
  return {"role": "assistant", "content": content, **thoughts}
