"""The thread that gathers ahead of a step."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fnx.system import forks

Result = TypeVar("Result")


class Background:
  """It starts on first need, and parks between tasks. After `close` it can start again."""

  def __init__(self) -> None:
    self._renew_after_fork()
    forks.renew_in_children(self)

  def _renew_after_fork(self) -> None:
    self._pool: ThreadPoolExecutor | None = None
    self._lock = threading.Lock()

  def submit(self, task: Callable[[], Result]) -> Future[Result]:
    with self._lock:
      self._pool = self._pool or ThreadPoolExecutor(1, "fnx-hint")
      return self._pool.submit(task)

  def close(self) -> None:
    with self._lock:
      pool = self._pool
      self._pool = None
    if pool:
      pool.shutdown()
