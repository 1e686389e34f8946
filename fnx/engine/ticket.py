"""One request in flight."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

from fnx.engine.adaptive import Acceptance
from fnx.engine.generation import Generation
from fnx.engine.programs import Ran
from fnx.engine.requests import Request
from fnx.errors import FnxError, one_line
from fnx.ops.mapped import Reads
from fnx.ple import Counters, Prefetcher, Table
from fnx.speculative import Emitted
from fnx.text.tokenizer import Tokenizer


def failure(position: int, ran: Ran, row: int = 0) -> FnxError:
  """Why a batch row's logits at `position` are not finite."""
  causes = [("the n-gram table", ran.errors.get(row))]
  causes += [("the experts", files.error()) for files in ran.expert_files]
  for what, cause in causes:
    if cause:
      error = FnxError(f"{what} could not be read: {one_line(cause)}")
      error.__cause__ = cause
      return error
  return FnxError(
    f"the logits at position {position} are not finite; the weights may hold NaN or infinity"
  )


class Job:
  """The batch's books on a request."""

  def __init__(self, request: Request, tokenizer: Tokenizer | None, table: Table) -> None:
    self.request = request
    self._tokenizer = tokenizer
    self.tokens: list[int] = []
    self.finish_reason: str | None = None
    self.error: Exception | None = None
    self.cached_tokens = self.prefilled_tokens = self.rounds = self.drafted = 0
    self.acceptance = Acceptance()
    self.seconds = {"compile_s": 0.0, "prefill_s": 0.0, "decode_s": 0.0}
    self.expert_reads = Reads()
    self.rows = Prefetcher(table)
    self.announced = self._settled = False

  @property
  def done(self) -> bool:
    return bool(self.finish_reason or self.error)

  def settle(self) -> None:
    """Closes the books of a request that is done, and logs them."""
    if self.done and not self._settled:
      self._settled = True
      self.rows.close()
      ending = f"error: {one_line(self.error)}" if self.error else self.finish_reason
      logging.getLogger("fnx").info(
        "request done (%s): prompt_tokens=%d new_tokens=%d %s",
        *(ending, len(self.request.prompt), len(self.tokens), self.rows.counters),
      )

  def charge(self, phase: str, ran: Ran) -> None:
    """Each request in a step is charged all of it."""
    self.seconds[phase] += ran.seconds
    self.expert_reads += ran.expert_reads

  def deliver(self, emitted: Emitted, ran: Ran, row: int = 0) -> None:
    request = self.request
    new = emitted.tokens[row, : emitted.count[row]].tolist()
    self.tokens += new
    self.drafted += int(emitted.drafted[row])
    if emitted.failed[row]:
      self.error = failure(len(request.prompt) + len(self.tokens) - 1, ran, row)
    elif request.stops[new[-1]]:
      self.finish_reason = "stop"
    elif len(self.tokens) == request.max_tokens:
      self.finish_reason = "length"
    if new and request.on_tokens:
      try:
        request.on_tokens(new)
      except Exception as error:  # one caller's fault must not end the others' requests
        self.error = error

  def generation(self) -> Generation:
    assert self.finish_reason
    return Generation(
      tokens=list(self.tokens),
      text=self._tokenizer.decode(self.tokens) if self._tokenizer else None,
      finish_reason=self.finish_reason,
      prompt_tokens=len(self.request.prompt),
      cached_tokens=self.cached_tokens,
      prefilled_tokens=self.prefilled_tokens,
      rounds=self.rounds,
      drafted=self.drafted,
      accepted=max(len(self.tokens) - 1 - self.rounds, 0),
      **{**vars(self.rows.counters), **vars(self.expert_reads), **self.seconds},
    )


class Ticket:
  """The caller's handle on a request that was submitted to a `Batch`."""

  def __init__(self, job: Job, step: Callable[[], bool], turn: AbstractContextManager) -> None:
    self._job = job
    self._step = step
    self._turn = turn

  @property
  def tokens(self) -> list[int]:
    """Those emitted so far."""
    return list(self._job.tokens)

  @property
  def done(self) -> bool:
    return self._job.done

  @property
  def counters(self) -> Counters:
    """The request's table rows so far. A prefetch shows once it is claimed or dropped."""
    return dataclasses.replace(self._job.rows.counters)

  def cancel(self) -> None:
    """The result keeps the tokens so far, with the reason "cancelled"."""
    if not self.done:
      self._job.finish_reason = "cancelled"

  def result(self) -> Generation:
    """Steps the batch until this request is done. Raises the error of one that failed."""
    while not self.done:
      self._step()
    with self._turn:
      self._job.settle()
    if self._job.error:
      raise self._job.error
    return self._job.generation()
