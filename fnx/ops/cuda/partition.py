"""Cutting one token's program into equal parts that need nothing of each other.

Each part is a block, with a scratch of its own in shared memory. An instruction is cut by rows or
by columns, or if it is small, every part runs all of it. No cut changes a sum's order.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from fnx.kernels.opcodes import ELEMENTWISE
from fnx.ops.cuda.launches import THREADS
from fnx.translation.instructions import SCRATCH, Instruction, Program, View

_ROWS, _COLUMNS, _WHOLE = 0, 1, None  # the axis that is cut
_EVERY_PART = -1  # the owner of what is an input, or is computed whole


class Partition(NamedTuple):
  parts: int
  program: Program  # of the first part
  part_strides: tuple[tuple[int, ...], ...]  # how each instruction's views move from part to part


class _Entangled(Exception):
  """One part would need what another computes."""


@functools.cache
def partition(program: Program) -> Partition:
  """Into as many parts as leave each thread of a block some work."""
  steps = program.instructions
  largest = max(steps, key=lambda step: step.rows * step.columns)
  most = largest.rows * largest.columns // THREADS
  if all(step.op not in ("best", "take") for step in steps):
    for parts, axis in itertools.product(range(most, 1, -1), (_ROWS, _COLUMNS)):
      if (largest.rows, largest.columns)[axis] % parts == 0:
        try:
          return _cut(program, parts, axis)
        except _Entangled:
          continue
  return Partition(1, program, tuple((0,) * len(step.views) for step in steps))


def _cut(program: Program, parts: int, preferred: int) -> Partition:
  owners = [np.full(memory.size, _EVERY_PART) for memory in program.memories]
  axes = [_assign(step, parts, preferred, owners) for step in program.instructions]
  addresses = []
  memories = []
  for memory, owner in zip(program.memories, owners, strict=True):
    address = np.arange(memory.size)
    if memory.buffer == SCRATCH and owner.max() != _EVERY_PART:
      if owner.min() == _EVERY_PART:
        raise _Entangled
      memory = memory._replace(size=memory.size // parts)
      address[np.argsort(owner, kind="stable")] = np.arange(len(owner)) % memory.size
    addresses.append(address)
    memories.append(memory)

  steps = []
  part_strides = []
  for step, axis in zip(program.instructions, axes, strict=True):
    cells = _cells(step, parts, axis)
    fitted = [
      _fit(view, addresses[view.memory][own], memories[view.memory].buffer == SCRATCH)
      for view, own in zip(step.views, cells, strict=True)
    ]
    views, strides = zip(*fitted, strict=True)
    _, rows, columns = cells[1].shape
    steps.append(step._replace(rows=rows, columns=columns, views=views))
    part_strides.append(strides)
  return Partition(parts, Program(tuple(steps), tuple(memories)), tuple(part_strides))


def _assign(step: Instruction, parts: int, preferred: int, owners: list[np.ndarray]) -> int | None:
  """Finds a cut at which each part reads only its own values, and marks what it writes."""
  sizes = step.rows, step.columns
  choices: list[int | None] = [_WHOLE] if math.prod(sizes) <= THREADS else []
  choices += [
    axis
    for axis in (preferred, 1 - preferred)
    if sizes[axis] % parts == 0 and (axis == _ROWS or step.op in ELEMENTWISE)
  ]
  for axis in choices:
    written, *read = _cells(step, parts, axis)
    part = _EVERY_PART if axis is _WHOLE else np.arange(parts)[:, None, None]
    found = (owners[view.memory][cells] for view, cells in zip(step.views[1:], read, strict=True))
    if all(((owner == part) | (owner == _EVERY_PART)).all() for owner in found):
      owners[step.views[0].memory][written] = part
      return axis
  raise _Entangled


def _cells(step: Instruction, parts: int, axis: int | None) -> list[np.ndarray]:
  """For each view, where in its memory lies what each [part, row, column] touches."""
  rows, columns = np.ogrid[: step.rows, : step.columns]
  grids = (
    view.offset + rows * view.row_stride + columns * view.column_stride for view in step.views
  )
  return [grid[None] if axis is _WHOLE else np.stack(np.split(grid, parts, axis)) for grid in grids]


def _fit(view: View, addresses: np.ndarray, is_private: bool) -> tuple[View, int]:
  """The view that gives the first part these addresses, and its stride from part to part."""
  first = int(addresses[0, 0, 0])
  strides = [int(addresses[tuple(unit % addresses.shape)]) - first for unit in np.eye(3, dtype=int)]
  expected = first + np.tensordot(strides, np.indices(addresses.shape), 1)
  if (addresses != expected).any() or (is_private and strides[0]):
    raise _Entangled
  return View(view.memory, first, *strides[1:]), strides[0]
