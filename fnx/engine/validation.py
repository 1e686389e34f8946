"""Checking a request, and filling in the checkpoint's defaults."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fnx.engine.defaults import Defaults, read_defaults
from fnx.errors import FnxError, check_integer
from fnx.speculative import Cursor, Sampling
from fnx.text.tokenizer import Tokenizer
from fnx.validation.arguments import as_array
from fnx.weights import Checkpoint, Weights

DEEPEST = 15

Prompt = str | Sequence[int] | np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
  """What a request asks for."""

  prompt: np.ndarray
  max_tokens: int
  depth: int
  sampling: Sampling
  stop_tokens: frozenset[int]
  vocab_size: int

  def cursor(self, min_confidence: float) -> Cursor:
    stops = np.zeros(self.vocab_size, bool)
    stops[list(self.stop_tokens)] = True
    return Cursor.of(self.sampling, stops, self.max_tokens, self.depth, min_confidence)


class Validator:
  """It needs only the config and the small files, so a request can be checked before loading."""

  def __init__(self, weights: Weights | Checkpoint) -> None:
    self._config = weights.config
    self._files = weights.files

  @functools.cached_property
  def tokenizer(self) -> Tokenizer | None:
    return Tokenizer(self._files) if "tokenizer.json" in self._files else None

  @functools.cached_property
  def defaults(self) -> Defaults:
    return read_defaults(self._config, self._files, self.tokenizer)

  def settings(
    self,
    prompt: np.ndarray,
    *,
    max_tokens: int,
    depth: int,
    has_drafter: bool,
    stop_tokens: Iterable[int] | None,
    **sampling: Any,
  ) -> Settings:
    check_integer("max_tokens", max_tokens, 1)
    check_integer("depth", depth, 0, DEEPEST)
    stop_tokens = list(self.defaults.stop_tokens if stop_tokens is None else stop_tokens)
    for token in stop_tokens:
      check_integer("a stop token", token, 0, self._config.vocab_size - 1)
    given = {name: value for name, value in sampling.items() if value is not None}
    return Settings(
      prompt=prompt,
      # The last token is drawn but not fed, so it needs no position.
      max_tokens=min(max_tokens, self._config.context_limit - len(prompt) + 1),
      depth=depth if has_drafter else 0,
      sampling=Sampling.of(**self.defaults.sampling | given),
      stop_tokens=frozenset(map(int, stop_tokens)),
      vocab_size=self._config.vocab_size,
    )

  def encode(self, prompt: Prompt, *, chat: bool = False) -> np.ndarray:
    if not isinstance(prompt, str):
      if chat:
        raise FnxError("chat needs a text prompt, not token ids")
      return self._checked(prompt)
    if not prompt:
      raise FnxError("the prompt is empty")
    if not self.tokenizer:
      raise FnxError("this checkpoint has no tokenizer.json, so the prompt must be token ids")
    if chat:
      return self._checked(self.tokenizer.encode_chat([{"role": "user", "content": prompt}]))
    return self._checked(self.tokenizer.encode(prompt))

  def _checked(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
    config = self._config
    ids = as_array("the prompt", tokens)
    if not ids.size:
      raise FnxError("the prompt is empty")
    if ids.shape not in ((ids.size,), (1, ids.size)):
      raise FnxError(f"the prompt must be one sequence of token ids, not shape {list(ids.shape)}")
    if ids.dtype.kind not in "iu":
      raise FnxError(f"token ids must be integers, not {ids.dtype}")
    if ids.size > config.context_limit:
      raise FnxError(
        f"the prompt has {ids.size} tokens, past the context limit of {config.context_limit}"
      )
    ids = ids.ravel()
    if len(outside := np.flatnonzero((ids < 0) | (ids >= config.vocab_size))):
      raise FnxError(
        f"token id {ids[outside[0]]} at position {outside[0]} is out of range:"
        f" the vocabulary has ids 0 to {config.vocab_size - 1}"
      )
    return np.array(ids, np.int32)
