"""Several requests at once. They join and leave between steps, and each equals its solo run."""

import collections
import itertools
from collections.abc import Callable, Iterable

import jax
import numpy as np

from fnx.engine.adaptive import DepthChooser
from fnx.engine.prefill import Prefill, Setup
from fnx.engine.requests import Intake, Prompt, Request
from fnx.engine.seats import Seats
from fnx.engine.ticket import Job, Ticket
from fnx.errors import check_integer
from fnx.speculative import Cursor

DEEPEST = 15
# With adaptive depth, drafting stops once a draft's chance of being reached and kept falls to this.
_MIN_CONFIDENCE = 0.1


class Batch:
  """Made by `Engine.batch`. The model runs only in `step`, `run` or a ticket's `result`."""

  def __init__(
    self, intake: Intake, setup: Setup, width: int, chooser: DepthChooser | None
  ) -> None:
    self._intake, self._setup, self._width, self._chooser = intake, setup, width, chooser
    self._waiting: collections.deque[Job] = collections.deque()
    self._prefill: Prefill | None = None
    self._seats = Seats(setup.programs, setup.decoder)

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
    job, request = prefill.job, prefill.job.request
    if prefill.finished and not job.done:
      self._prefill, threshold = None, _MIN_CONFIDENCE if self._chooser else 0.0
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
    setup, seats = self._setup, self._seats
    wishes = [(job.acceptance, job.request.depth) for job in seats.jobs.values()]
    depth = max(limit for _, limit in wishes)
    if self._chooser:
      depth = self._chooser.choose(seats.width, wishes)
    seats.make_room(depth)
    sources = {row: job.rows for row, job in seats.jobs.items()}
    ran = setup.programs.round(
      setup.decoder, setup.params, seats.context, seats.cursor, depth, sources
    )
    seats.context, seats.cursor, emitted = ran.outputs
    emitted = jax.device_get(emitted)
    if self._chooser:
      self._chooser.record(seats.width, depth, ran.seconds)

    for row, job in seats.jobs.items():
      if job.done:  # cancelled since the round began
        continue
      job.rounds += 1
      job.charge("decode_s", ran)
      job.deliver(emitted, ran, row)
      job.acceptance.record(int(emitted.count[row]) - 1, min(depth, job.request.depth))
      if job.finish_reason and not job.error:
        setup.remember(np.concatenate([job.request.prompt, job.tokens[:-1]]), seats.context, row)
    seats.release_finished()
