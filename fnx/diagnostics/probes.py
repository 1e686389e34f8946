"""Requests that expose what engines get wrong in this model, even if only replies are scored."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from fnx.config import Config
from fnx.diagnostics.samples import Sample
from fnx.errors import FnxError
from fnx.text.tokenizer import Tokenizer

SHORT = "a short prompt"
LONG = "a prompt past the selection budget"
END_OF_TEXT = "an end-of-text token in the prompt"
SECOND_TURN = "a second turn"
CONCURRENT = "concurrent requests"
DRAFTS = "drafts"

_LONGEST_SHORT = 64
_SHORTEST_SHORT = 32
_SHORTEST_LONG = 200
_LONG_REPLY = 96


class Request(NamedTuple):
  prompt: list[int]
  max_tokens: int
  seed: int
  temperature: float = 1.0


# Runs the requests at once. Each sample holds the prompt's tokens and then the reply's.
Server = Callable[[Sequence[Request]], Sequence[Sample]]


def longest_sample(config: Config, context: int | None = None) -> int:
  """At twice the budget, selection drops half of the keys. The prompt ends inside a block."""
  wanted = max(2 * config.indexer_budget, _SHORTEST_LONG) + 1 + _LONG_REPLY
  least = config.indexer_budget + 1 + _LONG_REPLY
  if (longest := min(wanted, context or wanted, config.context_limit)) < least:
    raise FnxError(f"probing block selection needs a context of at least {least} tokens")
  return longest


def run_probes(
  server: Server, config: Config, tokenizer: Tokenizer | None, seed: int, context: int | None = None
) -> list[Sample]:
  """`context` is the most tokens that the server takes in a prompt and its reply."""
  prober = _Prober(server, config, tokenizer, seed, longest_sample(config, context) - _LONG_REPLY)
  probes = {
    SHORT: prober.short,
    LONG: prober.long,
    END_OF_TEXT: prober.end_of_text,
    SECOND_TURN: prober.second_turn,
    CONCURRENT: prober.concurrent,
    DRAFTS: prober.drafts,
  }
  bar = tqdm(probes.items(), "probing", unit="probe", delay=2, leave=False)
  return [dataclasses.replace(sample, probe=name) for name, probe in bar for sample in probe()]


class _Prober:
  """All but the long probe stay short of block selection, so that a fault there fails only one."""

  def __init__(
    self, server: Server, config: Config, tokenizer: Tokenizer | None, seed: int, long: int
  ) -> None:
    self._server = server
    self._config = config
    self._generator = np.random.default_rng(seed)
    self._room = int(np.clip(config.indexer_budget, _SHORTEST_SHORT, _LONGEST_SHORT))
    self._long = long
    # A trained model is calmer on real text. fnx's own source is at hand wherever fnx is.
    sources = sorted(Path(__file__).parents[1].glob("model/*.py"))
    text = "".join(path.read_text("utf-8") for path in sources)
    ordinary = np.setdiff1d(np.arange(config.vocab_size), config.eos_token_id)
    drawn = self._generator.choice(ordinary, 10_000)
    self._corpus = np.array(tokenizer.encode_literal(text)) if tokenizer else drawn

  def _text(self, length: int) -> list[int]:
    start = self._generator.integers(len(self._corpus))
    return self._corpus.take(range(start, start + length), mode="wrap").tolist()

  def _request(self, prompt: Sequence[int], max_tokens: int, temperature: float = 1.0) -> Request:
    return Request(list(prompt), max_tokens, int(self._generator.integers(2**31)), temperature)

  def _alone(self, prompt: Sequence[int], max_tokens: int, temperature: float = 1.0) -> Sample:
    return self._server([self._request(prompt, max_tokens, temperature)])[0]

  def short(self) -> list[Sample]:
    """Short prompts and short replies, so that what the last request left behind shows."""
    return [self._alone(self._text(length), 8) for length in (1, 2, 3, 4, 5, 7, 10, 13, 17, 22)]

  def long(self) -> list[Sample]:
    return [self._alone(self._text(self._long), _LONG_REPLY)]

  def end_of_text(self) -> list[Sample]:
    """An n-gram must not reach across it, which matters for the very next token."""
    end = self._config.eos_token_id
    prompts = [[*self._text(6 + i % 4), end, *self._text(1)] for i in range(24)]
    return [self._alone(prompt, 2) for prompt in prompts]

  def second_turn(self) -> list[Sample]:
    """Half of them go on from the reply. Half drop its end, so that the server must rewind."""
    samples = []
    for i in range(24):
      first = self._alone(self._text(9 + i % 3), 6).tokens
      kept = first[: -3 if i % 2 else None]
      samples.append(self._alone([*kept, *self._text(1)], 3))
    return samples

  def concurrent(self) -> list[Sample]:
    prompts = [self._text(length) for length in range(5, 13)]
    return list(self._server([self._request(prompt, self._room - 12) for prompt in prompts]))

  def drafts(self) -> list[Sample]:
    """Greedy replies to text that repeats, where every kind of drafter has hits and misses."""
    prompts = [2 * self._text(self._room // 6 + i % 2) for i in range(6)]
    return [self._alone(prompt, self._room - len(prompt), 0.0) for prompt in prompts]
