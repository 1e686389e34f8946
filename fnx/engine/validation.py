"""Checking a request, and filling in the checkpoint's defaults."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnx.engine.defaults import Defaults, read_defaults
from fnx.engine.encoding import Encoder
from fnx.errors import FnxError, check_integer, check_number
from fnx.images.prompts import Encoded
from fnx.speculative import Cursor, Sampling
from fnx.speculative.steering import Steering, Thinking
from fnx.text.streaming import ReplyText
from fnx.text.turns import Turns

DEEPEST = 15
_STEERING = ("repetition_penalty", "frequency_penalty", "logit_bias", "thinking_budget")
_MOST_TOP_LOGPROBS = 1024
_MOST_STOP_CHARACTERS = 4096
_LARGEST = 1e30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
  """What a request asks for."""

  prompt: Encoded
  max_tokens: int
  depth: int
  sampling: Sampling
  steering: Callable[[np.ndarray], Steering]  # of a prompt. It is large, so it is made late
  stop_tokens: frozenset[int]
  stop_strings: tuple[str, ...]
  logprobs: int | None
  echo: bool
  cache_salt: str = ""  # it shares saved prefixes only with requests of the same salt

  @property
  def positions(self) -> int:
    """The most that its state will hold."""
    return len(self.prompt) + self.max_tokens - 1

  def cursor(self) -> Cursor:
    steering = self.steering(self.prompt.tokens)
    stops = np.zeros(steering.bias.shape[1], bool)
    stops[list(self.stop_tokens)] = True
    cursor = Cursor.of(self.sampling, stops, self.max_tokens, self.depth)
    return cursor.replace(steering=steering)


class Validator(Encoder):
  """Like a prompt, the rest of a request can be checked before loading."""

  @functools.cached_property
  def turns(self) -> Turns | None:
    return Turns(self.tokenizer) if self.tokenizer else None

  @functools.cached_property
  def defaults(self) -> Defaults:
    return read_defaults(self._config, self._files, self.tokenizer)

  def settings(
    self,
    prompt: Encoded,
    *,
    max_tokens: int,
    depth: int,
    stop_tokens: Iterable[int] | None = None,
    logprobs: int | None = None,
    echo: bool = False,
    **given: Any,
  ) -> Settings:
    """`given` are the settings that a checkpoint may have too."""
    check_integer("max_tokens", max_tokens, 1)
    check_integer("depth", depth, 0, DEEPEST)
    if logprobs is not None:
      self.check_top("logprobs", logprobs)
    elif echo:
      raise FnxError("echo gives the prompt's log-probabilities, so it needs logprobs")
    chosen = self.defaults.sampling | {name: x for name, x in given.items() if x is not None}
    self.defaults.refuse_lacking(self._ignored, is_greedy=not chosen.get("temperature"))
    stop_strings = self._stop_strings(chosen.pop("stop", ()))
    steering = self._steering(**{x: chosen.pop(x) for x in _STEERING if x in chosen})
    return Settings(
      prompt=prompt,
      # The last token is drawn but not fed, so it needs no position.
      max_tokens=min(max_tokens, self._config.context_limit - len(prompt) + 1),
      depth=depth,
      sampling=Sampling.of(**chosen),
      steering=steering,
      stop_tokens=self._stop_tokens(stop_tokens, stop_strings),
      stop_strings=stop_strings,
      logprobs=logprobs,
      echo=bool(echo),
    )

  def reply_text(self, settings: Settings) -> ReplyText | None:
    if not (self.tokenizer and self.turns):
      return None
    prompt = settings.prompt
    is_thinking = self.turns.is_thinking(prompt.tokens) if prompt.is_chat else None
    return ReplyText(self.tokenizer, settings.stop_strings, is_thinking)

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

  def _steering(
    self,
    repetition_penalty: float = 1.0,
    frequency_penalty: float = 0.0,
    logit_bias: Mapping[Any, float] | None = None,
    thinking_budget: int | None = None,
  ) -> Callable[[np.ndarray], Steering]:
    check_number("repetition_penalty", repetition_penalty, 1 / _LARGEST, _LARGEST)
    check_number("frequency_penalty", frequency_penalty, -_LARGEST, _LARGEST)
    biases = {}
    for key, bias in (logit_bias or {}).items():
      is_from_json = isinstance(key, str) and re.fullmatch(r"\d{1,18}", key)
      token = int(key) if is_from_json else key
      check_integer("a token id in logit_bias", token, 0, self._config.vocab_size - 1)
      bias = -_LARGEST if isinstance(bias, float) and bias == -math.inf else bias
      check_number("a logit_bias", bias, -_LARGEST, _LARGEST)
      biases[token] = bias
    thinking = (lambda _: None) if thinking_budget is None else self._thinking(thinking_budget)
    size = self._config.vocab_size
    return lambda prompt: Steering.of(
      size, prompt, biases, repetition_penalty, frequency_penalty, thinking(prompt)
    )

  def _thinking(self, budget: int) -> Callable[[np.ndarray], Thinking]:
    check_integer("thinking_budget", budget, 0, 2**30)
    turns = self.turns
    if not turns or turns.think is None or turns.end_think is None:
      raise FnxError("thinking_budget needs a tokenizer with the tokens <think> and </think>")
    check_integer("the id of </think>", turns.end_think, 0, self._config.vocab_size - 1)
    marks = turns.think, turns.end_think
    return lambda prompt: Thinking(len(prompt) + budget, *marks, turns.is_thinking(prompt))
