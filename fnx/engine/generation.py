"""The result of a request."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
  """Prefill yields the first token, so len(tokens) == 1 + rounds + accepted."""

  tokens: list[int]  # new ones only, a stop token included
  text: str | None  # None without a tokenizer
  finish_reason: str  # "stop", "length" or "cancelled"
  prompt_tokens: int  # the sum of the next two
  cached_tokens: int
  prefilled_tokens: int
  rounds: int
  drafted: int
  accepted: int
  ngram_rows: int  # the sum of the next three
  ngram_dedup_rows: int
  ngram_cache_hits: int
  ngram_disk_reads: int
  ngram_pages: int = 0
  ngram_prefetch_unused: int = 0
  ngram_blocked_s: float = 0.0  # a part of prefill_s and decode_s
  expert_bytes: int = 0  # of mapped experts, once for each step that used them
  expert_blocked_s: float = 0.0  # spent waiting for those; a part of prefill_s and decode_s too
  compile_s: float
  prefill_s: float  # this and the next exclude compilation
  decode_s: float

  @property
  def tokens_per_round(self) -> float:
    return 1 + self.accepted / max(self.rounds, 1)
