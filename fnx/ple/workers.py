"""Threads that help a caller with the parts of a read."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from fnx.system import forks

Result = TypeVar("Result")


class Workers:
  """They start on first need, and park between calls. After `close` they can start again."""

  def __init__(self, count: int, name: str) -> None:
    self._count = count
    self._name = name
    self._renew_after_fork()
    forks.renew_in_children(self)

  def _renew_after_fork(self) -> None:
    self._pool: ThreadPoolExecutor | None = None
    self._lock = threading.Lock()

  def submit(self, task: Callable[[], Result]) -> Future[Result]:
    with self._lock:
      self._pool = self._pool or ThreadPoolExecutor(self._count, self._name)
      return self._pool.submit(task)

  def map(self, part: Callable[[int], Result], count: int, patience: float) -> list[Result]:
    """The results of parts 0 to count - 1, or the error of the first that failed.

    The caller takes parts too. It wakes the workers only when a part has taken it more than
    `patience` seconds, and never waits for one that has not begun.
    """
    results: list[Any] = [None] * count
    errors: dict[int, Exception] = {}
    waiting = iter(range(count))

    def take() -> int | None:
      """Parts are taken in order, so every part before a failed one is run to its end."""
      if errors or (index := next(waiting, None)) is None:
        return None
      try:
        results[index] = part(index)
      except Exception as error:
        errors[index] = error
      return index

    def help_out() -> None:
      while take() is not None:
        pass

    helpers: list[Future[None]] = []
    began = time.perf_counter()
    while (index := take()) is not None:
      now = time.perf_counter()
      if not helpers and now - began > patience:
        helpers = [self.submit(help_out) for _ in range(min(self._count, count - index - 2))]
      began = now
    for helper in helpers:
      if not helper.cancel():
        helper.result()
    if errors:
      raise errors[min(errors)]
    return results

  def close(self) -> None:
    with self._lock:
      pool = self._pool
      self._pool = None
    if pool:
      pool.shutdown()
