"""What a request gives back."""

import dataclasses
import reprlib
from typing import Any

import numpy as np

from fnx.speculative.logprobs import Logprobs, TopLogprobs

_SHORT = reprlib.Repr()
_SHORT.maxstring = 200
_SHORT.maxlist = 16


@dataclasses.dataclass
class Found:
  """What a request has asked to know of a run of tokens."""

  logprobs: list[float] = dataclasses.field(default_factory=list)
  top_logprobs: list[TopLogprobs] = dataclasses.field(default_factory=list)
  experts: list[np.ndarray] = dataclasses.field(default_factory=list)  # of each step

  def add_logprobs(self, found: Logprobs | None, row: int, count: int, top: int | None) -> None:
    if found is not None and top is not None:
      chosen, likeliest = found.listed(row, count, top)
      self.logprobs += chosen
      self.top_logprobs += likeliest


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Generation:
  """The result of a request.

  Prefill yields the first token, so len(tokens) == 1 + rounds + accepted.
  """

  tokens: list[int]  # new ones only, a stop token included
  text: str | None  # None without a tokenizer
  finish_reason: str  # "stop", "length" or "cancelled"
  prompt_tokens: int  # the sum of the next two
  cached_tokens: int
  prefilled_tokens: int
  rounds: int
  drafted: int
  accepted: int
  # Of the first draft of each round, of the second, and so on. They add up to the two above.
  drafted_by_depth: list[int] = dataclasses.field(default_factory=list)
  accepted_by_depth: list[int] = dataclasses.field(default_factory=list)
  ngram_rows: int  # the sum of the next three
  ngram_dedup_rows: int
  ngram_cache_hits: int
  ngram_disk_reads: int
  ngram_pages: int = 0
  ngram_prefetch_unused: int = 0
  ngram_blocked_s: float = 0.0  # a part of prefill_s and decode_s
  expert_bytes: int = 0  # of mapped experts, once for each step that used them; on a card, misses
  expert_blocked_s: float = 0.0  # spent waiting for those; a part of prefill_s and decode_s too
  expert_hits: int = 0  # in a card's cache, once for each step and layer that used the expert
  expert_misses: int = 0
  compile_s: float
  prefill_s: float  # this and the next exclude compilation
  decode_s: float
  backend: str = ""  # that ran, by its full name
  arithmetic: int | None = None  # its version, or None if that back end has bits of its own
  # One for each new token, and with `echo` for each of the prompt's but the first.
  logprobs: list[float] | None = None
  top_logprobs: list[TopLogprobs] | None = None
  prompt_logprobs: list[float] | None = None
  prompt_top_logprobs: list[TopLogprobs] | None = None
  # Those of the distribution that each was drawn from, and the settings that shaped it.
  sampled_logprobs: list[float] | None = None
  sampling: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
  # With `routing`: [T, layers, K] and [T, PLE layers, heads]. T counts the prompt, and all new
  # tokens but the last, which the model never runs.
  experts: np.ndarray | None = dataclasses.field(default=None, compare=False)
  table_rows: np.ndarray | None = dataclasses.field(default=None, compare=False)
  request_id: int = dataclasses.field(default=0, compare=False)  # as a `Read` is told

  @property
  def tokens_per_round(self) -> float:
    return 1 + self.accepted / max(self.rounds, 1)

  @property
  def acceptance_by_depth(self) -> list[float]:
    """The share of each depth's drafts that were kept, which needs all before them to be."""
    return [x / y for x, y in zip(self.accepted_by_depth, self.drafted_by_depth, strict=True)]

  def __repr__(self) -> str:
    shown = self.tokens if self.text is None else self.text
    return (
      f"Generation({_SHORT.repr(shown)}, {len(self.tokens)} tokens,"
      f" finish_reason={self.finish_reason!r}, tokens_per_round={self.tokens_per_round:.2f})"
    )


@dataclasses.dataclass(frozen=True)
class Delta:
  """What a reply has gained. Text that may turn out to be a stop string waits, with its tokens."""

  tokens: list[int]
  pieces: list[str]  # each token's part of the text
  logprobs: list[float] | None
  top_logprobs: list[TopLogprobs] | None
  result: Generation | None  # in the last one

  @property
  def text(self) -> str:
    return "".join(self.pieces)
