"""Showing long work: a clock for a compile, and a bar for tokens."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

_QUIET_S = 10  # in a log or a notebook
_QUIET_ON_A_TERMINAL_S = 1


@contextlib.contextmanager
def compiling(label: str, is_shown: bool) -> Iterator[None]:
  done = threading.Event()

  def tick() -> None:
    is_terminal = sys.stderr and sys.stderr.isatty()
    delay = _QUIET_ON_A_TERMINAL_S if is_terminal else _QUIET_S
    form = f"compiling {label}: {{elapsed}}"
    with tqdm(bar_format=form, delay=delay, miniters=0, leave=False) as clock:
      while not done.wait(1):
        clock.update(0)

  ticking = threading.Thread(target=tick if is_shown else None, daemon=True)
  ticking.start()
  began = time.perf_counter()
  try:
    yield
  finally:
    done.set()
    ticking.join()
  logging.getLogger("fnx").debug("%s took %.2f s to compile", label, time.perf_counter() - began)


def token_bar(label: str, total: int) -> tqdm:
  """Short work never shows it."""
  return tqdm(desc=label, total=total, unit="token", delay=_QUIET_S / 2, leave=False)
