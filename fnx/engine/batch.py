"""Several requests at once. They join and leave between steps, and each equals its solo run."""

import collections
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np

from fnx.engine.adaptive import DepthChooser
from fnx.engine.prefill import Prefill, Setup
from fnx.engine.programs import Queued
from fnx.engine.requests import Intake, Prompt, Request
from fnx.engine.seats import Seats
from fnx.engine.ticket import Job, Ticket
from fnx.errors import check_integer
from fnx.speculative import Cursor

DEEPEST = 15
# With adaptive depth, drafting stops once a draft's chance of being reached and kept falls to this.
_MIN_CONFIDENCE = 0.1


class _Round(NamedTuple):
  step: Queued
  depth: int
  jobs: dict[int, Job]  # by row


class Batch:
  """Made by `Engine.batch`. The model runs only in `step`, `run` or a ticket's `result`."""

  def __init__(
    self, intake: Intake, setup: Setup, width: int, chooser: DepthChooser | None
  ) -> None:
    self._intake = intake
    self._setup = setup
    self._width = width
    self._chooser = chooser
    self._waiting: collections.deque[Job] = collections.deque()
    self._prefill: Prefill | None = None
    self._seats = Seats(setup.programs, setup.decoder)
    self._ahead: _Round | None = None  # queued, with its tokens still unread

  def submit(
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
    chat: bool = False,
    on_tokens: Callable[[list[int]], None] | None = None,
  ) -> Ticket:
    """Queues text or token ids to continue. A setting left at None comes from the checkpoint.

    `on_tokens` is called with each step's new tokens. A reply also ends at the context limit.
    """
    intake = self._intake
    check_integer("max_tokens", max_tokens, 1)
    check_integer("depth", depth, 0, DEEPEST)
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "presence_penalty": presence_penalty}
    ids = intake.encode(prompt, chat=chat)
    request = Request(
      prompt=ids,
      # The last token is drawn but not fed, so it needs no position.
      max_tokens=min(max_tokens, intake.config.context_limit - len(ids) + 1),
      depth=depth if self._setup.decoder.drafter else 0,
      sampling=intake.sampling(seed, temperature=temperature, **filters),
      stops=intake.stops(stop_tokens),
      on_tokens=on_tokens,
    )
    programs = self._setup.programs
    job = Job(request, intake.tokenizer, programs.gather.table)
    with programs.turn:
      self._waiting.append(job)
      self._announce()
    return Ticket(job, self.step, programs.turn)

  def step(self) -> bool:
    """Feeds one piece of one prompt, and runs one round for all. Returns whether work remains."""
    programs = self._setup.programs
    with programs.turn:
      compiled_before = programs.compile_s
      before = self._present()
      self._seats.release_finished()
      self._admit()
      present = self._present()
      self._advance_prompt()
      self._seats.release_finished()  # a callback may have cancelled a request
      if self._seats.jobs:
        self._round()
      for job in present:
        job.seconds["compile_s"] += programs.compile_s - compiled_before
      if self._ahead and any(job.done for job in (*before, *present)):
        programs.finish()  # the queued round may still read their rows of the table
        if all(job.done for job in self._ahead.jobs.values()):
          self._ahead = None
      for job in (*before, *present):
        job.settle()
      return bool(self._waiting or self._prefill or self._seats.jobs)

  def run(self) -> None:
    """Steps until every request is done."""
    while self.step():
      pass

  def _present(self) -> list[Job]:
    return [*self._seats.jobs.values(), *([self._prefill.job] if self._prefill else [])]

  def _announce(self) -> None:
    """Only those next in line, so that a long queue does not fill the memory with rows."""
    for job in itertools.islice(self._waiting, self._width):
      if not job.done:
        self._setup.announce(job)

  def _admit(self) -> None:
    if self._prefill and self._prefill.job.done:
      self._prefill = None
    while self._waiting and not self._prefill and len(self._seats.jobs) < self._width:
      if (job := self._waiting.popleft()).done:
        job.settle()
      else:
        self._prefill = Prefill(self._setup, job)
      self._announce()

  def _advance_prompt(self) -> None:
    if not (prefill := self._prefill):
      return
    if not prefill.finished:
      prefill.step()
    job = prefill.job
    request = prefill.job.request
    if prefill.finished and not job.done:
      self._prefill = None
      threshold = _MIN_CONFIDENCE if self._chooser else 0.0
      cursor = Cursor.of(
        request.sampling, request.stops, request.max_tokens, request.depth, threshold
      )
      ran = self._setup.programs.begin(prefill.context, cursor)
      cursor, emitted = ran.outputs
      job.charge("prefill_s", ran)
      job.deliver(jax.device_get(emitted), ran)
      if not job.done:
        self._seats.join(job, prefill.context, cursor, prefill.capacity)

  def _round(self) -> None:
    setup = self._setup
    seats = self._seats
    current = self._ahead or self._queue_round()
    self._ahead = self._queue_round(current.depth + 1) if self._may_run_ahead(current) else None
    setup.programs.finish(current.step)
    ran = current.step.ran
    assert ran
    emitted = jax.device_get(ran.outputs[2])
    if self._chooser:
      self._chooser.record(seats.width, current.depth, ran.seconds)

    seat_of = {job: row for row, job in seats.jobs.items()}  # rows may have moved since
    for row, job in current.jobs.items():
      if job.done:  # cancelled, or finished in the round before
        continue
      job.rounds += 1
      job.charge("decode_s", ran)
      job.deliver(emitted, ran, row)
      job.acceptance.record(int(emitted.count[row]) - 1, min(current.depth, job.request.depth))
      # A round leaves a row that has ended as it is, but the device knows of no cancelling.
      is_overtaken = self._ahead and job.finish_reason == "cancelled"
      if job.finish_reason and not job.error and not is_overtaken:
        fed = np.concatenate([job.request.prompt, job.tokens[:-1]])
        setup.remember(fed, seats.context, seat_of[job])
    seats.release_finished()

  def _queue_round(self, unread: int = 0) -> _Round:
    """A row may hold up to `unread` tokens that its job has not seen yet."""
    setup = self._setup
    seats = self._seats
    wishes = [(job.acceptance, job.request.depth) for job in seats.jobs.values()]
    depth = max(limit for _, limit in wishes)
    if self._chooser:
      depth = self._chooser.choose(seats.width, wishes)
    seats.make_room(unread + depth)
    sources = {row: job.rows for row, job in seats.jobs.items()}
    step = setup.programs.round(
      setup.decoder, setup.params, seats.context, seats.cursor, depth, sources
    )
    seats.context, seats.cursor, _ = step.outputs
    return _Round(step, depth, dict(seats.jobs))

  def _may_run_ahead(self, current: _Round) -> bool:
    """A GPU would idle while the host reads tokens. Adaptive depth and traces need them first."""
    programs = self._setup.programs
    if not programs.backend.is_remote or self._chooser or programs.recorder:
      return False
    jobs = self._seats.jobs.values()
    return any(len(job.tokens) + current.depth + 1 < job.request.max_tokens for job in jobs)
