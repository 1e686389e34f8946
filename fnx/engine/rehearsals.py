"""Compiling a batch's programs in other threads, so that no request waits for another's.

A rehearsal makes the calls that the scheduler will, with shapes in place of arrays.
"""

import concurrent.futures
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from tqdm import tqdm

from fnx.engine.drafting import Drafting
from fnx.engine.prefill import Prefill
from fnx.engine.programs import Programs, top_for
from fnx.engine.request import Request
from fnx.engine.settings import Settings
from fnx.engine.slots import rows_shapes, widths_up_to
from fnx.engine.steps import Fed, Rows
from fnx.gain import Choice
from fnx.gain.resting import Backlog
from fnx.images.processor import Resized
from fnx.memory.size_classes import capacity_for, image_width_for, step_widths
from fnx.speculative import Cursor, Sampler
from fnx.system import machine

# Most requests fit this capacity, so they share one set of programs.
_USUAL_CAPACITY = 8192
# A request begins with room for this much of its reply, while the next capacity is compiled.
_HEADROOM = 4096

Futures = list[concurrent.futures.Future[None]]
_Task = tuple[Any, ...]  # a method that rehearses, and its arguments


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
    capacity = self._least_capacity
    prefills = [(Rehearsals._prefill, capacity, width, None, False) for width in step_widths(chunk)]
    futures = self._begin([*self._rounds(capacity, usual), *prefills])
    try:
      done = concurrent.futures.as_completed(futures)
      for future in tqdm(done, "compiling", len(futures), leave=False, unit="program", delay=1):
        future.result()
    finally:
      for future in futures:
        future.cancel()

  def is_ready(self, request: Request, preview: Callable[[Request], Prefill]) -> bool:
    """If it is not, what it lacks is being compiled."""
    if not all(future.done() for future in self._awaited.get(request, ())):
      return False
    # Asked anew, since the saved prefixes, and so its chunks, may have changed meanwhile.
    request.least_capacity = max(request.capacity(ahead=_HEADROOM), self._least_capacity)
    tasks = self._of_the_prompt(preview(request))
    tasks += self._rounds(request.least_capacity, request.settings)
    self._awaited[request] = self._begin(tasks)
    return all(future.done() for future in self._awaited[request])

  def anticipate(self, requests: Iterable[Request]) -> None:
    """Begins on the next capacity of those that may outgrow their own."""
    for request in requests:
      if len(request.prompt) + request.settings.max_tokens - 1 > (capacity := request.capacity()):
        self._begin(self._rounds(2 * capacity, request.settings))

  def _of_the_prompt(self, prefill: Prefill) -> list[_Task]:
    request = prefill.request
    top = top_for(request.settings.logprobs or 0) if request.needs_all_logits else None
    tasks: list[_Task] = []
    for start, stop, width in prefill.chunks:
      images = prefill.images.between(start, stop)
      tasks += [(Rehearsals._tower, image_width_for(each.image.tokens)) for each in images]
      tasks.append((Rehearsals._prefill, request.least_capacity, width, top, bool(images)))
    return tasks

  def _rounds(self, capacity: int, settings: Settings) -> list[_Task]:
    """A request may come to share a round with any number of others."""
    top = None if settings.logprobs is None else top_for(settings.logprobs)
    wishes = settings.depth, top, settings.sampled_logprobs
    return [(Rehearsals._round, capacity, width, *wishes) for width in self._widths]

  def _begin(self, tasks: Iterable[_Task]) -> Futures:
    """In threads of their own, or a small program could queue behind another's large ones."""
    tasks = list(dict.fromkeys(tasks))
    if new := [task for task in tasks if task not in self._begun]:
      threads = concurrent.futures.ThreadPoolExecutor(min(machine.cores(), 4), "fnx-compile")
      self._begun |= {task: threads.submit(task[0], self, *task[1:]) for task in new}
      threads.shutdown(wait=False)
    return [self._begun[task] for task in tasks]

  def _tower(self, tokens: int) -> None:
    side = self._programs.tower.stored.config.token_side
    image = Resized(np.zeros((side, tokens * side, 3), np.uint8), side)
    list(self._programs.tower.stages(image, self._programs.run))

  def _prefill(self, capacity: int, width: int, top: int | None, has_images: bool) -> None:
    programs = self._programs
    context = programs.start(self._drafting.decoder, self._drafting.params, capacity)
    one = np.zeros(1, np.int32)
    images = programs.tower.no_images(width) if has_images else None
    fed = Fed(np.zeros((1, width), np.int32), one, images)
    _, step = programs.prefill(self._drafting, context, fed, programs.placed(one), top is not None)
    if top is not None:
      programs.logprobs(step.output.logits, fed.tokens, top)

  def _round(
    self, capacity: int, width: int, depth: int | None, top: int | None, of_sampler: bool
  ) -> None:
    programs = self._programs
    drafting = self._drafting
    config = programs.model.config
    context = programs.start(drafting.decoder, drafting.params, capacity)
    cursor, first = programs.begin(context, Cursor.of(Sampler.of(config.vocab_size), 1, 0))
    row = Rows(context, cursor, programs.placed(np.zeros(1, np.int32)))
    rows = rows_shapes(row, drafting.decoder, width, capacity)
    if width > 1:
      programs.read_row(rows, 0)
      while capacity >= self._least_capacity:
        programs.write_row(rows, rows_shapes(row, drafting.decoder, 1, capacity), 0)
        capacity //= 2
    if drafting.rests and depth != 0:
      programs.catch_up(drafting, rows, Backlog.of(config, width, {}))
    chooser = drafting.chooser if depth is None else None
    choices = chooser.choices(width) if chooser else [Choice.named(depth or 0)]
    rounds = [(rows, programs.rounds(drafting, rows, each)[1].output.last) for each in choices]
    for before, emitted in [(row, first.output), *rounds]:
      programs.about_draws(emitted, before.cursor, before.context, top, of_sampler)
