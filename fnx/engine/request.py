"""One request: its progress, and the caller's handle on it."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fnx.engine.programs import Programs, StepResult
from fnx.engine.results import Delta, Found, Generation
from fnx.engine.settings import Completed
from fnx.errors import FnxError, one_line
from fnx.gain import Repeats
from fnx.gain.resting import BACKLOG
from fnx.images.prompts import Encoded
from fnx.memory.size_classes import capacity_for
from fnx.ops.mapped import Reads
from fnx.ple import Counters
from fnx.ple.callback import RowSource
from fnx.prefixes.prefix import Prefix
from fnx.speculative.logprobs import Logprobs
from fnx.text.streaming import ReplyText

OnTokens = Callable[[list[int]], None]

# A request starts with room for this much of its reply, so that most never need to grow.
_HEADROOM = 256


class Drawn(NamedTuple):
  """A step's tokens, on the host."""

  step: StepResult
  emitted: Any  # an `Emitted`, and of a round a `Noted`
  logprobs: Logprobs | None
  sampled_logprobs: Any  # [B, T], if a request wants them


@dataclasses.dataclass
class Siblings:
  """Requests that differ only in their seeds. The first to be prefilled fills this in."""

  prefix: Prefix | None = None
  params: Any = None  # that it holds for
  of_prompt: Found = dataclasses.field(default_factory=Found)
  is_announced: bool = False


