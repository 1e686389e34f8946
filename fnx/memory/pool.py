"""A pool that reuses a block only if it is large enough. No memory is really allocated."""

import bisect
import contextlib
import dataclasses
from collections.abc import Iterator

from fnx.errors import FnxError, check_integer, check_number
from fnx.memory import policies
from fnx.memory.policies import Miss, Policy

_MOST_IDLE = 256


class OutOfMemory(FnxError):
  """A request does not fit under the pool's limit, even with no block idle."""


class StaleGraph(FnxError):
  """A graph was replayed after a block that it holds was freed."""


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
  """One loan. A block that is handed over again gets a new one, so a stale release is caught."""

  address: int
  nbytes: int  # the whole block's, which may be more than
  requested: int


class Graph:
  """The addresses that a captured GPU graph would hold."""

  def __init__(self, reserved: set[int]) -> None:
    self.blocks: list[Block] = []
    self._reserved = reserved

  def replay(self) -> None:
    for block in self.blocks:
      if block.address not in self._reserved:
        raise StaleGraph(
          f"the graph's block of {block.nbytes} bytes at {block.address:#x} was freed"
        )


class Pool:
  """A simulated pool of a GPU's scratch memory.

  `policy` is "best_fit", "pow2", "pow2_always", "free_superseded", or a `Policy` of your own.

  In bytes, `reserved` is `live` plus `stranded`, and `peak` is the most ever reserved.
  """

  def __init__(self, policy: str | Policy, limit: int | None = None, *, growth: float = 2) -> None:
    check_number("growth", growth, 1.001)
    if limit is not None:
      check_integer("limit", limit, 0)
    self._policy = policy if callable(policy) else policies.named(policy, growth)
    self.limit = limit
    self.reserved = self.live = self.peak = self.misses = 0
    self._idle: list[tuple[int, int]] = []  # sizes and addresses, in ascending order
    self._lent: set[Block] = set()
    self._addresses: set[int] = set()
    self._next_address = 0  # none is used twice, so a freed one is never mistaken for a new block
    self._capturing: list[Graph] = []

  @property
  def stranded(self) -> int:
    """The bytes of the idle blocks."""
    return self.reserved - self.live

  def alloc(self, nbytes: int) -> Block:
    """Hands over, whole, the idle block with the least surplus, or else reserves one."""
    check_integer("nbytes", nbytes, 1)
    nbytes = int(nbytes)
    best = bisect.bisect_left(self._idle, (nbytes, 0))
    size, address = self._idle.pop(best) if best < len(self._idle) else self._reserve(nbytes)
    block = Block(address, size, nbytes)
    self._lent.add(block)
    self.live += size
    for graph in self._capturing:
      graph.blocks.append(block)
    return block

  def release(self, block: Block) -> None:
    if block not in self._lent:
      raise FnxError("this block was released already, or is another pool's")
    self._lent.remove(block)
    self.live -= block.nbytes
    if len(self._idle) < _MOST_IDLE:
      bisect.insort(self._idle, (block.nbytes, block.address))
    else:
      self._free(block.nbytes, block.address)

  @contextlib.contextmanager
  def capture(self) -> Iterator[Graph]:
    """The graph holds every block that is handed over inside the `with`."""
    self._capturing.append(graph := Graph(self._addresses))
    try:
      yield graph
    finally:
      self._capturing.remove(graph)

  def _reserve(self, nbytes: int) -> tuple[int, int]:
    sizes = [size for size, _ in self._idle]
    answer = self._policy(nbytes, tuple(sizes))
    miss = answer if isinstance(answer, Miss) else Miss(answer)
    check_integer("the size that the policy reserves", miss.reserve, nbytes)
    for size in miss.free:
      if size not in sizes:
        raise FnxError(f"the policy frees a block of {size} bytes, but none is idle")
      self._free(*self._idle.pop(sizes.index(size)))
      sizes.remove(size)

    size = int(miss.reserve)
    if self.limit is not None and self.reserved + size > self.limit:
      while self._idle:
        self._free(*self._idle.pop())
      size = nbytes
      if self.reserved + size > self.limit:
        raise OutOfMemory(f"{nbytes} bytes do not fit: {self.live} of {self.limit} are in use")
    address = self._next_address
    self._next_address = self._next_address + size
    self._addresses.add(address)
    self.reserved = self.reserved + size
    self.misses = self.misses + 1
    self.peak = max(self.peak, self.reserved)
    return size, address

  def _free(self, size: int, address: int) -> None:
    self._addresses.remove(address)
    self.reserved -= size
