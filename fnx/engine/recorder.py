"""The device buffers of a real run, as a trace to replay on a simulated pool."""

from typing import Any

import jax
import numpy as np

from fnx.memory import Trace
from fnx.model import State

Buffer = tuple[int, int]  # address and size


class Recorder:
  """It looks at JAX's live arrays around each program. Those alive at its start are left out."""

  def __init__(self) -> None:
    self.trace = Trace()
    self._ignored = set(_live_buffers())
    self._numbers: dict[Buffer, int] = {}

  def after(self, scratch: int, outputs: Any) -> None:
    """`scratch` is the temporary memory that XLA planned for the program that has just run."""
    self.account(scratch)
    parts = jax.tree.leaves(outputs, is_leaf=lambda part: isinstance(part, State))
    lengths = (np.asarray(part.length).max() for part in parts if isinstance(part, State))
    self.trace.step(int(max(lengths, default=0)))

  def account(self, scratch: int = 0) -> None:
    live = _live_buffers()
    self._ignored &= set(live)
    gone = [self._numbers.pop(buffer) for buffer in list(self._numbers) if buffer not in live]
    if scratch:
      gone.append(self.trace.alloc(scratch))
    for buffer in live:
      if buffer not in self._numbers and buffer not in self._ignored:
        self._numbers[buffer] = self.trace.alloc(buffer[1])
    for number in gone:
      self.trace.release(number)


def _live_buffers() -> dict[Buffer, None]:
  """A donated buffer keeps its address, so it counts as one allocation however often it is used."""
  pieces = (array.addressable_data(0) for array in jax.live_arrays() if array.size)
  return dict.fromkeys((piece.unsafe_buffer_pointer(), piece.nbytes) for piece in pieces)
