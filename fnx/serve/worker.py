"""The one thread that steps the batch, and the event loop's way to it."""

import asyncio
import dataclasses
import logging
import queue
import threading
import time
from typing import Any

from fnx.engine import Batch, Delta, Settings, Ticket
from fnx.errors import FnxError
from fnx.images.prompts import Encoded

# An event costs as much as a small model's token. So for each other request that is running, a
# stream waits this long for more tokens to send at once.
_GATHERING_S = 0.001


@dataclasses.dataclass(eq=False)
class Job:
  """One HTTP request's choices. Its events are (index, Delta), or an exception."""

  submissions: list[tuple[Encoded, Settings]]
  events: asyncio.Queue[Any] = dataclasses.field(default_factory=asyncio.Queue)
  is_cancelled: bool = False
  has_left: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)  # the batch

  async def end(self) -> None:
    self.is_cancelled = True
    await self.has_left.wait()


class Worker:
  """Only its thread touches the batch, so that a long step never blocks the event loop."""

  def __init__(self, batch: Batch) -> None:
    self._batch = batch
    self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
    self._running: dict[Job, dict[int, Ticket]] = {}
    self._outbox: list[tuple[Job, Any]] = []
    self._left: list[Job] = []
    self._thread = threading.Thread(target=self._run, name="fnx-batch", daemon=True)

  def start(self) -> None:
    self._loop = asyncio.get_running_loop()
    self._thread.start()

  def stop(self) -> None:
    """Waits for the step under way."""
    self._inbox.put(None)
    self._thread.join()

  def add(self, job: Job) -> None:
    self._inbox.put(job)

  def _run(self) -> None:
    while True:
      while not (self._running and self._inbox.empty()):
        if (job := self._inbox.get()) is None:
          return
        self._submit(job)
        self._publish()
      try:
        self._cancel_abandoned()
        self._step()
        for job in list(self._running):
          self._read(job)
      except Exception as error:  # a fault of fnx's own must not leave the clients waiting
        logging.getLogger("fnx").exception("A step failed.")
        for job in list(self._running):
          self._fail(job, error)
      self._publish()

  def _step(self) -> None:
    until = time.perf_counter() + _GATHERING_S * (len(self._running) - 1)
    while self._batch.step() and time.perf_counter() < until:
      pass

  def _submit(self, job: Job) -> None:
    tickets = self._running[job] = {}
    try:
      for index, (prompt, settings) in enumerate(job.submissions):
        tickets[index] = self._batch.add(prompt, settings)
    except Exception as error:
      self._fail(job, error)

  def _cancel_abandoned(self) -> None:
    for job, tickets in self._running.items():
      for ticket in tickets.values() if job.is_cancelled else ():
        ticket.cancel()

  def _read(self, job: Job) -> None:
    tickets = self._running[job]
    try:
      deltas: dict[int, Delta] = {index: ticket.read() for index, ticket in tickets.items()}
    except FnxError as error:
      self._fail(job, error)
      return
    for index, delta in deltas.items():
      if delta.tokens or delta.result:
        self._outbox.append((job, (index, delta)))
      if delta.result:
        del tickets[index]
    if not tickets:
      del self._running[job]
      self._left.append(job)

  def _fail(self, job: Job, error: Exception) -> None:
    for ticket in self._running.pop(job).values():
      ticket.cancel()
    self._outbox.append((job, error))
    self._left.append(job)

  def _publish(self) -> None:
    """Wakes the event loop once for all the requests."""

    def deliver(events: list[tuple[Job, Any]], left: list[Job]) -> None:
      for job, event in events:
        job.events.put_nowait(event)
      for job in left:
        job.has_left.set()

    if self._outbox:
      self._loop.call_soon_threadsafe(deliver, self._outbox, self._left)
      self._outbox = []
      self._left = []
