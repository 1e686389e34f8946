"""Weights that are made of other weights: spread over devices, adapted, or of several formats."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from fnx.ops.backend import Backend
from fnx.ops.gradients import with_gradient_of
from fnx.ops.tokenwise import tokenwise
from fnx.ops.weights import Resident, Weight, as_weight
from fnx.storage.quantised import Quantised


@dataclasses.dataclass(frozen=True, eq=False)
class Split(Weight):
  """A matrix whose first axis is spread over all the mesh's devices.

  No sum crosses a device: each computes whole outputs, and the outputs are then shared.
  """

  whole: Any
  mesh: Mesh = dataclasses.field()  # or the inherited None would be its default

  shape = property(lambda self: self.whole.shape)
  dtype = property(lambda self: self.whole.dtype)

  def astype(self, dtype: Any) -> Self:
    return dataclasses.replace(self, whole=self.whole.astype(dtype))

  def product(self, x: Array, backend: Backend) -> Array:
    def own_outputs(share: Resident, _: Array, x: Array) -> Array:
      own = share.product(x, backend)
      return lax.all_gather(own, self.mesh.axis_names, axis=1, tiled=True)

    return self._on_each_device(own_outputs, x)

  @functools.partial(jax.jit, static_argnames="backend")
  def _routed(self, x: Array, ids: Array, backend: Backend) -> Array:
    def own_experts(share: Resident, first: Array, x: Array, ids: Array) -> Array:
      is_own = (ids >= first) & (ids < first + len(share))
      # An id past the stack is another device's: it sorts last, and nothing is computed for it.
      own_ids = jnp.where(is_own, ids - first, len(share))
      return self._shared(is_own, share.routed(x, own_ids, None, backend))

    return self._on_each_device(own_experts, x, ids)

  def routed(self, x: Array, ids: Array, next_stack: Weight | None, backend: Backend) -> Array:
    return self._routed(x, ids, backend)

  def rows(self, ids: Array, backend: Backend) -> Array:
    def own_rows(share: Resident, first: Array, ids: Array) -> Array:
      is_own = (ids >= first) & (ids < first + len(share))
      return self._shared(is_own, share.rows(ids - first, backend))

    return self._on_each_device(own_rows, ids)

  def _shared(self, is_own: Array, rows: Array) -> Array:
    """Summed as integers, since XLA's floats would lose subnormals and the sign of a zero."""
    total = functools.partial(lax.psum, axis_name=self.mesh.axis_names)

    def by_bits(own: Array) -> Array:
      return lax.bitcast_convert_type(total(lax.bitcast_convert_type(own, np.int32)), own.dtype)

    return with_gradient_of(total, by_bits, jnp.where(is_own.reshape(-1, 1), rows, 0))

  def _on_each_device(self, fn: Callable[..., Array], *args: Array) -> Array:
    """Runs fn(share, its first row, *args), which must give every device the result."""
    axes = self.mesh.axis_names

    def run(share: Any, *args: Array) -> Array:
      return fn(as_weight(share), lax.axis_index(axes) * share.shape[0], *args)

    specs = PartitionSpec(axes), *(PartitionSpec() for _ in args)
    mapped = jax.shard_map(
      run, mesh=self.mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )
    return mapped(self.whole, *args)


@dataclasses.dataclass(frozen=True, eq=False)
class Adapted(Weight):
  """A matrix or a stack in any form, plus `up` @ `down`. Those two stay in float32."""

  base: Any
  down: Any  # [..., rank, in]
  up: Any  # [..., out, rank]

  shape = property(lambda self: self.base.shape)
  dtype = property(lambda self: self.base.dtype)
  bases = property(lambda self: as_weight(self.base).bases)
  mesh = property(lambda self: as_weight(self.base).mesh)

  def astype(self, dtype: Any) -> Self:
    return dataclasses.replace(self, base=self.base.astype(dtype))

  def __getitem__(self, index: Any) -> "Adapted":
    down = self.down[index] if self.down.ndim == 3 else self.down
    return Adapted(self.base[index], down, self.up[index])

  def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    change = np.asarray(self.up, np.float64) @ np.asarray(self.down, np.float64)
    return np.asarray(np.asarray(self.base, np.float32) + change, dtype or np.float32)

  def product(self, x: Array, backend: Backend) -> Array:
    change = as_weight(self.up).product(as_weight(self.down).product(x, backend), backend)
    return _sum(as_weight(self.base).product(x, backend), change, backend)

  def routed(self, x: Array, ids: Array, next_stack: Weight | None, backend: Backend) -> Array:
    low = as_weight(self.down).routed(x, ids, None, backend)
    change = as_weight(self.up).routed(low, ids.reshape(-1, 1), None, backend)
    return _sum(as_weight(self.base).routed(x, ids, next_stack, backend), change, backend)

  def rows(self, ids: Array, backend: Backend) -> Array:
    change = as_weight(self.down.T).product(as_weight(self.up).rows(ids, backend), backend)
    return _sum(as_weight(self.base).rows(ids, backend), change, backend)


def _sum(own: Array, change: Array, backend: Backend) -> Array:
  return tokenwise(jnp.add, own[None], change[None], backend=backend)[0]


@Quantised.register  # to users, every quantised matrix is of that one type
@dataclasses.dataclass(frozen=True, eq=False)
class Concatenated(Weight):
  """Projections that are one parameter, but keep formats of their own. Their outputs follow."""

  parts: tuple[Any, ...]

  dtype = property(lambda self: self.parts[0].dtype)
  bases = property(lambda self: [base for part in self._weights for base in part.bases])
  mesh = property(lambda self: self._weights[0].mesh)
  _weights = property(lambda self: [as_weight(part) for part in self.parts])

  @property
  def shape(self) -> tuple[int, ...]:  # type: ignore[override]
    *stack, _, inputs = self.parts[0].shape
    return *stack, sum(part.shape[-2] for part in self.parts), inputs

  def astype(self, dtype: Any) -> Self:
    return type(self)(tuple(part.astype(dtype) for part in self.parts))

  def __getitem__(self, index: Any) -> Any:
    """Any experts of a stack; a row of a matrix, or consecutive ones."""
    if len(self.shape) > 2:
      return Concatenated(tuple(part[index] for part in self.parts))
    rows = range(len(self))[index]
    if isinstance(rows, int):
      return np.asarray(self[rows : rows + 1])[0]
    if rows.step != 1:
      raise IndexError("a matrix of several formats gives only consecutive rows")
    starts = itertools.accumulate(map(len, self.parts), initial=0)
    spans = (slice(max(rows.start - start, 0), max(rows.stop - start, 0)) for start in starts)
    return Concatenated(tuple(part[span] for part, span in zip(self.parts, spans, strict=False)))

  def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.concatenate([np.asarray(part, dtype or np.float32) for part in self.parts], axis=-2)

  def product(self, x: Array, backend: Backend) -> Array:
    return jnp.concatenate([part.product(x, backend) for part in self._weights], axis=1)

  def routed(self, x: Array, ids: Array, next_stack: Weight | None, backend: Backend) -> Array:
    pairs = zip(self._weights, [*self._weights[1:], next_stack], strict=True)
    return jnp.concatenate([part.routed(x, ids, after, backend) for part, after in pairs], axis=1)


jax.tree_util.register_dataclass(Split, ("whole",), ("mesh",))
jax.tree_util.register_dataclass(Adapted, ("base", "down", "up"), ())
jax.tree_util.register_dataclass(Concatenated, ("parts",), ())
