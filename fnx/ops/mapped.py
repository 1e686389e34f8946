"""Stacks of experts that stay in the checkpoint's files."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from fnx.errors import FnxError
from fnx.ops.backend import Backend, find_backend
from fnx.ops.cpu import mappings
from fnx.ops.host_calls import HostFunction
from fnx.ops.linear_maps import routed_products
from fnx.ops.weights import Resident, Weight, as_weight
from fnx.storage.extents import Extents, by_expert, spans
from fnx.storage.files import CAN_ADVISE
from fnx.storage.forms import Form
from fnx.storage.quantised import Values

_numbers = itertools.count()
_open: "weakref.WeakValueDictionary[int, ExpertFiles]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class StoredStack:
  shape: tuple[int, ...]  # [E, out, in]
  read: Callable[[int, int], Values]  # a range of the E * out rows
  extents: Extents

  @functools.cached_property
  def empty(self) -> Values:
    return self.read(0, 0)

  @functools.cached_property
  def experts(self) -> list[Extents]:
    """Each expert's extents, or none at all if the kernels cannot read them in place."""
    return by_expert(self.extents, *self.shape[:2])


@dataclasses.dataclass(frozen=True)
class Reads:
  """An expert counts once for each step that uses it, whether or not the OS held it already."""

  expert_bytes: int = 0  # on a card, only those that crossed the bus
  expert_blocked_s: float = 0.0  # spent waiting for them, with nothing else to compute
  expert_hits: int = 0  # in a card's cache
  expert_misses: int = 0

  def __add__(self, other: "Reads") -> "Reads":
    return self._with(operator.add, other)

  def __sub__(self, other: "Reads") -> "Reads":
    return self._with(operator.sub, other)

  def later(self, other: "Reads") -> "Reads":
    """Of two readings of the totals."""
    return self._with(max, other)

  def _with(self, join: Callable[[Any, Any], Any], other: "Reads") -> "Reads":
    return Reads(*map(join, vars(self).values(), vars(other).values()))


class ExpertFiles:
  """All the mapped stacks of one model. Its files stay open for as long as it lives."""

  def __init__(self, stacks: Sequence[StoredStack], cache_bytes: int = 0) -> None:
    self.stacks = stacks
    self.cache_bytes = cache_bytes  # that a card may spend on them
    self.caches: dict[Any, Any] = {}  # by the CUDA kernels' library
    self.number = next(_numbers)  # by which a running program finds them
    _open[self.number] = self
    self._copied = Reads()
    self._error: FnxError | None = None
    in_place = (extent for stack in stacks for expert in stack.experts for extent in expert)
    self.files = list(dict.fromkeys(t.file for extent in in_place for t in extent.tensors))

  @functools.cached_property
  def mapping(self) -> mappings.Mapping:
    """The kernels' view of the files."""
    return mappings.Mapping(self.number, self.files, [stack.experts for stack in self.stacks])

  def open_for(self, backend: Backend, dtype: np.dtype) -> None:
    """Sets up what tracing would, for programs that were traced with other files."""
    _copier(dtype)
    backend.open_experts(self)

  @functools.cached_property
  def layout(self) -> list[Any]:
    """All that a program depends on. Other files that are laid out alike have the same."""
    stacks = (Mapped(self, index, np.dtype(np.float32)) for index in range(len(self.stacks)))
    return [(stack.shape, stack.form, jax.tree.flatten(stack.expert_shapes)) for stack in stacks]

  @property
  def reads(self) -> Reads:
    """The totals so far."""
    in_place = Reads(*self.mapping.reads() if "mapping" in vars(self) else ())
    return sum((cache.reads for cache in self.caches.values()), self._copied + in_place)

  def error(self) -> FnxError | None:
    """Why products with these experts have become NaN, if they have."""
    try:
      for opened in self.files:
        opened.check_unchanged()
    except FnxError as error:
      return error
    if "mapping" in vars(self) and (file := self.mapping.unreadable_file()):
      return FnxError(f"{file.path} could not be read while in use; load it again")
    return self._error

  def copy(self, stack: "Mapped", used: np.ndarray, turn: int) -> Values | None:
    """Expert used[turn], or None on a failure. The first turn queues the reads of them all."""
    began = time.perf_counter()
    if not turn and CAN_ADVISE and stack.stored.experts:
      for extent in (extent for expert in used for extent in stack.stored.experts[expert]):
        for file, start, size in spans(extent):
          with contextlib.suppress(OSError):  # it is only advice
            os.posix_fadvise(file.descriptor, start, size, os.POSIX_FADV_WILLNEED)
    try:
      expert = stack[int(used[turn])]
    except FnxError as error:  # raising in a callback would destroy the whole batch's state
      self._error = error
      return None
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(expert))
    self._copied += Reads(size, time.perf_counter() - began)
    return expert


