"""The requests that are decoding, as rows of arrays that stay on the device."""

from typing import Any

import jax
import numpy as np

from fnx.engine.programs import Programs, context_shapes
from fnx.engine.request import Request
from fnx.engine.steps import Rows, fitted
from fnx.memory.size_classes import power_of_two
from fnx.prefixes.prefix import fitted_on_host
from fnx.speculative import Context, Decoder

# Narrowing moves rows, so it waits to see whether more requests are coming.
_ROUNDS_BEFORE_NARROWING = 8
# A compile takes about as long as this many narrower rounds save.
_ROUNDS_BEFORE_COMPILING = 256
_MOST_IN_NUMPY = 2**24  # values. A larger array's second copy takes longer than a compile.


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
      self._resize(self._width_for(1 + expected), capacity)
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
      remaining = np.array(self.rows.cursor.remaining)
      remaining[row] = 0  # so it emits nothing, and reads no row of the table
      cursor = self.rows.cursor.replace(remaining=self._programs.placed(remaining))
      self.rows = self.rows._replace(cursor=cursor)
    else:
      self.rows = None

  def context_of(self, row: int) -> Context:
    return self.rows.context if self.width == 1 else self._programs.read_row(self.rows, row).context

  def make_room(self, tokens: int) -> None:
    """Grows to the size class that each row needs for so many more `tokens`."""
    needed = max(request.capacity(ahead=tokens) for request in self.requests.values())
    self._resize(self.width, max(needed, self._capacity))

  def narrow(self, rounds: int, expected: int) -> None:
    """After so many more `rounds`, gives up the rows that have long been unused."""
    requests = self.requests.values()
    narrowest = self._width_for(len(requests) + expected)
    self._roomy_rounds = self._roomy_rounds + rounds if narrowest < self.width else 0
    is_compiled = narrowest in self._programs.round_widths
    patience = _ROUNDS_BEFORE_NARROWING if is_compiled else _ROUNDS_BEFORE_COMPILING
    if self._roomy_rounds <= patience:
      return
    for row in [row for row in self.requests if row >= narrowest]:
      free = self._first_free()
      self.rows = self._programs.write_row(self.rows, self._programs.read_row(self.rows, row), free)
      self.requests[free] = self.requests.pop(row)
    self._resize(narrowest, max(request.capacity() for request in requests))

  def _width_for(self, count: int) -> int:
    return min(power_of_two(count), self._limit)

  def _first_free(self) -> int:
    return min(set(range(self.width)) - self.requests.keys())

  def _resize(self, width: int, capacity: int) -> None:
    """An array at a time, so that the batch is never held twice. Rows keep their places."""
    if (width, capacity) == (self.width, self._capacity) and not self._is_uneven:
      return
    wanted = rows_shapes(self.rows, self._decoder, width, capacity)
    leaves, structure = jax.tree.flatten(self.rows)
    self.rows = None
    self._is_uneven = True
    try:
      for i, shape in enumerate(jax.tree.leaves(wanted)):
        if leaves[i].shape != shape.shape:
          leaves[i] = jax.block_until_ready(_resized(self._programs, leaves[i], shape))
    finally:
      self.rows = jax.tree.unflatten(structure, leaves)
    self._is_uneven = False
    self.width = width
    self._capacity = capacity


def rows_shapes(rows: Rows, decoder: Decoder, width: int, capacity: int) -> Rows:
  widened = jax.tree.map(lambda x: jax.ShapeDtypeStruct((width, *x.shape[1:]), x.dtype), rows)
  return widened._replace(context=context_shapes(decoder, width, capacity))


def widths_up_to(limit: int) -> list[int]:
  return sorted({min(power_of_two(count), limit) for count in range(1, limit + 1)})


_fitted_on_device = jax.jit(fitted, static_argnums=1)


def _resized(programs: Programs, array: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
  """Where the host holds the array anyway, NumPy spares a program for each pair of shapes."""
  if programs.backend.is_remote or wanted.size > _MOST_IN_NUMPY:
    return _fitted_on_device(array, wanted.shape)
  return programs.placed(fitted_on_host(array, wanted))
