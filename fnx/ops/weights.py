"""What the ops need of a matrix, and the two kinds that lie whole in a device's memory.

`composites.py` has the kinds that are made of other weights, and `mapped.py` the one that stays in
its files.
"""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from fnx.errors import FnxError
from fnx.ops.backend import Backend
from fnx.ops.gradients import differentiable
from fnx.ops.linear_maps import dense_product, routed_products
from fnx.ops.shapes import check_shapes
from fnx.ops.xla.loops import row
from fnx.storage.forms import Form
from fnx.storage.gguf_blocks import BlockQuantised
from fnx.storage.quantised import INTEGER_LEVELS, LEAVES, Quantised

jax.tree_util.register_dataclass(Quantised, LEAVES, ("format", "dtype"))
jax.tree_util.register_pytree_with_keys(
  BlockQuantised,
  lambda x: ([(jax.tree_util.GetAttrKey("blocks"), x.blocks)], (x.gguf_type, x.runs, x.dtype)),
  lambda static, leaves: BlockQuantised(next(iter(leaves)), *static),
)


class Weight(abc.ABC):
  """A matrix [out, in] or a stack of experts [E, out, in]. Each kind is a pytree."""

  shape: tuple[int, ...]
  dtype: np.dtype  # to which products round their inputs

  @abc.abstractmethod
  def astype(self, dtype: Any) -> Self: ...

  def __len__(self) -> int:
    return self.shape[0]

  @property
  def bases(self) -> list["Weight"]:
    """The weights that hold its values, without any adapter."""
    return [self]

  mesh: Any = None  # no property, since in one subclass it is a field

  def product(self, x: Array, backend: Backend) -> Array:
    """Maps x [N, in] through it."""
    raise FnxError(f"a {type(self).__name__} weight has no dense product")

  def routed(self, x: Array, ids: Array, next_stack: "Weight | None", backend: Backend) -> Array:
    """Maps x [N, in] through its matrices ids [N, K], giving [N * K, out]."""
    raise FnxError(f"a {type(self).__name__} weight is no stack of experts")

  def rows(self, ids: Array, backend: Backend) -> Array:
    """Rows ids [N] in float32. An id outside it may give any row."""
    raise FnxError(f"the rows of a {type(self).__name__} weight cannot be looked up")


Parameter = Array | np.ndarray | Quantised | Weight


def as_weight(parameter: Any) -> Any:
  """Arrays and `Quantised` matrices know nothing of the ops, so they are wrapped."""
  if isinstance(parameter, Weight):
    return parameter
  return (
    Coded(parameter) if isinstance(parameter, Quantised) else Floats(parameter, parameter.dtype)
  )


def is_encoded(parameter: Any) -> bool:
  return isinstance(parameter, Quantised | Weight)


class Resident(Weight):
  """The kinds that back ends read."""

  is_quantised: ClassVar[bool] = False
  runs: tuple[int, ...] = ()  # the order of its columns, as `BlockQuantised` defines it

  @property
  @abc.abstractmethod
  def format_name(self) -> str: ...

  @abc.abstractmethod
  def dense(self) -> Array:
    """Call it on one fixed shape: with float32 scales, a fused multiply-add would change bits."""

  @abc.abstractmethod
  def for_kernels(self) -> tuple[list[Any], Form]:
    """Its data, scales, biases and row scales, with None for any that it lacks, and their form."""

  @abc.abstractmethod
  def _in_float32(self, backend: Backend) -> Array: ...

  @property
  def has_kernels(self) -> bool:
    return self.dtype in (np.float32, jnp.bfloat16)

  @property
  def mesh(self) -> Mesh | None:
    return getattr(getattr(jax.tree.leaves(self)[0], "sharding", None), "mesh", None)

  def product(self, x: Array, backend: Backend) -> Array:
    return dense_product(backend, x, self)

  @functools.partial(jax.jit, static_argnames="backend")
  def _routed(self, x: Array, ids: Array, backend: Backend) -> Array:
    if backend.is_exact:
      return routed_products(backend, None, x, ids, self)
    return backend.expert_matmul(x, ids, self)

  def routed(self, x: Array, ids: Array, next_stack: Weight | None, backend: Backend) -> Array:
    return self._routed(x, ids, backend)

  def rows(self, ids: Array, backend: Backend) -> Array:
    # Tied to the ids, or XLA hoists a float32 copy of the whole matrix out of a caller's loop.
    tied, ids = lax.optimization_barrier((self, ids))
    return jax.tree.map(lambda leaf: jnp.take(leaf, ids, 0, mode="clip"), tied)._in_float32(backend)

  def routed_on(self, backend: Backend, x: Array, ids: Array, next_stack: Any) -> Array:
    return backend.expert_matmul(x, ids, self)

  def transposed_on(self, backend: Backend, gradients: Array, ids: Array) -> Array:
    return backend.transposed_matmul(gradients, ids, self)

  def expert(self, used: Array, turn: Array) -> tuple["Resident", Any]:
    """Inside a loop: expert used[turn], and whether it could be read."""
    # Tied to the index, or XLA hoists a float32 copy of the whole stack out of the loop.
    tied, index = lax.optimization_barrier((self, used[turn]))
    return row(tied, index), True

  def in_stored_order(self, x: Array) -> Array:
    """Inputs [N, in], with their columns in the order in which it keeps its own."""
    return _by_runs(x, np.argsort(self.runs))

  def in_usual_order(self, x: Array) -> Array:
    """Undoes `in_stored_order`."""
    return _by_runs(x, np.array(self.runs))