@dataclasses.dataclass(frozen=True)
class Mapped(Weight):
  """A stack of experts [E, out, in] that holds no array. Indexing it reads from the files."""

  files: ExpertFiles = dataclasses.field(repr=False)
  index: int
  dtype: np.dtype
  number: jax.Array | None = None  # that of its files, in a program that takes it as data

  @property
  def files_number(self) -> Any:
    return np.int32(self.files.number) if self.number is None else self.number

  @property
  def stored(self) -> StoredStack:
    return self.files.stacks[self.index]

  @property
  def shape(self) -> tuple[int, ...]:  # type: ignore[override]
    return self.stored.shape

  def astype(self, dtype: Any) -> Self:
    return dataclasses.replace(self, dtype=np.dtype(dtype))

  def __getitem__(self, index: int | slice) -> Any:
    """What the same index gives of the resident stack."""
    chosen = range(len(self))[index]
    if isinstance(chosen, int):
      return self[chosen : chosen + 1][0]
    if chosen.step != 1:
      raise IndexError("a mapped stack gives only consecutive experts")
    rows = self.shape[1]
    values = self.stored.read(chosen.start * rows, (chosen.start + len(chosen)) * rows)
    for extents in self.stored.experts[chosen.start : chosen.stop]:
      for file in {tensor.file for extent in extents for tensor in extent.tensors}:
        file.check_unchanged()
    values = values.astype(self.dtype)
    return jax.tree.map(lambda leaf: leaf.reshape(len(chosen), rows, leaf.shape[-1]), values)

  def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.asarray(self[:], dtype)

  @property
  def form(self) -> Form | None:
    """None if the kernels cannot read it in place."""
    if not self.stored.experts:
      return None
    _, form = as_weight(self.stored.empty).astype(self.dtype).for_kernels()
    return form._replace(shape=self.shape).in_files(self.stored.experts[0])

  def routed(
    self, x: jax.Array, ids: jax.Array, next_stack: Weight | None, backend: Backend
  ) -> jax.Array:
    # Outside a jit of its own, whose cache would keep the files open for ever.
    if not backend.is_exact:
      raise FnxError('exact=False needs resident experts; load them with weights="resident"')
    after = next_stack.bases[0] if next_stack else None
    is_beside = isinstance(after, Mapped) and after.files is self.files
    queued = dataclasses.replace(after, number=None) if is_beside else None  # type: ignore[type-var]
    return routed_products(backend, queued, x, ids, self)

  def routed_on(self, backend: Backend, x: jax.Array, ids: jax.Array, next_stack: Any) -> jax.Array:
    return backend.mapped_matmul(x, ids, self, next_stack)

  def transposed_on(self, backend: Backend, gradients: jax.Array, ids: jax.Array) -> jax.Array:
    return backend.transposed_mapped_matmul(gradients, ids, self)

  @property
  def expert_shapes(self) -> Any:
    no_rows = self.stored.empty.astype(self.dtype)
    rows = self.shape[1]
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype), no_rows)

  def expert(self, used: jax.Array, turn: jax.Array) -> tuple[Resident, jax.Array]:
    """Inside a program: expert used[turn], and whether it could be read. `used` is padded with -1.

    This serves XLA, and stored forms that the kernels cannot read in place.
    """
    shapes, structure = jax.tree.flatten(self.expert_shapes)
    results = *shapes, jax.ShapeDtypeStruct((), bool)
    copy = _copier(self.dtype)
    index = jax.numpy.int32(self.index)
    *leaves, was_read = copy(results, self.files_number, index, used, turn)
    return as_weight(jax.tree.unflatten(structure, leaves)), was_read


jax.tree_util.register_dataclass(Mapped, ("number",), ("files", "index", "dtype"))


def files_of(tree: Any) -> list[ExpertFiles]:
  """Those that any mapped experts in it lie in."""
  nodes = jax.tree.leaves(tree, is_leaf=_is_mapped)
  return list(dict.fromkeys(node.files for node in nodes if _is_mapped(node)))


def with_numbers(tree: Any, numbers: jax.Array) -> Any:
  """The same tree, whose stacks find their files by `numbers`, in the order of `files_of`."""
  by_files = {files: numbers[i] for i, files in enumerate(files_of(tree))}

  def numbered(node: Any) -> Any:
    return dataclasses.replace(node, number=by_files[node.files]) if _is_mapped(node) else node

  return jax.tree.map(numbered, tree, is_leaf=_is_mapped)


def _is_mapped(node: Any) -> bool:
  return isinstance(node, Mapped)


def _copier(dtype: np.dtype) -> HostFunction:
  return find_backend("xla").host_function(functools.partial(_copied, dtype.name))


def _copied(dtype: str, number: Any, index: Any, used: Any, turn: Any) -> tuple[np.ndarray, ...]:
  stack = Mapped(_open[int(number)], int(index), np.dtype(dtype))
  ids = np.asarray(used)
  if (expert := stack.files.copy(stack, ids[ids >= 0], int(turn))) is None:
    blanks = (np.zeros(x.shape, x.dtype) for x in jax.tree.leaves(stack.expert_shapes))
    return *blanks, np.array(False)
  return *jax.tree.leaves(expert), np.array(True)
