"""Several requests at once. They join and leave between steps, and each equals its solo run.

A request waits in a queue, is prefilled a chunk at a time beside the batch, and then takes a slot
and shares its rounds.
"""

import collections
import contextlib
import dataclasses
import itertools
import logging
import traceback
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from tqdm import tqdm

from fnx.engine.chunks import Chunks, padded, token_bar
from fnx.engine.drafting import Drafting
from fnx.engine.prefix_cache import Prefix, PrefixCache
from fnx.engine.programs import Programs, Rows, StepResult, context_shapes
from fnx.engine.request import OnTokens, Request, Ticket
from fnx.engine.slots import Slots
from fnx.engine.validation import Prompt, Validator
from fnx.errors import one_line
from fnx.memory.size_classes import width_for
from fnx.speculative import Context
from fnx.system import interrupts
from fnx.validation.arguments import checked


@dataclasses.dataclass
class _Prefill:
  request: Request
  chunks: Chunks
  context: Context
  capacity: int
  bar: tqdm | None = None

  @property
  def position(self) -> int:
    return self.request.cached_tokens + self.request.prefilled_tokens

  @property
  def is_finished(self) -> bool:
    return self.position == len(self.chunks.prompt)


@dataclasses.dataclass(frozen=True)
class _Round:
  step: StepResult
  depth: int
  requests: dict[int, Request]  # by the rows that they had then


