"""Compiling a batch's programs in other threads, so that no request waits for another's.

A rehearsal makes the calls that the scheduler will, with shapes in place of arrays.
"""

import concurrent.futures
import dataclasses
import weakref
from collections.abc import Callable, Iterable

import numpy as np
from tqdm import tqdm

from fnx.engine.chunks import Chunks, padded
from fnx.engine.drafting import Drafting
from fnx.engine.programs import Programs, top_for
from fnx.engine.request import Request
from fnx.engine.settings import Settings
from fnx.engine.slots import rows_shapes, widths_up_to
from fnx.engine.steps import Rows
from fnx.gain import Choice
from fnx.images.processor import Resized
from fnx.memory.size_classes import capacity_for, image_width_for, step_widths
from fnx.speculative import Cursor, Sampler
from fnx.system import machine

# Most requests fit this capacity, so they share one set of programs.
_USUAL_CAPACITY = 8192
# A request begins with room for this much of its reply, while the next capacity is compiled.
_HEADROOM = 4096

Futures = list[concurrent.futures.Future[None]]


@dataclasses.dataclass(frozen=True)
class _Prefill:
  capacity: int
  width: int
  echoed_top: int | None = None
  has_images: bool = False


@dataclasses.dataclass(frozen=True)
class _Round:
  capacity: int
  width: int
  depth: int | None
  choice: int  # without a depth, which of the chooser's programs
  top: int | None = None
  has_sampled_logprobs: bool = False


@dataclasses.dataclass(frozen=True)
class _Tower:
  width: int
  image: Resized = dataclasses.field(compare=False)


_Task = _Prefill | _Round | _Tower


class Rehearsals:
  """One batch's. One that fails counts as done: the request will meet that error for itself."""

  def __init__(self, programs: Programs, drafting: Drafting, width: int, context: int) -> None:
    self._programs = programs.rehearsal()
    self._drafting = drafting
    self._widths = widths_up_to(width)
    self._least_capacity = min(capacity_for(context), _USUAL_CAPACITY)
    self._begun: dict[_Task, concurrent.futures.Future[None]] = {}
    self._awaited: weakref.WeakKeyDictionary[Request, Futures] = weakref.WeakKeyDictionary()

  def run_the_usual(self, chunk: int, usual: Settings) -> None:
    tasks: list[_Task] = [*self._rounds(self._least_capacity, usual)]
    tasks += [_Prefill(self._least_capacity, width) for width in step_widths(chunk)]
    futures = self._begin(tasks)
    try:
      done = concurrent.futures.as_completed(futures)
      for future in tqdm(done, "compiling", len(futures), leave=False, unit="program", delay=1):
        future.result()
    finally:
      for future in futures:
        future.cancel()

  def is_ready(self, request: Request, chunks_of: Callable[[Request], Chunks]) -> bool:
    """If it is not, what it lacks is being compiled."""
    if not all(future.done() for future in self._awaited.get(request, ())):
      return False
    # Asked anew, since the saved prefixes, and so its chunks, may have changed meanwhile.
    request.least_capacity = max(request.capacity(ahead=_HEADROOM), self._least_capacity)
    tasks = self._of_the_prompt(request, chunks_of(request))
    tasks += self._rounds(request.least_capacity, request.settings)
    self._awaited[request] = self._begin(tasks)
    return all(future.done() for future in self._awaited[request])

  def anticipate(self, requests: Iterable[Request]) -> None:
    """Begins on the next capacity of those that may outgrow their own."""
    for request in requests:
      if len(request.prompt) + request.settings.max_tokens - 1 > (capacity := request.capacity()):
        self._begin(self._rounds(2 * capacity, request.settings))

  def _of_the_prompt(self, request: Request, chunks: Chunks) -> list[_Task]:
    settings = request.settings
    has_all_logits = self._programs.runs_every_token(settings)
    echoed_top = top_for(settings.logprobs or 0) if has_all_logits else None
    tasks: list[_Task] = []
    start = chunks.cached or 0
    while start < len(chunks.prompt):
      stop = chunks.stop(start)
      images = [x.image for x in request.prompt.images if x.start < stop and x.stop > start]
      tasks += [_Tower(image_width_for(image.tokens), image) for image in images]
      tasks.append(_Prefill(request.least_capacity, chunks.width(start), echoed_top, bool(images)))
      start = stop
    return tasks

  def _rounds(self, capacity: int, settings: Settings) -> list[_Round]:
    """A request may come to share a round with any number of others."""
    chooser = self._drafting.chooser if settings.depth is None else None
    top = None if settings.logprobs is None else top_for(settings.logprobs)
    return [
      _Round(capacity, width, settings.depth, choice, top, settings.sampled_logprobs)
      for width in self._widths
      for choice in range(len(chooser.choices(width)) if chooser else 1)
    ]

  def _begin(self, tasks: Iterable[_Task]) -> Futures:
    """In threads of their own, or a small program could queue behind another's large ones."""
    tasks = list(dict.fromkeys(tasks))
    if new := [task for task in tasks if task not in self._begun]:
      threads = concurrent.futures.ThreadPoolExecutor(min(machine.cores(), 4), "fnx-compile")
      self._begun |= {task: threads.submit(self._rehearse, task) for task in new}
      threads.shutdown(wait=False)
    return [self._begun[task] for task in tasks]

  def _rehearse(self, task: _Task) -> None:
    match task:
      case _Prefill():
        self._prefill(task)
      case _Round():
        self._round(task)
      case _Tower():
        list(self._programs.tower.stages(task.image, self._programs.run_whole))

  def _prefill(self, task: _Prefill) -> None:
    programs = self._programs
    context = programs.start(self._drafting.decoder, self._drafting.params, task.capacity)
    tokens, counts = padded(np.zeros(1, np.int32), task.width)
    images = programs.tower.no_images(task.width) if task.has_images else None
    echoes = task.echoed_top is not None
    source = programs.new_source()
    _, step = programs.prefill(self._drafting, context, tokens, counts, source, echoes, images)
    if task.echoed_top is not None:
      programs.logprobs(step.output.logits, tokens, task.echoed_top)

  def _round(self, task: _Round) -> None:
    programs = self._programs
    decoder = self._drafting.decoder
    context = programs.start(decoder, self._drafting.params, task.capacity)
    cursor, first = programs.begin(
      context, Cursor.of(Sampler.of(programs.model.config.vocab_size), 1, 0)
    )
    row = Rows(context, cursor, programs.numbers([programs.new_source()]))
    rows = rows_shapes(row, decoder, task.width, task.capacity)
    if task.width > 1:
      programs.read_row(rows, 0)
      capacity = task.capacity
      while capacity >= self._least_capacity:
        programs.write_row(rows, rows_shapes(row, decoder, 1, capacity), 0)
        capacity //= 2
    choice = Choice.named(task.depth or 0)
    if task.depth is None and (chooser := self._drafting.chooser):
      choice = chooser.choices(task.width)[task.choice]
    _, step = programs.rounds(self._drafting, rows, choice)
    if self._drafting.rests and choice.uses_drafter:
      programs.catch_up(self._drafting, rows, *programs.no_backlog(task.width))
    if task.top is not None:
      for emitted in (first.output, step.output.last):
        programs.logprobs(emitted.logits, emitted.tokens, task.top)
    if task.has_sampled_logprobs:
      for before, emitted in ((row, first.output), (rows, step.output.last)):
        programs.sampled_logprobs(before.cursor, before.context.state.length, emitted)
