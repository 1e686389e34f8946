"""Checking a request, and filling in the checkpoint's defaults."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fnx.engine.defaults import default_stop_tokens, sampling_defaults, unapplied_settings
from fnx.errors import FnxError, check_integer
from fnx.speculative import Sampling
from fnx.text.tokenizer import Tokenizer
from fnx.weights import Checkpoint, Weights
from fnx.weights.formats import unapplied

Prompt = str | Sequence[int] | np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
  prompt: np.ndarray
  max_tokens: int
  depth: int
  sampling: Sampling
  stops: np.ndarray  # [V], a mask
  on_tokens: Callable[[list[int]], None] | None


class Intake:
  def __init__(self, weights: Weights | Checkpoint) -> None:
    self.weights = weights
    self.config = weights.config
    self._has_warned = False

  @functools.cached_property
  def tokenizer(self) -> Tokenizer | None:
    return Tokenizer(self.weights.files) if "tokenizer.json" in self.weights.files else None

  def sampling(self, seed: int, **given: float | None) -> Sampling:
    if not self._has_warned and (left_out := unapplied_settings(self.weights)):
      self._has_warned = True
      unapplied.warn(", ".join(left_out), "the checkpoint's generation settings")
    settings = sampling_defaults(self.weights)
    settings.update({name: value for name, value in given.items() if value is not None})
    return Sampling.of(**settings, seed=seed)

  def stops(self, given: Iterable[int] | None) -> np.ndarray:
    mask = np.zeros(self.config.vocab_size, bool)
    for token in default_stop_tokens(self.weights, self.tokenizer) if given is None else given:
      check_integer("a stop token", token, 0, len(mask) - 1)
      mask[token] = True
    return mask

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
    config = self.config
    try:
      ids = np.asarray(tokens)
    except ValueError as error:
      raise FnxError("the prompt must be one flat sequence of token ids") from error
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