class Batch:
  """Made by `Engine.batch`. The model runs only in `step`, `run` or a ticket's `result`."""

  def __init__(
    self,
    validator: Validator,
    programs: Programs,
    prefixes: PrefixCache,
    drafting: Drafting,
    width: int,
    chunk: int,
  ) -> None:
    self._validator = validator
    self._programs = programs
    self._prefixes = prefixes
    self._drafting = drafting
    self._width = width
    self._chunk = chunk
    self._waiting: collections.deque[Request] = collections.deque()
    self._prefill: _Prefill | None = None
    self._slots = Slots(programs, drafting.decoder, width)
    self._ahead: _Round | None = None  # queued, with its tokens still unread
    self._to_report: dict[Request, None] = {}

  @checked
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
    on_tokens: OnTokens | None = None,
  ) -> Ticket:
    """Queues text or token ids to continue. A setting left at None comes from the checkpoint.

    `on_tokens` is called with each step's new tokens. A reply also ends at the context limit.
    """
    settings = self._validator.settings(
      self._validator.encode(prompt, chat=chat),
      max_tokens=max_tokens,
      depth=depth,
      has_drafter=bool(self._drafting.decoder.drafter),
      stop_tokens=stop_tokens,
      seed=seed,
      temperature=temperature,
      top_k=top_k,
      top_p=top_p,
      min_p=min_p,
      presence_penalty=presence_penalty,
    )
    tokenizer = self._validator.tokenizer
    with self._programs.turn, interrupts.held():
      request = Request(settings, self._programs.new_source(), tokenizer, on_tokens)
      self._waiting.append(request)
      self._announce()
    return Ticket(request, self._finish)

  def step(self) -> bool:
    """Feeds one chunk of one prompt, and runs one round for all. Returns whether work remains."""
    with self._programs.turn:
      self._report_and_retire()
      self._admit()
      self._advance_prompt()
      self._report_and_retire()
      if self._slots.requests:
        with self._all_or_nothing(*self._slots.requests.values()):
          self._round()
      self._report_and_retire()
      return bool(self._waiting or self._prefill or self._slots.requests)

  def run(self) -> None:
    """Steps until every request is done."""
    while self.step():
      pass

  def _finish(self, request: Request) -> None:
    while not request.done:
      self.step()
    with self._programs.turn:
      self._report_and_retire()
      request.close()

  @contextlib.contextmanager
  def _all_or_nothing(self, *requests: Request) -> Iterator[None]:
    """Ctrl-C waits for the end. If anything else breaks in, these requests fail and no others."""
    compiled_before = self._programs.compile_s
    with interrupts.held():
      try:
        yield
      except BaseException as error:
        for request in requests:
          request.fail(error)
        traceback.clear_frames(error.__traceback__)  # they hold device memory
        if not isinstance(error, Exception):
          raise
      finally:
        for request in requests:
          request.charge_compiling(self._programs.compile_s - compiled_before)
          if request.unreported:
            self._to_report[request] = None

  def _announce(self) -> None:
    """Starts to gather for those next in line. A long queue must not fill the memory with rows."""
    for request in itertools.islice(self._waiting, self._width):
      if not (request.done or request.is_announced):
        request.is_announced = True
        saved = self._saved_prefix(request)
        start = len(saved.tokens) if saved else 0
        chunks = self._chunks(request, start)
        chunks.hint(start, chunks.stop(start))

  def _admit(self) -> None:
    while self._waiting and not self._prefill and len(self._slots.requests) < self._width:
      request = self._waiting[0]
      with self._all_or_nothing(request):
        self._waiting.popleft()
        if not request.done:
          self._prefill = self._start_prefill(request)
        self._announce()
      if not self._prefill:
        request.close()

  def _start_prefill(self, request: Request) -> _Prefill:
    decoder = self._drafting.decoder
    capacity = request.capacity()
    if saved := self._saved_prefix(request):
      request.cached_tokens = len(saved.tokens)
      context = saved.restored(context_shapes(decoder, 1, capacity))
    else:
      context = self._programs.start(decoder, capacity)
    return _Prefill(request, self._chunks(request, request.cached_tokens), context, capacity)

  def _advance_prompt(self) -> None:
    if not (prefill := self._prefill):
      return
    with self._all_or_nothing(prefill.request):
      if self._ahead:
        self._ahead.step.wait()  # or its time would count as the prompt's
      if not prefill.is_finished:
        self._feed_chunk(prefill)
      if prefill.is_finished and not prefill.request.done:
        self._join(prefill)

  def _feed_chunk(self, prefill: _Prefill) -> None:
    request = prefill.request
    chunks = prefill.chunks
    tokens = chunks.take(prefill.position)
    prefill.context, step = self._programs.prefill(
      self._drafting, prefill.context, *padded(tokens, chunks.width), request.source
    )
    if prefill.bar is None:  # only now, so that compiling does not count as a wait
      prefill.bar = token_bar("prefill", len(chunks.prompt) - prefill.position)
    prefill.bar.update(len(tokens))
    request.record_chunk(len(tokens), np.asarray(prefill.context.logits), step)
    if prefill.position in chunks.frontiers and not request.error:
      self._save_prefix(request, chunks.prompt[: prefill.position], prefill.context)

  def _join(self, prefill: _Prefill) -> None:
    request = prefill.request
    cursor = request.settings.cursor(self._drafting.min_confidence)
    cursor, step = self._programs.begin(prefill.context, cursor)
    request.record_first_token(jax.device_get(step.output), step)
    if not request.done:
      row = Rows(prefill.context, cursor, self._programs.numbers([request.source]))
      self._slots.join(request, row, prefill.capacity, expected=len(self._waiting))
      self._end_prefill()

  def _end_prefill(self) -> None:
    if self._prefill and self._prefill.bar is not None:
      self._prefill.bar.close()
    self._prefill = None

  def _round(self) -> None:
    current = self._ahead or self._queue_round()
    self._ahead = None
    if self._may_run_ahead(current):
      self._ahead = self._queue_round(unread=current.depth + 1)
    emitted = jax.device_get(current.step.wait())
    if chooser := self._drafting.chooser:
      chooser.record(self._slots.width, current.depth, current.step.seconds)
    for row, request in current.requests.items():
      if not request.done:  # else it was cancelled, or ended in the round before
        request.record_round(emitted, row, current.depth, current.step)

  def _queue_round(self, unread: int = 0) -> _Round:
    """A row may hold up to `unread` tokens that its request has not seen yet."""
    slots = self._slots
    wishes = [(each.acceptance, each.settings.depth) for each in slots.requests.values()]
    depth = max(limit for _, limit in wishes)
    if chooser := self._drafting.chooser:
      depth = chooser.choose(slots.width, wishes)
    slots.make_room(unread + depth, expected=len(self._waiting) + bool(self._prefill))
    slots.rows, step = self._programs.round(self._drafting, slots.rows, depth)
    return _Round(step, depth, dict(slots.requests))

  def _may_run_ahead(self, current: _Round) -> bool:
    """A GPU would idle while the host reads tokens. Adaptive depth and traces need them first."""
    if not self._programs.backend.is_remote or self._drafting.chooser or self._programs.recorder:
      return False
    left = (each.settings.max_tokens - len(each.tokens) for each in self._slots.requests.values())
    return max(left) > current.depth + 1

  def _report_and_retire(self) -> None:
    """Callbacks run only here, where nothing is half done. So they may raise, cancel or wait."""
    for request in list(self._to_report):
      request.report()
      if not request.unreported:
        self._to_report.pop(request, None)
    if self._prefill and (request := self._prefill.request).done:
      with self._all_or_nothing():
        self._end_prefill()
        request.close()
    while leaving := [row for row, each in self._slots.requests.items() if each.done]:
      with self._all_or_nothing(*self._slots.requests.values()):
        self._leave(leaving[0])

  def _leave(self, row: int) -> None:
    request = self._slots.requests[row]
    try:
      if ahead := self._ahead:
        if all(each.done for each in ahead.requests.values()):
          self._ahead = None
        ahead.step.wait()  # it may still read this request's rows of the table
      if self._prefixes.budget and not request.error:
        self._save_prefix(request, request.fed, self._slots.context_of(row))
    finally:
      self._slots.leave(row)
      request.close()

  def _chunks(self, request: Request, cached: int) -> Chunks:
    prompt = request.settings.prompt
    frontiers = self._prefixes.frontiers(len(prompt), cached)
    width = width_for(len(prompt) - cached, self._chunk)
    return Chunks(prompt, request.source, width, frontiers if self._prefixes.budget else [])

  def _saved_prefix(self, request: Request) -> Prefix | None:
    if request.source.table is not self._programs.table:  # `use_table` came after it
      return None
    return self._prefixes.longest(request.settings.prompt, self._drafting.name)

  def _save_prefix(self, request: Request, tokens: np.ndarray, context: Context) -> None:
    # The device runs on past a request that only the host knows to have ended.
    is_in_step = np.asarray(context.state.length)[0] == len(tokens)
    if is_in_step and request.source.table is self._programs.table:
      shapes = context_shapes(self._drafting.decoder, 1, len(tokens))
      try:
        self._prefixes.add(Prefix.of(tokens, self._drafting.name, context, shapes))
      except MemoryError as error:
        logging.getLogger("fnx").warning("A prefix was not saved: %s", one_line(error))
