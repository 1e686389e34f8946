"""Arithmetic on one token's arrays, as a list of vector instructions that the kernels interpret."""

import dataclasses
from typing import NamedTuple

from fnx.kernels.opcodes import OPS

SCRATCH, CONSTANTS, FIRST_OPERAND = 0, 1, 2  # buffers; the results follow the operands
_ALIGNMENT = 16  # floats in a cache line


class Untranslatable(Exception):
  """Its text names what the kernels have no instruction for."""


class Memory(NamedTuple):
  size: int
  buffer: int
  start: int


class View(NamedTuple):
  memory: int  # its place in the program's list
  offset: int
  row_stride: int
  column_stride: int


class Instruction(NamedTuple):
  """A reduction runs along each row."""

  op: str
  rows: int
  columns: int
  size: int  # how many places "best" finds, or how many cells "take" may read
  views: tuple[View, ...]  # the output, and then the inputs

  @property
  def header(self) -> tuple[int, ...]:
    return OPS.index(self.op), self.rows, self.columns, self.size

  @property
  def four_views(self) -> tuple[View, ...]:
    """The output stands in for the inputs that an op lacks."""
    return (*self.views, *self.views[:1] * 3)[:4]


@dataclasses.dataclass(frozen=True)
class Program:
  instructions: tuple[Instruction, ...]
  memories: tuple[Memory, ...]

  def place(self) -> tuple[list[tuple[int, int]], int]:
    """Each memory's buffer and start, and the size of the scratch, whose room is reused."""
    uses = [(i, view.memory) for i, step in enumerate(self.instructions) for view in step.views]
    last_use = {memory: i for i, memory in uses}
    spans: dict[int, tuple[int, int]] = {}
    live: list[int] = []
    for i, memory in uses:
      size, buffer, start = self.memories[memory]
      if buffer == SCRATCH and memory not in spans:
        live = [other for other in live if last_use[other] >= i]
        for begin, end in sorted(map(spans.__getitem__, live)):
          if start + size > begin:
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
        spans[memory] = start, start + size
        live.append(memory)
    places = [
      (x.buffer, spans[i][0] if i in spans else x.start) for i, x in enumerate(self.memories)
    ]
    return places, max((end for _, end in spans.values()), default=0)
