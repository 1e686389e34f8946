"""Several requests at once. They join and leave between steps, and each equals its solo run.

A request waits in a queue, is prefilled a chunk at a time beside the batch, and then takes a slot
and shares its rounds.
"""

import collections
import contextlib
import dataclasses
import itertools
import logging
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from fnx.engine.chunks import Chunks, padded
from fnx.engine.drafting import Drafting
from fnx.engine.prefix_cache import Prefix, PrefixCache
from fnx.engine.programs import Programs, StepResult, context_shapes
from fnx.engine.rehearsals import Rehearsals
from fnx.engine.request import Drawn, OnTokens, Request, Ticket
from fnx.engine.settings import Settings
from fnx.engine.slots import Slots
from fnx.engine.steps import Rows
from fnx.engine.validation import Validator
from fnx.engine.vision import ImageFeed
from fnx.errors import FnxError, check_integer, one_line
from fnx.images.prompts import Encoded, Pictures, Prompt
from fnx.memory.size_classes import SCORE_CHUNK
from fnx.programs.progress import token_bar
from fnx.speculative import Context
from fnx.speculative.logprobs import Logprobs
from fnx.system import interrupts
from fnx.validation.arguments import checked

_IDLE_S = 0.02  # a step's length while every request waits for a compile


@dataclasses.dataclass
class _Prefill:
  request: Request
  chunks: Chunks
  images: ImageFeed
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
  logprobs: Logprobs | None
  depth: int
  requests: dict[int, Request]  # by the rows that they had then


