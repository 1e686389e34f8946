"""The engine: checks a request, fills in the checkpoint's defaults, and speaks text."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fnx.engine.defaults import default_stop_tokens, sampling_defaults
from fnx.engine.generation import Generation
from fnx.engine.runner import Request, Runner
from fnx.engine.tokenizer import Tokenizer
from fnx.errors import FnxError, check_choice, check_integer
from fnx.model import FlashNext
from fnx.speculative import Drafter, MtpDrafter, Sampling
from fnx.weights import Weights, read, save

Prompt = str | Sequence[int] | np.ndarray

CHUNK = 64
_DEEPEST = 15


def load(
  path_or_hub_id: str | os.PathLike[str] | None = None,
  *,
  dtype: str | None = None,
  mtp_hidden_norm: str | None = None,
) -> "Engine":
  """Opens a checkpoint folder, a Hugging Face id, or with no argument the bundled model."""
  return Engine(read(path_or_hub_id, dtype=dtype, mtp_hidden_norm=mtp_hidden_norm))


class Engine:
  """Runs `weights`. No request leaves a trace on the next, except in compiled programs."""

  def __init__(self, weights: Weights) -> None:
    self.weights, self.config = weights, weights.config
    self.model = FlashNext(weights.config, weights.dtype)
    self._runner = Runner(self.model, weights)

  @functools.cached_property
  def tokenizer(self) -> Tokenizer | None:
    return Tokenizer(self.weights.files) if "tokenizer.json" in self.weights.files else None

  def generate(
    self,
    prompt: Prompt,
    max_tokens: int = 64,
    depth: int = 3,
    temperature: float | None = None,
    seed: int = 0,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    presence_penalty: float | None = None,
    stop_tokens: Iterable[int] | None = None,
    drafter: str | Drafter = "mtp",
    chunk: int = CHUNK,
    chat: bool = False,
    on_tokens: Callable[[list[int]], None] | None = None,
  ) -> Generation:
    """Continues text or token ids. A setting left at None comes from the checkpoint.

    `depth`, `drafter` and `chunk` change the speed and never the tokens. `on_tokens` is called
    with each step's new tokens. Generation also ends, with reason "length", at the context limit.
    """
    check_integer("max_tokens", max_tokens, 1)
    check_integer("depth", depth, 0, _DEEPEST)
    check_integer("chunk", chunk, 1)
    if isinstance(drafter, str):
      check_choice("drafter", drafter, ("mtp",))
    given = {
      "temperature": temperature,
      "top_k": top_k,
      "top_p": top_p,
      "min_p": min_p,
      "presence_penalty": presence_penalty,
    }
    settings = sampling_defaults(self.weights)
    settings.update({name: value for name, value in given.items() if value is not None})
    sampling = Sampling.of(**settings, seed=seed)
    stops = np.zeros(self.config.vocab_size, bool)
    for token in default_stop_tokens(self.weights) if stop_tokens is None else stop_tokens:
      check_integer("a stop token", token, 0, len(stops) - 1)
      stops[token] = True
    ids, tokenizer = self.encode(prompt, chat=chat), self.tokenizer

    chosen = None if not depth else self._mtp_drafter if isinstance(drafter, str) else drafter
    request = Request(
      prompt=ids,
      # The last token is drawn but not fed, so it needs no position.
      max_tokens=min(max_tokens, self.config.context_limit - len(ids) + 1),
      sampling=sampling,
      stops=stops,
      drafter=chosen,
      depth=depth if chosen else 0,
      chunk=chunk,
    )
    result = self._runner.generate(request, on_tokens)
    return (
      dataclasses.replace(result, text=tokenizer.decode(result.tokens)) if tokenizer else result
    )

  def score(self, tokens: Prompt, *, chunk: int = CHUNK) -> np.ndarray:
    """Float32 logits [T, V] after each token. They have the same bits at every `chunk`."""
    check_integer("chunk", chunk, 1)
    return self._runner.score(self.encode(tokens), chunk)

  def save(self, folder: str | os.PathLike[str], *, layout: str = "safetensors") -> None:
    """Writes the published layout, or "orbax". `load` opens both."""
    save(self.weights, folder, layout=layout)

  def encode(self, prompt: Prompt, *, chat: bool = False) -> np.ndarray:
    """The prompt as checked token ids [T]. With `chat`, text becomes one user message."""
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

  @functools.cached_property
  def _mtp_drafter(self) -> Drafter | None:
    if self.config.mtp_num_hidden_layers:
      return MtpDrafter(self.model)
    logging.getLogger("fnx").warning("This checkpoint has no draft head: decoding without drafts.")
    return None
