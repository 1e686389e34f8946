"""One request: its progress, the caller's handle on it, and its result."""

import collections
import dataclasses
import logging
from collections.abc import Callable

import numpy as np

from fnx.engine.drafting import Acceptance
from fnx.engine.programs import StepResult
from fnx.engine.validation import Settings
from fnx.errors import FnxError, one_line
from fnx.memory.size_classes import capacity_for
from fnx.ops.mapped import Reads
from fnx.ple import Counters
from fnx.ple.callback import RowSource
from fnx.speculative import Emitted
from fnx.text.tokenizer import Tokenizer

OnTokens = Callable[[list[int]], None]

# A request starts with room for this much of its reply, so that most never need to grow.
_HEADROOM = 256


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


class Request:
  """The scheduler records each step here, and only afterwards reports it to the callback."""

  def __init__(
    self,
    settings: Settings,
    source: RowSource,
    tokenizer: Tokenizer | None,
    on_tokens: OnTokens | None,
  ) -> None:
    self.settings = settings
    self.source = source
    self.tokens: list[int] = []
    self.finish_reason: str | None = None
    self.error: BaseException | None = None
    self.cached_tokens = 0
    self.prefilled_tokens = 0
    self.acceptance = Acceptance()
    self.is_announced = False  # whether its first rows are being gathered
    self.unreported: collections.deque[list[int]] = collections.deque()
    self._tokenizer = tokenizer
    self._on_tokens = on_tokens
    self._rounds = 0
    self._drafted = 0
    self._seconds = {"compile_s": 0.0, "prefill_s": 0.0, "decode_s": 0.0}
    self._expert_reads = Reads()
    self._is_reporting = False
    self._is_closed = False

  @property
  def done(self) -> bool:
    return bool(self.finish_reason or self.error)

  @property
  def fed(self) -> np.ndarray:
    """What its state holds while it decodes: the latest token is drawn, but not fed yet."""
    return np.concatenate([self.settings.prompt, self.tokens[:-1]]).astype(np.int32)

  def capacity(self, ahead: int | None = None) -> int:
    """Of caches that hold its tokens and `ahead` more."""
    reply = len(self.tokens) + (_HEADROOM if ahead is None else ahead)
    return capacity_for(len(self.settings.prompt) + min(reply, self.settings.max_tokens - 1))

  def charge_compiling(self, seconds: float) -> None:
    self._seconds["compile_s"] += seconds

  def record_chunk(self, count: int, logits: np.ndarray, step: StepResult) -> None:
    self._charge("prefill_s", step)
    self.prefilled_tokens += count
    if not np.isfinite(logits).all():
      self.error = step.failure(self.cached_tokens + self.prefilled_tokens - 1, self.source)

  def record_first_token(self, emitted: Emitted, step: StepResult) -> None:
    self._charge("prefill_s", step)
    self._record_tokens(emitted, 0, step)

  def record_round(self, emitted: Emitted, row: int, depth: int, step: StepResult) -> None:
    self._charge("decode_s", step)
    self._rounds += 1
    self._drafted += int(emitted.drafted[row])
    self.acceptance.record(int(emitted.count[row]) - 1, min(depth, self.settings.depth))
    self._record_tokens(emitted, row, step)

  def fail(self, cause: BaseException) -> None:
    """For a step that was broken off, and may have consumed this request's state."""
    if not self.done:
      kind = "" if isinstance(cause, FnxError) else f"its step raised {type(cause).__name__}: "
      self.error = FnxError(f"the request failed: {kind}{one_line(cause)}")
      self.error.__cause__ = cause

  def report(self) -> None:
    """Calls back with each step's tokens, once and in order, even if the callback steps too."""
    if self._is_reporting or not self._on_tokens:
      return
    self._is_reporting = True
    try:
      while self.unreported:
        self._on_tokens(self.unreported.popleft())
    except Exception as error:  # one caller's fault must not end the others' requests
      self.error = error
      self.unreported.clear()
    finally:
      self._is_reporting = False

  def close(self) -> None:
    """Settles the counters of a request that is done, and logs them."""
    if not self._is_closed:
      self._is_closed = True
      self.source.close()
      logging.getLogger("fnx").info(
        "request done (%s): prompt_tokens=%d new_tokens=%d %s",
        f"error: {one_line(self.error)}" if self.error else self.finish_reason,
        len(self.settings.prompt),
        len(self.tokens),
        self.source.counters,
      )

  def result(self) -> Generation:
    if self.error:
      raise self.error
    assert self.finish_reason
    return Generation(
      tokens=list(self.tokens),
      text=self._tokenizer.decode(self.tokens) if self._tokenizer else None,
      finish_reason=self.finish_reason,
      prompt_tokens=len(self.settings.prompt),
      cached_tokens=self.cached_tokens,
      prefilled_tokens=self.prefilled_tokens,
      rounds=self._rounds,
      drafted=self._drafted,
      accepted=max(len(self.tokens) - 1 - self._rounds, 0),
      **{**vars(self.source.counters), **vars(self._expert_reads), **self._seconds},
    )

  def _charge(self, phase: str, step: StepResult) -> None:
    """Each request in a step is charged all of it."""
    self._seconds[phase] += step.seconds
    self._expert_reads += step.expert_reads

  def _record_tokens(self, emitted: Emitted, row: int, step: StepResult) -> None:
    settings = self.settings
    new = emitted.tokens[row, : emitted.count[row]].tolist()
    self.tokens += new
    if new and self._on_tokens:
      self.unreported.append(new)
    if emitted.failed[row]:
      self.error = step.failure(len(settings.prompt) + len(self.tokens) - 1, self.source)
    elif new[-1] in settings.stop_tokens:
      self.finish_reason = "stop"
    elif len(self.tokens) == settings.max_tokens:
      self.finish_reason = "length"


class Ticket:
  """The caller's handle on a request that was submitted to a `Batch`."""

  def __init__(self, request: Request, finish: Callable[[Request], None]) -> None:
    self._request = request
    self._finish = finish

  @property
  def tokens(self) -> list[int]:
    """Those emitted so far."""
    return list(self._request.tokens)

  @property
  def done(self) -> bool:
    return self._request.done

  @property
  def counters(self) -> Counters:
    """The request's table rows so far. A prefetch shows once it is claimed or dropped."""
    return dataclasses.replace(self._request.source.counters)

  def cancel(self) -> None:
    """The result keeps the tokens so far, with the reason "cancelled"."""
    if not self.done:
      self._request.finish_reason = "cancelled"

  def result(self) -> Generation:
    """Steps the batch until this request is done. Raises the error of one that failed."""
    self._finish(self._request)
    return self._request.result()
