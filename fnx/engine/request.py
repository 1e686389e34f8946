"""One request: its progress, the caller's handle on it, and its result."""

import collections
import dataclasses
import logging
import reprlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from fnx.engine.depth import Misses
from fnx.engine.programs import StepResult
from fnx.engine.settings import Completed
from fnx.errors import FnxError, one_line
from fnx.images.prompts import Encoded
from fnx.memory.size_classes import capacity_for
from fnx.ops import Backend
from fnx.ops.mapped import Reads
from fnx.ple import Counters
from fnx.ple.callback import RowSource
from fnx.speculative import Emitted
from fnx.speculative.logprobs import Logprobs, TopLogprobs
from fnx.text.streaming import ReplyText

OnTokens = Callable[[list[int]], None]

# A request starts with room for this much of its reply, so that most never need to grow.
_HEADROOM = 256
_SHORT = reprlib.Repr()
_SHORT.maxstring = 200
_SHORT.maxlist = 16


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

  @property
  def tokens_per_round(self) -> float:
    return 1 + self.accepted / max(self.rounds, 1)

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


class Drawn(NamedTuple):
  """A step's tokens, on the host."""

  step: StepResult
  emitted: Emitted
  logprobs: Logprobs | None

  @classmethod
  def of(cls, step: StepResult, logprobs: Logprobs | None) -> "Drawn":
    return cls(step, *jax.device_get((step.wait().replace(logits=None), logprobs)))


@dataclasses.dataclass
class _Listed:
  chosen: list[float] = dataclasses.field(default_factory=list)
  top: list[TopLogprobs] = dataclasses.field(default_factory=list)

  def add(self, found: Logprobs | None, row: int, count: int, top: int | None) -> None:
    if found is not None and top is not None:
      chosen, likeliest = found.listed(row, count, top)
      self.chosen += chosen
      self.top += likeliest


