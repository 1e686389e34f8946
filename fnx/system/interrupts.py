"""Holding Ctrl-C back while work is half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def held() -> Iterator[None]:
  """The first Ctrl-C takes effect at the end of the `with`. A second one breaks in at once.

  Otherwise it could land inside the table's callback, and come out of XLA as another error.
  """
  handler = signal.getsignal(signal.SIGINT)
  if threading.current_thread() is not threading.main_thread() or not callable(handler):
    yield
    return
  was_pressed = False

  def hold(number: int, frame: FrameType | None) -> None:
    nonlocal was_pressed
    if was_pressed:
      handler(number, frame)
    was_pressed = True

  signal.signal(signal.SIGINT, hold)
  try:
    yield
  finally:
    signal.signal(signal.SIGINT, handler)
    if was_pressed:
      handler(signal.SIGINT, None)
