"""The requests that are decoding, as the rows of one batched context."""

from typing import Any

import numpy as np

from fnx.engine import rows
from fnx.engine.programs import Programs
from fnx.engine.ticket import Job
from fnx.memory.size_classes import capacity_for, power_of_two
from fnx.speculative import Context, Cursor, Decoder

# A request starts with room for this much of its reply, so that most never need to grow.
_HEADROOM = 256


def capacity_of(job: Job, ahead: int = _HEADROOM) -> int:
  """For the job's tokens and `ahead` more. The last of a reply is never fed."""
  request = job.request
  return capacity_for(len(request.prompt) + min(len(job.tokens) + ahead, request.max_tokens - 1))


class Seats:
  """The width is a power of two, which bounds the number of programs. Spare rows emit nothing."""

  def __init__(self, programs: Programs, decoder: Decoder) -> None:
    self._programs = programs
    self._decoder = decoder
    self.jobs: dict[int, Job] = {}  # by row
    self.width = self.capacity = 0
    self.context: Any = None
    self.cursor: Any = None

  def join(self, job: Job, context: Context, cursor: Cursor, capacity: int) -> None:
    if self.jobs:
      self._reseat([*self._seated(), (job, context, cursor)])
    else:
      self.jobs = {0: job}
      self.width = 1
      self.context = context
      self.cursor = cursor
      self.capacity = capacity

  def make_room(self, depth: int) -> None:
    """Moves up to the next size class if a round of this depth could need it."""
    needed = max(capacity_of(job, ahead=depth) for job in self.jobs.values())
    if needed > self.capacity:
      self.context = self._programs.grow(self._decoder, self.context, needed)
      self.capacity = needed

  def release_finished(self) -> None:
    if not any(job.done for job in self.jobs.values()):
      return
    self.jobs = {row: job for row, job in self.jobs.items() if not job.done}
    if not self.jobs:
      self.width = 0
      self.context = None
      self.cursor = None
    elif power_of_two(len(self.jobs)) < self.width:
      self._reseat(self._seated())
    else:
      self._silence_spare_rows()

  def _seated(self) -> list[tuple[Job, Context, Cursor]]:
    context = self.context
    cursor = self.cursor
    return [(job, rows.take(context, i), rows.take(cursor, i)) for i, job in self.jobs.items()]

  def _reseat(self, members: list[tuple[Job, Context, Cursor]]) -> None:
    self.capacity = max(capacity_of(job) for job, _, _ in members)
    fitted = [
      (rows.fit(self._decoder, rows.named(context), self.capacity), cursor)
      for _, context, cursor in members
    ]
    self.jobs = {row: job for row, (job, _, _) in enumerate(members)}
    self.width = power_of_two(len(members))
    self.context, self.cursor = rows.stack(fitted + fitted[:1] * (self.width - len(fitted)))
    self._silence_spare_rows()

  def _silence_spare_rows(self) -> None:
    taken = np.isin(np.arange(self.width), list(self.jobs))
    self.cursor = self.cursor.replace(remaining=np.asarray(self.cursor.remaining) * taken)
