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
from collections.abc import Callable, Iterator, Mapping
from typing import Any, overload

import jax
from tqdm import tqdm

from fnx.engine.drafting import Drafting
from fnx.engine.prefill import Prefill, feed
from fnx.engine.prefix_cache import PrefixCache
from fnx.engine.programs import Programs
from fnx.engine.rehearsals import Rehearsals
from fnx.engine.request import Drawn, OnTokens, Request, Siblings, Ticket
from fnx.engine.resuming import Resumer
from fnx.engine.rounds import Rounds
from fnx.engine.settings import Settings
from fnx.engine.slots import Slots
from fnx.engine.steps import Rows
from fnx.engine.validation import Validator
from fnx.errors import FnxError, one_line
from fnx.images.prompts import Pictures, Prompt
from fnx.model import Params, Parts
from fnx.programs.progress import token_bar
from fnx.speculative import Context
from fnx.system import interrupts
from fnx.validation.arguments import Positive, checked

_IDLE_S = 0.02  # a step's length while every request waits for a compile


@dataclasses.dataclass
class _Joining:
  prefill: Prefill
  context: Context
  bar: tqdm


class Batch:
  """Requests that decode together.

  Made by `Engine.batch`. The model runs only in `step`, `run` or a ticket's `result`.
  """

  def __init__(
    self,
    validator: Validator,
    programs: Programs,
    prefixes: PrefixCache,
    choose_drafting: Callable[[Params, Parts], Drafting],
    width: int,
    chunk: int,
  ) -> None:
    self._validator = validator
    self._programs = programs
    self._choose_drafting = lambda: choose_drafting(programs.params, programs.parts)
    self._resumer = Resumer(validator, programs, prefixes, self._choose_drafting(), chunk)
    self._width = width
    self._waiting: collections.deque[Request] = collections.deque()
    self._joining: _Joining | None = None
    self._slots = Slots(programs, self._drafting.decoder, width)
    self._rounds = Rounds(programs, self._slots)
    self._to_report: dict[Request, None] = {}
    self._rehearsals: Rehearsals | None = None

  @property
  def _drafting(self) -> Drafting:
    return self._resumer.drafting

  def __repr__(self) -> str:
    running = len(self._slots.requests) + bool(self._joining)
    return f"Batch(width={self._width}, {running} running, {len(self._waiting)} waiting)"

  @overload
  def submit(self, *arguments: Any, n: None = None, **settings: Any) -> Ticket: ...
  @overload
  def submit(self, *arguments: Any, n: int, **settings: Any) -> list[Ticket]: ...
  @checked  # type: ignore[misc]
  def submit(
    self,
    prompt: Prompt,
    max_tokens: int = 64,
    depth: int | None = None,
    temperature: float | None = None,
    seed: int = 0,
    *,
    chat: bool = False,
    template_options: Mapping[str, Any] | None = None,
    images: Pictures = None,
    on_tokens: OnTokens | None = None,
    n: int | None = None,
    **settings: Any,
  ) -> Ticket | list[Ticket]:
    """`add`, with the `Settings` as keywords, and a prompt as `Engine.encode` takes it.

    With `n` it gives a list of that many tickets, which share one prefill. The i-th has `seed` + i.
    """
    settings.update(max_tokens=max_tokens, depth=depth, temperature=temperature, seed=seed)
    chosen = Settings(**settings)
    encode = self._validator.encode
    prompt = encode(prompt, chat=chat, template_options=template_options, images=images)
    if n is None:
      return self.add(prompt, chosen, on_tokens)
    self._validator.check_replies(n, chosen, on_tokens)
    siblings = Siblings() if n > 1 else None
    seeded = [dataclasses.replace(chosen, seed=(seed + i) % 2**64) for i in range(n)]
    return [self._add(prompt, each, None, siblings) for each in seeded]

  @checked
  def add(self, prompt: Prompt, settings: Settings, on_tokens: OnTokens | None = None) -> Ticket:
    """Queues a request. `on_tokens` is called with each step's new tokens."""
    return self._add(prompt, settings, on_tokens, None)

  def _add(
    self, prompt: Prompt, settings: Settings, on_tokens: OnTokens | None, siblings: Siblings | None
  ) -> Ticket:
    if self._programs.is_retired:
      raise FnxError("the engine's model has changed since this batch was made; make a new one")
    prompt = self._validator.encode(prompt)
    settings = self._validator.completed(settings)
    settings = dataclasses.replace(
      settings,
      max_tokens=self._validator.positions(prompt, settings) - len(prompt) + 1,
      depth=self._drafting.depth_for(settings.depth),
    )
    text = self._validator.reply_text(prompt, settings)
    with self._programs.turn, interrupts.held():
      request = Request(self._programs, prompt, settings, text, on_tokens, siblings)
      self._waiting.append(request)
      self._announce()
    return Ticket(request, lambda: self._finish(request), lambda: self._programs.turn)

  @checked
  def prepare(self, depth: int | None = None, context: Positive | None = None) -> None:
    """Compiles now what the usual text requests of this `depth` need. None will exceed `context`.

    From then on any other program is compiled beside the steps. Only requests that need it wait.
    """
    context = context or self._programs.model.config.context_limit
    if jax.process_count() > 1:
      raise FnxError("several processes would disagree on when a program is ready")
    self._rehearsals = Rehearsals(self._programs, self._drafting, self._width, context)
    usual = Settings(depth=self._drafting.depth_for(depth))
    self._rehearsals.run_the_usual(self._resumer.chunk, usual)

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
          if self._rehearsals:
            self._rehearsals.anticipate(self._slots.requests.values())
          expected = len(self._waiting) + bool(self._joining)
          has_room = len(self._slots.requests) < self._width
          self._rounds.advance(self._drafting, expected, may_loop=not (expected and has_room))
      self._report_and_retire()
      return bool(self._waiting or self._joining or self._slots.requests)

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
          request.seconds["compile_s"] += self._programs.compile_s - compiled_before
          if request.unreported:
            self._to_report[request] = None

  def _announce(self) -> None:
    """Starts to gather for those next in line. A long queue must not fill the memory with rows."""
    for request in itertools.islice(self._waiting, self._width):
      gatherer = request.siblings or request  # only one of them will need the prompt's rows
      if not (request.done or gatherer.is_announced):
        gatherer.is_announced = True
        if (prefill := self._resumer.preview(request)).chunks:
          prefill.hint(prefill.chunks[0].start, prefill.chunks[0].stop)

  def _admit(self) -> None:
    while self._waiting and not self._joining and len(self._slots.requests) < self._width:
      if self._resumer.has_old_params and self._slots.requests:
        return  # a step has one set of parameters
      if not (request := self._next_to_begin()):
        return
      with self._all_or_nothing(request):
        self._waiting.remove(request)
        if self._resumer.has_old_params:
          self._resumer = dataclasses.replace(self._resumer, drafting=self._choose_drafting())
        if not request.done:
          context, prefill = self._resumer.begin(request)
          bar = token_bar("prefill", len(request.prompt) - request.cached_tokens)
          self._joining = _Joining(prefill, context, bar)
        self._announce()
      if not self._joining:
        request.close()

  def _next_to_begin(self) -> Request | None:
    if not (rehearsals := self._rehearsals):
      return self._waiting[0]
    for request in self._waiting:
      if request.done or rehearsals.is_ready(request, self._resumer.preview):
        return request
    if not self._slots.requests:
      time.sleep(_IDLE_S)
    return None

  def _advance_prompt(self) -> None:
    if not (joining := self._joining):
      return
    prefill = joining.prefill
    with self._all_or_nothing(prefill.request):
      self._rounds.wait()  # or its time would count as the prompt's
      if prefill.chunks and not prefill.advance_images():
        self._feed_chunk(joining)
      if not (prefill.chunks or prefill.request.done):
        joining.bar.close()
        self._join(prefill.request, joining.context)

  def _feed_chunk(self, joining: _Joining) -> None:
    prefill = joining.prefill
    request = prefill.request
    start, stop, _ = prefill.chunks[0]
    inputs = self._drafting, joining.context, [prefill], request.needs_all_logits
    joining.context, _ = feed(self._programs, *inputs)
    if start == request.cached_tokens:
      joining.bar.unpause()  # so that compiling does not count as a wait
    joining.bar.update(stop - start)
    if stop in prefill.frontiers and not request.error:
      self._resumer.save(request, request.prompt.cut(stop), joining.context)

  def _join(self, request: Request, context: Context) -> None:
    self._resumer.share(request, context)
    capacity = request.capacity()
    before = self._validator.cursor(request.prompt, request.settings)
    cursor, step = self._programs.begin(context, before)
    wanted = request.settings.logprobs, request.settings.sampled_logprobs
    found = self._programs.about_draws(step.output, before, context, *wanted)
    fetched = jax.device_get((step.output.replace(logits=None), *found))
    request.charge("prefill_s", step)
    request.record_tokens(Drawn(step, *fetched), 0)
    if not request.done:
      row = Rows(context, cursor, self._programs.numbers([request.source]))
      self._slots.join(request, row, capacity, expected=len(self._waiting))
      self._joining = None

  def _report_and_retire(self) -> None:
    """Callbacks run only here, where nothing is half done. So they may raise, cancel or wait."""
    for request in list(self._to_report):
      request.report()
      if not request.unreported:
        self._to_report.pop(request, None)
    if (joining := self._joining) and joining.prefill.request.done:
      with self._all_or_nothing():
        self._joining = None
        joining.bar.close()
        joining.prefill.request.close()
    while leaving := [row for row, each in self._slots.requests.items() if each.done]:
      with self._all_or_nothing(*self._slots.requests.values()):
        self._leave(leaving[0])

  def _leave(self, row: int) -> None:
    request = self._slots.requests[row]
    try:
      self._rounds.wait()  # a round may still read this request's rows of the table
      if self._resumer.saves_replies and not request.error:
        self._resumer.save(request, request.fed, self._slots.context_of(row))
    finally:
      self._slots.leave(row)
      request.close()
