"""The requests that are decoding, as rows of arrays that stay on the device."""

import functools
from typing import Any

import jax
import numpy as np

from fnx.engine.programs import Programs, Rows, context_shapes, fitted
from fnx.engine.request import Request
from fnx.memory.size_classes import power_of_two
from fnx.speculative import Context, Decoder

# Narrowing moves rows and may compile, so it waits to see whether more requests are coming.
_ROUNDS_BEFORE_NARROWING = 8


class Slots:
  """A join or a leave writes one row in place. Free rows run along, and emit nothing.

  The width is a power of two, or the batch's limit, which bounds the number of programs.
  """

  def __init__(self, programs: Programs, decoder: Decoder, limit: int) -> None:
    self._programs = programs
    self._decoder = decoder
    self._limit = limit
    self.requests: dict[int, Request] = {}  # by row
    self.rows: Any = None
    self.width = 0
    self._capacity = 0
    self._is_uneven = False  # a resize has failed part of the way
    self._roomy_rounds = 0

  def join(self, request: Request, row: Rows, capacity: int, expected: int) -> None:
    """It makes room for `expected` more requests too, so that they need not widen it again."""
    if not self.requests:
      self.rows = row
      self.width = 1
      self._capacity = capacity
      self._is_uneven = False
      self.requests[0] = request
      return
    width = self.width
    if len(self.requests) == width:
      width = self._width_for(width + 1 + expected)
    self._resize(width, max(capacity, self._capacity))
    free = self._first_free()
    self.requests[free] = request  # first, so that a write that fails is undone by a leave
    self.rows = self._programs.write_row(self.rows, row, free)

  def leave(self, row: int) -> None:
    del self.requests[row]
    if self.requests:
      self.rows = self.rows._replace(cursor=self._programs.silence(self.rows.cursor, row))
    else:
      self.rows = None

  def context_of(self, row: int) -> Context:
    return self.rows.context if self.width == 1 else self._programs.read_row(self.rows, row).context

  def make_room(self, depth: int, expected: int) -> None:
    """Before a round: grows to the size class that it could need, or gives up unused rows."""
    requests = self.requests.values()
    needed = max(request.capacity(ahead=depth) for request in requests)
    narrowest = self._width_for(len(requests) + expected)
    self._roomy_rounds = self._roomy_rounds + 1 if narrowest < self.width else 0
    if self._roomy_rounds <= _ROUNDS_BEFORE_NARROWING:
      self._resize(self.width, max(needed, self._capacity))
      return
    for row in [row for row in self.requests if row >= narrowest]:
      free = self._first_free()
      self.rows = self._programs.write_row(self.rows, self._programs.read_row(self.rows, row), free)
      self.requests[free] = self.requests.pop(row)
    self._resize(narrowest, max(needed, *(request.capacity() for request in requests)))

  def _width_for(self, count: int) -> int:
    return min(power_of_two(count), self._limit)

  def _first_free(self) -> int:
    return min(set(range(self.width)) - self.requests.keys())

  def _resize(self, width: int, capacity: int) -> None:
    """An array at a time, so that the batch is never held twice. Rows keep their places."""
    if (width, capacity) == (self.width, self._capacity) and not self._is_uneven:
      return
    widened = jax.tree.map(lambda x: np.broadcast_to(0, (width, *x.shape[1:])), self.rows)
    wanted = widened._replace(context=context_shapes(self._decoder, width, capacity))
    leaves, structure = jax.tree.flatten(self.rows)
    self.rows = None
    self._is_uneven = True
    try:
      for i, shape in enumerate(leaf.shape for leaf in jax.tree.leaves(wanted)):
        if leaves[i].shape != shape:
          leaves[i] = jax.block_until_ready(_resized(leaves[i], shape))
    finally:
      self.rows = jax.tree.unflatten(structure, leaves)
    self._is_uneven = False
    self.width = width
    self._capacity = capacity


@functools.partial(jax.jit, static_argnums=1)
def _resized(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
  return fitted(array, shape)
