"""Checking a request, and filling in the checkpoint's defaults."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fnx.engine.encoding import Encoder
from fnx.engine.settings import Completed, Settings
from fnx.errors import FnxError, check_integer, check_number
from fnx.images.prompts import Encoded
from fnx.speculative import USUAL_DEPTH, Cursor, Sampler
from fnx.speculative.sampler import LARGEST, Thinking
from fnx.text.streaming import ReplyText
from fnx.text.turns import Turns
from fnx.weights.defaults import Defaults, read_defaults

_MOST_TOP_LOGPROBS = 1024
_MOST_REPLIES = 4096
_MOST_STOP_CHARACTERS = 4096


class Validator(Encoder):
  """Checks requests for a `Checkpoint`, which need not be loaded, or for loaded weights."""

  @functools.cached_property
  def turns(self) -> Turns | None:
    return Turns(self.tokenizer) if self.tokenizer else None

  @functools.cached_property
  def defaults(self) -> Defaults:
    return read_defaults(self._config, self._files, self.tokenizer)

  def completed(self, settings: Settings) -> Completed:
    """With the checkpoint's defaults. Raises if the checkpoint cannot meet them."""
    if isinstance(settings, Completed):
      return settings
    if settings.logprobs is not None:
      self.check_top("logprobs", settings.logprobs)
    chosen = self.defaults.sampling | {k: x for k, x in vars(settings).items() if x is not None}
    self.defaults.refuse_lacking(self._ignored, is_greedy=not chosen.get("temperature"))
    chosen["stop"] = self._stop_strings(chosen.get("stop", ()))
    chosen["stop_tokens"] = self._stop_tokens(settings.stop_tokens, chosen["stop"])
    chosen["logit_bias"] = self._biases(chosen.get("logit_bias", {}))
    if "thinking_budget" in chosen:
      self._thinking_marks()
    return Completed(**chosen)

  def positions(self, prompt: Encoded, settings: Settings) -> int:
    """The most that the request's state will hold. Its last token is drawn, but not fed."""
    return min(len(prompt) + self.completed(settings).max_tokens - 1, self._config.context_limit)

  def cursor(self, prompt: Encoded, settings: Completed) -> Cursor:
    thinking = None
    if settings.thinking_budget is not None and self.turns:
      deadline = len(prompt) + settings.thinking_budget
      thinking = Thinking(deadline, *self._thinking_marks(), self.turns.is_thinking(prompt.tokens))
    options: dict[str, Any] = settings.sampling | {"seed": settings.seed, "thinking": thinking}
    sampler = Sampler.of(self._config.vocab_size, prompt.tokens, **options)
    depth = USUAL_DEPTH if settings.depth is None else settings.depth  # beside one that is named
    return Cursor.of(sampler, settings.max_tokens, depth, settings.stop_tokens)

  def reply_text(self, prompt: Encoded, settings: Completed) -> ReplyText | None:
    if not (self.tokenizer and self.turns):
      return None
    is_thinking = self.turns.is_thinking(prompt.tokens) if prompt.is_chat else None
    return ReplyText(self.tokenizer, settings.stop, is_thinking)

  def check_replies(self, n: int, settings: Settings, on_tokens: Any) -> None:
    check_integer("n", n, 1, _MOST_REPLIES)
    if n > 1 and not self.completed(settings).temperature:
      raise FnxError("greedy replies would all be the same, so n needs a temperature above 0")
    if on_tokens:
      raise FnxError("on_tokens could not tell n replies apart; call `read` on their tickets")

  def check_top(self, name: str, count: int) -> None:
    check_integer(name, count, 0, min(_MOST_TOP_LOGPROBS, self._config.vocab_size))

  def _stop_strings(self, given: str | Sequence[str]) -> tuple[str, ...]:
    stops = (given,) if isinstance(given, str) else tuple(given)
    if not all(stops):
      raise FnxError("a stop string is empty")
    check_integer("the length of all stop strings", sum(map(len, stops)), 0, _MOST_STOP_CHARACTERS)
    if stops:
      self._needed_tokenizer("there is no text to find a stop string in")
    return stops

  def _stop_tokens(self, given: Iterable[int] | None, strings: Sequence[str]) -> frozenset[int]:
    tokens = list(self.defaults.stop_tokens if given is None else given)
    for token in tokens:
      check_integer("a stop token", token, 0, self._config.vocab_size - 1)
    if tokenizer := self.tokenizer:  # a special token is no part of the text
      named = (id_ for id_ in map(tokenizer.id_of, strings) if id_ is not None)
      tokens += [x for x in named if x < self._config.vocab_size and not tokenizer.decode([x])]
    return frozenset(map(int, tokens))

  def _biases(self, given: Mapping[Any, float]) -> dict[int, float]:
    biases = {}
    for key, bias in given.items():
      is_from_json = isinstance(key, str) and re.fullmatch(r"\d{1,18}", key)
      token = int(key) if is_from_json else key
      check_integer("a token id in logit_bias", token, 0, self._config.vocab_size - 1)
      biases[token] = -LARGEST if isinstance(bias, float) and bias == -math.inf else bias
      check_number("a logit_bias", biases[token], -LARGEST, LARGEST)
    return biases

  def _thinking_marks(self) -> tuple[int, int]:
    turns = self.turns
    if not turns or turns.think is None or turns.end_think is None:
      raise FnxError("thinking_budget needs a tokenizer with the tokens <think> and </think>")
    check_integer("the id of </think>", turns.end_think, 0, self._config.vocab_size - 1)
    return turns.think, turns.end_think
