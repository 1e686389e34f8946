"""From a request's body to checked settings. It takes a while, so it is off the batch's thread."""

import dataclasses
import logging
from typing import Any

from fnx.engine import Engine, Settings
from fnx.images.prompts import Encoded
from fnx.serve import bodies
from fnx.serve.bodies import Chat, Common, Completion, Refusal
from fnx.serve.chats import Dialect
from fnx.serve.choices import ChatChoice, Choice, TextChoice
from fnx.serve.options import Options
from fnx.text.replies import ReplyParser

_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclasses.dataclass(frozen=True)
class Prepared:
  body: Common
  submissions: list[tuple[Encoded, Settings]]
  choices: list[Choice]

  @property
  def prompt_bytes(self) -> int:
    prompts = [prompt for prompt, _ in self.submissions[:: self.body.n]]
    pixels = sum(placed.image.pixels.nbytes for prompt in prompts for placed in prompt.images)
    return pixels + sum(prompt.tokens.nbytes for prompt in prompts)


class Preparer:
  def __init__(self, engine: Engine, options: Options) -> None:
    self._options = options
    _ = engine.validator.turns, engine.validator.defaults  # the copy shares these
    self._validator = engine.validator.within(options.context, options.most_pixels)
    self._dialect = Dialect(engine.weights.files)
    self._has_warned_of_a_name = False

  def completion(self, data: bytearray) -> Prepared:
    body, _ = bodies.parse(Completion, data)
    if body.max_tokens == 0 and not body.echo:
      raise Refusal("max_tokens may be 0 only with echo", "max_tokens")
    given = body.prompts()
    self._check_count(len(given) * body.n)
    most = _COMPLETION_TOKENS if body.max_tokens is None else max(body.max_tokens, 1)
    echo = body.echo and body.logprobs is not None
    shared = self._settings(body, max_tokens=most, logprobs=body.logprobs, echo=echo)
    # Those that are empty or long are likely to be refused, so they go first.
    order = sorted(range(len(given)), key=lambda i: (bool(given[i]), -len(given[i])))
    encoded = {i: self._validator.encode(given[i]) for i in order}
    prompts = [encoded[i] for i in range(len(given))]
    body = body.model_copy(update={"prompt": ""})
    prepared = Prepared(body, self._submissions(body, shared, prompts), [])
    tokenizer = self._validator.tokenizer
    for index, (prompt, settings) in enumerate(prepared.submissions):
      text = given[index // body.n]
      spelt = text if body.echo and isinstance(text, str) else None
      prepared.choices.append(
        TextChoice(index, settings.seed, body, tokenizer, prompt.tokens, spelt)
      )
    return prepared

  def chat(self, data: bytearray) -> Prepared:
    body, raw = bodies.parse(Chat, data)
    self._check_count(body.n)
    if body.top_logprobs and not body.logprobs:
      raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
    limits = body.max_completion_tokens, body.max_tokens, self._options.max_tokens
    most = next(limit for limit in limits if limit is not None)
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    shared = self._settings(body, max_tokens=most, logprobs=logprobs)
    options = self._dialect.options(body, raw)
    messages = self._dialect.messages(raw["messages"], options)
    prompt = self._validator.encode(messages, template_options=options)
    tokenizer = self._validator.tokenizer
    assert tokenizer and self._validator.turns
    is_thinking = self._validator.turns.is_thinking(prompt.tokens)
    body = body.model_copy(update={"messages": []})
    tools = raw["tools"] if body.tools and body.tool_choice != "none" else ()
    prepared = Prepared(body, self._submissions(body, shared, [prompt]), [])
    for index, (_, settings) in enumerate(prepared.submissions):
      parser = ReplyParser(tokenizer, is_thinking, tools)
      prepared.choices.append(ChatChoice(index, settings.seed, body, tokenizer, parser))
    return prepared

  def _check_count(self, count: int) -> None:
    if count > (most := self._options.most_requests):
      raise Refusal(f"it asks for {count} choices, but the queue holds only {most}", status=413)

  def _settings(self, body: Common, **own: Any) -> Settings:
    """What all the choices share. It is checked once, and before any prompt is encoded."""
    options = self._options
    if body.model not in (None, options.name) and not self._has_warned_of_a_name:
      self._has_warned_of_a_name = True
      log = logging.getLogger("fnx")
      log.warning("A client asked for the model %.80r; %s answers all.", body.model, options.name)
    given = body.settings(self._validator.defaults.stop_tokens) | own
    settings = Settings(depth=options.depth, cache_salt=body.cache_salt, **given)
    return self._validator.completed(settings)

  def _submissions(
    self, body: Common, shared: Settings, prompts: list[Encoded]
  ) -> list[tuple[Encoded, Settings]]:
    def of(prompt: Encoded, seed: int) -> Settings:
      room = self._options.context - len(prompt) + 1  # the last token is not fed
      return dataclasses.replace(shared, max_tokens=min(shared.max_tokens, room), seed=seed)

    return [(prompt, of(prompt, seed)) for prompt in prompts for seed in body.seeds()]