class Batch:
  """Requests that decode together.

  Made by `Engine.batch`. The model runs only in `step`, `run` or a ticket's `result`.
  """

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
    self._rehearsals: Rehearsals | None = None

  def __repr__(self) -> str:
    running = len(self._slots.requests) + bool(self._prefill)
    return f"Batch(width={self._width}, {running} running, {len(self._waiting)} waiting)"

  @checked
  def submit(
    self,
    prompt: Prompt,
    max_tokens: int = 64,
    depth: int = 3,
    temperature: float | None = None,
    seed: int = 0,
    *,
    chat: bool = False,
    template_options: Mapping[str, Any] | None = None,
    images: Pictures = None,
    on_tokens: OnTokens | None = None,
    **settings: Any,
  ) -> Ticket:
    """`add`, with the `Settings` as keywords, and a prompt as `Engine.encode` takes it."""
    settings.update(max_tokens=max_tokens, depth=depth, temperature=temperature, seed=seed)
    chosen = Settings(**settings)
    encode = self._validator.encode
    prompt = encode(prompt, chat=chat, template_options=template_options, images=images)
    return self.add(prompt, chosen, on_tokens)

  @checked
  def add(self, prompt: Prompt, settings: Settings, on_tokens: OnTokens | None = None) -> Ticket:
    """Queues a request. `on_tokens` is called with each step's new tokens."""
    if self._programs.is_retired:
      raise FnxError("the engine's model has changed since this batch was made; make a new one")
    prompt = self._validator.encode(prompt)
    settings = self._validator.completed(settings)
    settings = dataclasses.replace(
      settings,
      max_tokens=self._validator.positions(prompt, settings) - len(prompt) + 1,
      depth=settings.depth if self._drafting.decoder.drafter else 0,
    )
    text = self._validator.reply_text(prompt, settings)
    with self._programs.turn, interrupts.held():
      source = self._programs.new_source()
      request = Request(prompt, settings, source, self._programs.backend, text, on_tokens)
      self._waiting.append(request)
      self._announce()
    return Ticket(request, self._finish, lambda: self._programs.turn)

  @checked
  def prepare(self, depth: int = 3, context: int | None = None) -> None:
    """Compiles now what the usual text requests of this `depth` need. None will exceed `context`.

    From then on any other program is compiled beside the steps. Only requests that need it wait.
    """
    context = context or self._programs.model.config.context_limit
    check_integer("context", context, 1)
    if jax.process_count() > 1:
      raise FnxError("several processes would disagree on when a program is ready")
    self._rehearsals = Rehearsals(self._programs, self._drafting, self._width, context)
    self._rehearsals.run_the_usual(self._chunk, Settings(depth=depth))

  def step(self) -> bool:
    """Feeds one chunk of one prompt, and runs one round for all. Returns whether work remains.

    A chunk that needs an image first takes a step for each stage of the vision tower.
    """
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
      request.report()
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
        if isinstance(error, Exception) and all(request.done for request in requests):
          logging.getLogger("fnx").warning("Tidying after a request failed: %s", one_line(error))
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
        chunks = self._next_chunks(request)
        start = chunks.cached or 0
        chunks.hint(start, chunks.stop(start))

  def _admit(self) -> None:
    while self._waiting and not self._prefill and len(self._slots.requests) < self._width:
      if self._has_old_params and self._slots.requests:
        return  # a step has one set of parameters
      if not (request := self._next_to_begin()):
        return
      with self._all_or_nothing(request):
        self._waiting.remove(request)
        if self._has_old_params:
          self._drafting = dataclasses.replace(self._drafting, source=self._programs.params)
        if not request.done:
          self._prefill = self._start_prefill(request)
        self._announce()
      if not self._prefill:
        request.close()

  def _next_to_begin(self) -> Request | None:
    if not (rehearsals := self._rehearsals):
      return self._waiting[0]
    for request in self._waiting:
      if request.done or rehearsals.is_ready(request, self._next_chunks):
        return request
    if not self._slots.requests:
      time.sleep(_IDLE_S)
    return None

  def _next_chunks(self, request: Request) -> Chunks:
    saved = self._saved_prefix(request)
    return self._chunks(request, len(saved.tokens) if saved else 0)

  def _start_prefill(self, request: Request) -> _Prefill:
    decoder = self._drafting.decoder
    capacity = request.capacity()
    if saved := self._saved_prefix(request):
      request.cached_tokens = len(saved.tokens)
      context = saved.restored(context_shapes(decoder, 1, capacity))
    else:
      context = self._programs.start(decoder, capacity)
    chunks = self._chunks(request, request.cached_tokens)
    images = self._programs.new_feed(request.prompt)
    return _Prefill(request, chunks, images, context, capacity)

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
    start = prefill.position
    if stage := prefill.images.advance(start, chunks.stop(start)):
      request.record_tower_stage(stage)
      return
    width = chunks.width(start)
    images = prefill.images.take(start, chunks.stop(start), width)
    tokens = chunks.take(start)
    echo = request.settings.echo
    prefill.context, step = self._programs.prefill(
      self._drafting, prefill.context, *padded(tokens, width), request.source, echo, images
    )
    logprobs = None
    if echo:
      following, _ = padded(chunks.prompt[start + 1 :][: len(tokens)], width)
      logprobs = jax.device_get(self._logprobs(step.output.logits, following, [request]))
    if prefill.bar is None:  # only now, so that compiling does not count as a wait
      prefill.bar = token_bar("prefill", len(chunks.prompt) - start)
    prefill.bar.update(len(tokens))
    request.record_chunk(len(tokens), step, logprobs)
    if prefill.position in chunks.frontiers and not request.error:
      self._save_prefix(request, request.prompt.cut(prefill.position), prefill.context)

  def _join(self, prefill: _Prefill) -> None:
    request = prefill.request
    cursor = self._validator.cursor(request.prompt, request.settings)
    cursor, step = self._programs.begin(prefill.context, cursor)
    logprobs = self._logprobs(step.output.logits, step.output.tokens, [request])
    request.record_first_token(Drawn.of(step, logprobs))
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
    drawn = Drawn.of(current.step, current.logprobs)
    if chooser := self._drafting.chooser:
      chooser.record_time(self._slots.width, current.depth, current.step.seconds)
    for row, request in current.requests.items():
      if request.done:  # it was cancelled, or ended in the round before
        continue
      request.record_round(drawn, row)
      if chooser and not request.done:  # a reply's end is no miss
        depth = min(current.depth, request.settings.depth)
        chooser.record_drafts(request.misses, int(drawn.emitted.count[row]) - 1, depth)

  def _queue_round(self, unread: int = 0) -> _Round:
    """A row may hold up to `unread` tokens that its request has not seen yet."""
    slots = self._slots
    wishes = [(each.misses, each.settings.depth) for each in slots.requests.values()]
    depth = max(limit for _, limit in wishes)
    if chooser := self._drafting.chooser:
      depth = chooser.choose(slots.width, wishes)
    slots.make_room(unread + depth, expected=len(self._waiting) + bool(self._prefill))
    if self._rehearsals:
      self._rehearsals.anticipate(slots.requests.values())
    slots.rows, step = self._programs.round(self._drafting, slots.rows, depth)
    logprobs = self._logprobs(step.output.logits, step.output.tokens, slots.requests.values())
    return _Round(step, logprobs, depth, dict(slots.requests))

  def _logprobs(self, logits: Any, tokens: Any, requests: Iterable[Request]) -> Logprobs | None:
    """A program of their own, so that a step costs nothing more unless someone asks for them."""
    tops = [each.settings.logprobs for each in requests if each.settings.logprobs is not None]
    return self._programs.logprobs(logits, tokens, max(tops)) if tops else None

  def _may_run_ahead(self, current: _Round) -> bool:
    """Adaptive depth and traces need each round's tokens before the next."""
    if not self._programs.runs_ahead or self._drafting.chooser or self._programs.recorder:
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
    prompt = request.prompt.tokens
    frontiers = set()
    if self._prefixes.budget:
      turns = self._validator.turns
      frontiers.update(self._prefixes.frontiers(len(prompt), cached))
      frontiers.update(at for at in (turns.boundaries(prompt) if turns else ()) if at > cached)
    most = min(self._chunk, SCORE_CHUNK) if request.settings.echo else self._chunk
    streams_experts = self._programs.streams_experts
    return Chunks(prompt, request.source, most, sorted(frontiers), cached, streams_experts)

  @property
  def _has_old_params(self) -> bool:
    return self._drafting.source is not self._programs.params

  def _is_outdated(self, request: Request) -> bool:
    """Whether the engine has taken other weights or code, for which its prefixes now are."""
    has_old_table = request.source.table is not self._programs.table
    return has_old_table or self._has_old_params or self._programs.is_retired

  def _saved_prefix(self, request: Request) -> Prefix | None:
    if self._is_outdated(request) or request.settings.echo:
      return None
    return self._prefixes.longest(request.prompt, self._drafting.name, request.settings.cache_salt)

  def _save_prefix(self, request: Request, fed: Encoded, context: Context) -> None:
    # The device runs on past a request that only the host knows to have ended.
    is_in_step = np.asarray(context.state.length)[0] == len(fed)
    if is_in_step and not self._is_outdated(request):
      shapes = context_shapes(self._drafting.decoder, 1, len(fed))
      try:
        prefix = Prefix.of(fed.tokens, self._drafting.name, context, shapes, fed.images)
        self._prefixes.add(dataclasses.replace(prefix, salt=request.settings.cache_salt))
      except MemoryError as error:
        logging.getLogger("fnx").warning("A prefix was not saved: %s", one_line(error))