class Request:
  """The scheduler records each step here, and only afterwards reports it to the callback."""

  def __init__(
    self,
    programs: Programs,
    prompt: Encoded,
    settings: Completed,
    text: ReplyText | None = None,
    on_tokens: OnTokens | None = None,
    siblings: Siblings | None = None,
  ) -> None:
    self.id = next(programs.request_ids)
    self.prompt = prompt
    self.settings = settings
    self.source = RowSource(programs.table)
    self.siblings = siblings
    self.of_prompt = Found()
    # Otherwise a prefill step runs the model's end only for its last token.
    self.needs_all_logits = settings.needs_every_token or bool(programs.readers)
    self._backend = programs.backend
    self._readers = programs.readers or None  # or a ticket would keep the tower alive
    self.tokens: list[int] = []
    self.finish_reason: str | None = None
    self.error: BaseException | None = None
    self.cached_tokens = 0
    self.prefilled_tokens = 0
    self.least_capacity = 0
    self.seconds = {"compile_s": 0.0, "prefill_s": 0.0, "decode_s": 0.0}
    # The tokens that a resting head has not seen, each with the trunk's streams.
    self.backlog: collections.deque[tuple[int, np.ndarray]] = collections.deque(maxlen=BACKLOG)
    self.is_announced = False  # whether its first rows are being gathered
    self.unreported: collections.deque[Callable[[], None]] = collections.deque()
    self._on_tokens = on_tokens
    self._text = text
    self._of_reply = Found()
    self._sampled_logprobs: list[float] = []
    self._read = 0  # tokens that `read` has given out
    self._drafted: list[int] = []  # in each round, as is the next
    self._accepted: list[int] = []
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

  @functools.cached_property
  def repeats(self) -> Repeats:
    return Repeats(self.prompt.tokens)

  def capacity(self, ahead: int | None = None) -> int:
    """Of caches that hold its tokens and `ahead` more."""
    reply = len(self.tokens) + (_HEADROOM if ahead is None else ahead)
    held = len(self.prompt) + min(reply, self.settings.max_tokens - 1)
    return max(capacity_for(held), self.least_capacity)

  def charge(self, phase: str, step: StepResult) -> None:
    """Each request in a step is charged all of it."""
    self.seconds[phase] += step.seconds
    self._expert_reads += step.expert_reads

  def record_chunk(self, step: StepResult, logprobs: Logprobs | None, row: int, count: int) -> None:
    """With `echo`, the step has every token's logits, and `logprobs` are of the tokens after."""
    self.prefilled_tokens += count
    stop = self.cached_tokens + self.prefilled_tokens
    is_finite = np.asarray(step.output.finite)[row, :count]
    if not is_finite.all():
      self.error = step.failure(stop - len(is_finite) + int(is_finite.argmin()), self.source)
    is_last = stop == len(self.prompt)
    self.of_prompt.add_logprobs(logprobs, row, count - is_last, self.settings.logprobs)
    if self.settings.routing:
      self.of_prompt.experts.append(np.asarray(step.output.experts)[row, :count])
    self._queue_reads(step, row, stop - count, stop)

  def record_round(self, drawn: Drawn, row: int) -> None:
    before = len(self.tokens)
    self.record_tokens(drawn, row)
    kept = len(self.tokens) - before
    self._drafted.append(int(drawn.emitted.drafted[row]))
    self._accepted.append(max(kept - 1, 0))
    if (streams := drawn.emitted.streams) is not None:
      self.backlog.extend(zip(self.tokens[before - 1 : -1], streams[row], strict=False))
    if self.settings.routing:
      self._of_reply.experts.append(drawn.emitted.experts[row, :kept])
    start = len(self.prompt) + before - 1
    self._queue_reads(drawn.step, row, start, start + kept)

  def record_tokens(self, drawn: Drawn, row: int) -> None:
    settings = self.settings
    emitted = drawn.emitted
    start = len(self.tokens)
    self.tokens += emitted.tokens[row, : emitted.count[row]].tolist()
    has_stopped = self._cut_at_a_stop_string()
    new = self.tokens[start:]
    self._of_reply.add_logprobs(drawn.logprobs, row, len(new), settings.logprobs)
    if settings.sampled_logprobs:
      self._sampled_logprobs += drawn.sampled_logprobs[row, : len(new)].tolist()
    if new and self._on_tokens:
      self.unreported.append(functools.partial(self._on_tokens, new))
    if emitted.failed[row] and not has_stopped:
      self.error = drawn.step.failure(len(self.prompt) + len(self.tokens) - 1, self.source)
    elif has_stopped or new[-1] in settings.stop_tokens:
      self.finish_reason = "stop"
    elif len(self.tokens) == settings.max_tokens:
      self.finish_reason = "length"

  def fail(self, cause: BaseException) -> None:
    """For a step that was broken off, and may have consumed this request's state."""
    if not self.done:
      kind = "" if isinstance(cause, FnxError) else f"its step raised {type(cause).__name__}: "
      self.error = FnxError(f"the request failed: {kind}{one_line(cause)}")
      self.error.__cause__ = cause

  def report(self) -> None:
    """Makes the calls that its steps have left, once and in order, even if one steps too."""
    if self._is_reporting:
      return
    self._is_reporting = True
    try:
      while self.unreported:
        self.unreported.popleft()()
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
      self.siblings = None
      self.backlog.clear()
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
    settings = self.settings
    has_logprobs = settings.logprobs is not None
    depths = np.arange(max(self._drafted, default=0))
    return Generation(
      tokens=list(self.tokens),
      text=self._text.whole(self.tokens) if self._text else None,
      finish_reason=self.finish_reason,
      prompt_tokens=len(self.prompt),
      cached_tokens=self.cached_tokens,
      prefilled_tokens=self.prefilled_tokens,
      rounds=len(self._drafted),
      drafted=sum(self._drafted),
      accepted=sum(self._accepted),
      drafted_by_depth=np.less.outer(depths, self._drafted).sum(1).tolist(),
      accepted_by_depth=np.less.outer(depths, self._accepted).sum(1).tolist(),
      logprobs=list(self._of_reply.logprobs) if has_logprobs else None,
      top_logprobs=list(self._of_reply.top_logprobs) if has_logprobs else None,
      prompt_logprobs=list(self.of_prompt.logprobs) if settings.echo else None,
      prompt_top_logprobs=list(self.of_prompt.top_logprobs) if settings.echo else None,
      sampled_logprobs=list(self._sampled_logprobs) if settings.sampled_logprobs else None,
      sampling={"temperature": 0.0} | settings.sampling,
      **{**self.facts(), **vars(self.source.counters), **vars(self._expert_reads), **self.seconds},
    )

  def facts(self) -> dict[str, Any]:
    """The fields that a `Generation` shares with `Scores`."""
    facts: dict[str, Any] = {"backend": self._backend.name, "arithmetic": self._backend.arithmetic}
    if self.settings.routing:
      table = self.source.table
      config = table.config
      none = np.zeros((0, len(config.layer_types), config.num_experts_per_tok), np.int32)
      experts = np.concatenate([none, *self.of_prompt.experts, *self._of_reply.experts])
      facts |= {"experts": experts, "table_rows": table.row_ids(self.fed.tokens[: len(experts)])}
    return facts | {"request_id": self.id}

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
      self._of_reply.logprobs[new] if has_logprobs else None,
      self._of_reply.top_logprobs[new] if has_logprobs else None,
      result,
    )

  def _queue_reads(self, step: StepResult, row: int, start: int, stop: int) -> None:
    """Of the tokens from `start` up to `stop`, which the step has run and kept."""
    if self._readers and stop > start and not self.error:
      own = [reading for reading in step.readings if reading.row == row]
      fed = self.fed.cut(stop)
      self.unreported += self._readers.calls(own, self.id, self.source.table, fed, start)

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

  def __init__(self, request: Request, finish: Callable[[], None], turn: Callable[[], Any]) -> None:
    self._request = request
    self._finish = finish
    self._turn = turn

  def __repr__(self) -> str:
    request = self._request
    state = "failed" if request.error else request.finish_reason or "running"
    return f"Ticket({len(request.tokens)} of {request.settings.max_tokens} tokens, {state})"

  @property
  def request_id(self) -> int:
    """As a `Read` is told. An engine counts its requests from 0."""
    return self._request.id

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
    self._finish()
    return self._request.result()