class Request:
  """The scheduler records each step here, and only afterwards reports it to the callback."""

  def __init__(
    self,
    prompt: Encoded,
    settings: Completed,
    source: RowSource,
    backend: Backend,
    text: ReplyText | None,
    on_tokens: OnTokens | None,
  ) -> None:
    self.prompt = prompt
    self.settings = settings
    self.source = source
    self._backend = backend
    self.tokens: list[int] = []
    self.finish_reason: str | None = None
    self.error: BaseException | None = None
    self.cached_tokens = 0
    self.prefilled_tokens = 0
    self.least_capacity = 0
    self.misses = Misses()
    self.is_announced = False  # whether its first rows are being gathered
    self.unreported: collections.deque[list[int]] = collections.deque()
    self._on_tokens = on_tokens
    self._text = text
    self._logprobs = _Listed()
    self._prompt_logprobs = _Listed()
    self._read = 0  # tokens that `read` has given out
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
  def fed(self) -> Encoded:
    """What its state holds while it decodes: the latest token is drawn, but not fed yet."""
    return self.prompt.followed_by(self.tokens[:-1])

  def capacity(self, ahead: int | None = None) -> int:
    """Of caches that hold its tokens and `ahead` more."""
    reply = len(self.tokens) + (_HEADROOM if ahead is None else ahead)
    held = len(self.prompt) + min(reply, self.settings.max_tokens - 1)
    return max(capacity_for(held), self.least_capacity)

  def charge_compiling(self, seconds: float) -> None:
    self._seconds["compile_s"] += seconds

  def record_tower_stage(self, step: StepResult) -> None:
    self._charge("prefill_s", step)

  def record_chunk(self, count: int, step: StepResult, logprobs: Logprobs | None) -> None:
    """With `echo`, the step has every token's logits, and `logprobs` are of the tokens after."""
    self._charge("prefill_s", step)
    self.prefilled_tokens += count
    position = self.cached_tokens + self.prefilled_tokens
    is_finite = np.asarray(step.output.finite)[0, :count]
    if not is_finite.all():
      self.error = step.failure(position - len(is_finite) + int(is_finite.argmin()), self.source)
    is_last = position == len(self.prompt)
    self._prompt_logprobs.add(logprobs, 0, count - is_last, self.settings.logprobs)

  def record_first_token(self, drawn: Drawn) -> None:
    self._charge("prefill_s", drawn.step)
    self._record_tokens(drawn, 0)

  def record_round(self, drawn: Drawn, row: int) -> None:
    self._charge("decode_s", drawn.step)
    self._rounds += 1
    self._drafted += int(drawn.emitted.drafted[row])
    self._record_tokens(drawn, row)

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
        "request done (%s): prompt_tokens=%d cached_tokens=%d new_tokens=%d %s",
        f"error: {one_line(self.error)}" if self.error else self.finish_reason,
        len(self.prompt),
        self.cached_tokens,
        len(self.tokens),
        self.source.counters,
      )

  def result(self) -> Generation:
    if self.error:
      raise self.error
    assert self.finish_reason
    has_logprobs = self.settings.logprobs is not None
    return Generation(
      tokens=list(self.tokens),
      text=self._text.whole(self.tokens) if self._text else None,
      finish_reason=self.finish_reason,
      prompt_tokens=len(self.prompt),
      cached_tokens=self.cached_tokens,
      prefilled_tokens=self.prefilled_tokens,
      rounds=self._rounds,
      drafted=self._drafted,
      accepted=max(len(self.tokens) - 1 - self._rounds, 0),
      backend=self._backend.name,
      arithmetic=self._backend.arithmetic,
      logprobs=list(self._logprobs.chosen) if has_logprobs else None,
      top_logprobs=list(self._logprobs.top) if has_logprobs else None,
      prompt_logprobs=self._prompt_logprobs.chosen if self.settings.echo else None,
      prompt_top_logprobs=self._prompt_logprobs.top if self.settings.echo else None,
      **{**vars(self.source.counters), **vars(self._expert_reads), **self._seconds},
    )

  def read(self, result: Generation | None) -> Delta:
    """What has been settled since the last call. With the `result`, that is all the rest."""
    stop = len(self.tokens)
    if text := self._text:
      (text.finish if result else text.extend)(self.tokens)
      stop = text.settled
    new = slice(self._read, stop)
    self._read = stop
    has_logprobs = self.settings.logprobs is not None
    return Delta(
      self.tokens[new],
      text.pieces[new] if text else [""] * len(self.tokens[new]),
      self._logprobs.chosen[new] if has_logprobs else None,
      self._logprobs.top[new] if has_logprobs else None,
      result,
    )

  def _charge(self, phase: str, step: StepResult) -> None:
    """Each request in a step is charged all of it."""
    self._seconds[phase] += step.seconds
    self._expert_reads += step.expert_reads

  def _record_tokens(self, drawn: Drawn, row: int) -> None:
    settings = self.settings
    emitted = drawn.emitted
    start = len(self.tokens)
    self.tokens += emitted.tokens[row, : emitted.count[row]].tolist()
    has_stopped = self._cut_at_a_stop_string()
    new = self.tokens[start:]
    self._logprobs.add(drawn.logprobs, row, len(new), settings.logprobs)
    if new and self._on_tokens:
      self.unreported.append(new)
    if emitted.failed[row] and not has_stopped:
      self.error = drawn.step.failure(len(self.prompt) + len(self.tokens) - 1, self.source)
    elif has_stopped or new[-1] in settings.stop_tokens:
      self.finish_reason = "stop"
    elif len(self.tokens) == settings.max_tokens:
      self.finish_reason = "length"

  def _cut_at_a_stop_string(self) -> bool:
    """Drops the accepted drafts after the token that completes one."""
    if not (self._text and self.settings.stop):
      return False
    is_whole = len(self.tokens) == self.settings.max_tokens
    (self._text.finish if is_whole else self._text.extend)(self.tokens)
    del self.tokens[len(self._text.pieces) :]
    return self._text.has_stopped


class Ticket:
  """The caller's handle on a request that was submitted to a `Batch`."""

  def __init__(
    self,
    request: Request,
    finish: Callable[[Request], None],
    turn: Callable[[], AbstractContextManager[Any]],
  ) -> None:
    self._request = request
    self._finish = finish
    self._turn = turn

  def __repr__(self) -> str:
    request = self._request
    state = "failed" if request.error else request.finish_reason or "running"
    return f"Ticket({len(request.tokens)} of {request.settings.max_tokens} tokens, {state})"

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

  def read(self) -> Delta:
    """What is new since the last `read`. It does not step. Raises the error of one that failed."""
    with self._turn():
      return self._request.read(self.result() if self.done else None)

  def result(self) -> Generation:
    """Steps the batch until this request is done. Raises the error of one that failed."""
    self._finish(self._request)
    return self._request.result()