@dataclasses.dataclass(frozen=True, eq=False)
class Floats(Resident):
  """It acts in every way as its values in `dtype` would, though they may be held in bfloat16."""

  values: Any
  dtype: np.dtype

  shape = property(lambda self: self.values.shape)
  format_name = property(lambda self: self.values.dtype.name)

  def astype(self, dtype: Any) -> Self:
    return dataclasses.replace(self, dtype=np.dtype(dtype))

  def __getitem__(self, index: Any) -> Any:
    return self.values[index].astype(self.dtype)

  def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.asarray(np.asarray(self.values, self.dtype), dtype)

  def dense(self) -> Array:
    return self.values.astype(self.dtype)

  def for_kernels(self) -> tuple[list[Any], Form]:
    stored = self.values.dtype
    row_bytes = self.shape[-1] * stored.itemsize
    form = Form(self.shape, row_bytes, "plain", stored.name, self.dtype != np.float32)
    return [self.values, None, None, None], form

  def _in_float32(self, backend: Backend) -> Array:
    return self.dense().astype(jnp.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Coded(Resident):
  matrix: Quantised

  is_quantised = True
  shape = property(lambda self: self.matrix.shape)
  dtype = property(lambda self: self.matrix.dtype)
  runs = property(lambda self: self.matrix.runs)
  format_name = property(lambda self: self.matrix.format_name)

  def astype(self, dtype: Any) -> Self:
    return type(self)(self.matrix.astype(dtype))

  def dense(self) -> Array:
    format_ = self.matrix.format
    codes, scales, biases = self.matrix.fields(_unpacked)
    codes = codes.reshape(*scales.shape, format_.group)
    if format_.levels in INTEGER_LEVELS:
      values = codes.astype(jnp.float32) + format_.table[0]
    else:
      values = jnp.asarray(format_.table).at[codes].get(mode="promise_in_bounds")
    values *= scales.astype(jnp.float32)[..., None]
    if self.matrix.row_scales is not None:
      values *= self.matrix.row_scales[..., None]
    if biases is not None:
      values += biases.astype(jnp.float32)[..., None]
    return values.reshape(self.shape).astype(self.dtype)

  def for_kernels(self) -> tuple[list[Any], Form]:
    arrays, form = self.matrix.for_kernels()
    data, scales, biases, row_scales = arrays
    check_shapes(
      "matmul",
      (data, (*self.shape[:-1], form.row_bytes)),
      (biases, np.shape(scales)),
      (row_scales, (*self.shape[:-1], 1)),
    )
    return arrays, form

  def _in_float32(self, backend: Backend) -> Array:
    return differentiable("decode", backend)(self)


jax.tree_util.register_dataclass(Floats, ("values",), ("dtype",))
jax.tree_util.register_dataclass(Coded, ("matrix",), ())


def _by_runs(x: Array, order: np.ndarray) -> Array:
  return x.reshape(len(x), len(order), -1)[:, order].reshape(x.shape) if len(order) else x


def _unpacked(packed: Array, bits: int) -> Array:
  """A run of bytes holds a whole number of codes, and a code spans at most two bytes."""
  run = np.lcm(bits, 8) // 8
  runs = packed.reshape(*packed.shape[:-1], -1, run).astype(jnp.int32)
  codes = []
  for start in range(0, 8 * run, bits):
    byte, shift = divmod(start, 8)
    spill = runs[..., byte + 1] << 8 if shift + bits > 8 else 0
    codes.append((runs[..., byte] | spill) >> shift & 2**bits - 1)
  return jnp.stack(codes, axis=-1)
