"""Arithmetic on one token's arrays, as a list of vector instructions that the kernels interpret."""

import dataclasses
from typing import NamedTuple

# In the order of `Op` in `vocabulary.h`. Most are named as JAX's primitives are.
OPS = (
  *("copy", "from_integer", "add", "sub", "mul", "div", "max", "min", "neg", "abs", "sign"),
  *("eq", "ne", "lt", "le", "select_n", "sqrt", "rsqrt", "exp", "logistic", "log1p", "sin", "cos"),
  *("reduce_sum", "reduce_max", "top_k"),
)
ELEMENTWISE = OPS[: OPS.index("reduce_sum")]
SCRATCH, CONSTANTS, FIRST_OPERAND = 0, 1, 2  # buffers; the results follow the operands
_ALIGNMENT = 16  # floats in a cache line


class Memory(NamedTuple):
  size: int
  buffer: int
  start: int


class View(NamedTuple):
  memory: int  # its place in the program's list
  offset: int
  row_stride: int
  column_stride: int  # 0 or 1


class Instruction(NamedTuple):
  """A reduction runs along each row. A top-k writes its values, and then their indices."""

  op: str
  rows: int
  columns: int
  kept: int  # the k of a top-k
  views: tuple[View, ...]  # the output, and then the inputs

  @property
  def header(self) -> tuple[int, ...]:
    return OPS.index(self.op), self.rows, self.columns, self.kept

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
    for i, memory in uses:
      size, buffer, start = self.memories[memory]
      if buffer == SCRATCH and memory not in spans:
        for begin, end in sorted(span for other, span in spans.items() if last_use[other] >= i):
          if start + size > begin:
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
        spans[memory] = start, start + size
    places = [
      (x.buffer, spans[i][0] if i in spans else x.start) for i, x in enumerate(self.memories)
    ]
    return places, max((end for _, end in spans.values()), default=0)
