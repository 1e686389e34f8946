"""The requests that are decoding, as the rows of one batched context."""

from typing import Any

import numpy as np

from fnx.engine import rows
from fnx.engine.programs import capacity_for, power_of_two
from fnx.engine.ticket import Job
from fnx.speculative import Context, Cursor, Decoder


def capacity_of(job: Job) -> int:
  return capacity_for(len(job.request.prompt) + job.request.max_tokens)


class Seats:
  """The width is a power of two, which bounds the number of programs. Spare rows emit nothing."""

  def __init__(self, decoder: Decoder) -> None:
    self._decoder = decoder
    self.jobs: dict[int, Job] = {}  # by row
    self.width = 0
    self.context: Any = None
    self.cursor: Any = None

  def join(self, job: Job, context: Context, cursor: Cursor) -> None:
    if self.jobs:
      self._reseat([*self._seated(), (job, context, cursor)])
    else:
      self.jobs, self.width, self.context, self.cursor = {0: job}, 1, context, cursor

  def release_finished(self) -> None:
    if not any(job.done for job in self.jobs.values()):
      return
    self.jobs = {row: job for row, job in self.jobs.items() if not job.done}
    if not self.jobs:
      self.width, self.context, self.cursor = 0, None, None
    elif power_of_two(len(self.jobs)) < self.width:
      self._reseat(self._seated())
    else:
      self._silence_spare_rows()

  def _seated(self) -> list[tuple[Job, Context, Cursor]]:
    context, cursor = self.context, self.cursor
    return [(job, rows.take(context, i), rows.take(cursor, i)) for i, job in self.jobs.items()]

  def _reseat(self, members: list[tuple[Job, Context, Cursor]]) -> None:
    capacity = max(capacity_of(job) for job, _, _ in members)
    fitted = [
      (rows.fit(self._decoder, rows.named(context), capacity), cursor)
      for _, context, cursor in members
    ]
    self.jobs = {row: job for row, (job, _, _) in enumerate(members)}
    self.width = power_of_two(len(members))
    self.context, self.cursor = rows.stack(fitted + fitted[:1] * (self.width - len(fitted)))
    self._silence_spare_rows()

  def _silence_spare_rows(self) -> None:
    taken = np.isin(np.arange(self.width), list(self.jobs))
    self.cursor = self.cursor.replace(remaining=np.asarray(self.cursor.remaining) * taken)
