"""The forms of a matrix: an array, `Quantised`, `Narrow`, `Mapped`, `Split` or `Adapted`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from fnx.ops.mapped import Mapped
from fnx.storage.block_quantised import BlockQuantised
from fnx.storage.concatenated import Concatenated
from fnx.storage.quantised import INTEGER_LEVELS, LEAVES, Quantised

jax.tree_util.register_dataclass(Quantised, LEAVES, ("format", "dtype"))
jax.tree_util.register_pytree_with_keys(
  BlockQuantised,
  lambda x: ([(jax.tree_util.GetAttrKey("blocks"), x.blocks)], (x.gguf_type, x.runs, x.dtype)),
  lambda static, leaves: BlockQuantised(next(iter(leaves)), *static),
)
jax.tree_util.register_pytree_node(
  Concatenated, lambda x: (x.parts, None), lambda _, parts: Concatenated(*parts)
)


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
  """A matrix whose first axis is spread over all the mesh's devices.

  No sum crosses a device: each computes whole outputs, and the outputs are then shared.
  """

  whole: Any
  mesh: Mesh

  @property
  def shape(self) -> tuple[int, ...]:
    return self.whole.shape

  @property
  def dtype(self) -> np.dtype:
    return self.whole.dtype

  def astype(self, dtype: Any) -> Self:
    return dataclasses.replace(self, whole=self.whole.astype(dtype))

  def on_each_device(self, fn: Callable[..., jax.Array], *args: jax.Array) -> jax.Array:
    """Runs fn(share, its first row, axis names, *args), which must give every device the result."""
    axes = self.mesh.axis_names

    def run(share: Any, *args: jax.Array) -> jax.Array:
      return fn(share, lax.axis_index(axes) * share.shape[0], axes, *args)

    specs = PartitionSpec(axes), *(PartitionSpec() for _ in args)
    mapped = jax.shard_map(
      run, mesh=self.mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )
    return mapped(self.whole, *args)


jax.tree_util.register_dataclass(Split, ("whole",), ("mesh",))


@dataclasses.dataclass(frozen=True, eq=False)
class Narrow:
  """A matrix that is held in bfloat16, and acts in every way as its values in `dtype` would."""

  values: Any
  dtype: np.dtype

  @property
  def shape(self) -> tuple[int, ...]:
    return self.values.shape

  def astype(self, dtype: Any) -> Self:
    return dataclasses.replace(self, dtype=np.dtype(dtype))

  def __len__(self) -> int:
    return len(self.values)

  def __getitem__(self, index: Any) -> Any:
    return self.values[index].astype(self.dtype)

  def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.asarray(np.asarray(self.values, self.dtype), dtype)


jax.tree_util.register_dataclass(Narrow, ("values",), ("dtype",))


@dataclasses.dataclass(frozen=True, eq=False)
class Adapted:
  """A matrix or a stack in any form, plus `up` @ `down`. Those two stay in float32."""

  base: Any
  down: Any  # [..., rank, in]
  up: Any  # [..., out, rank]

  @property
  def shape(self) -> tuple[int, ...]:
    return self.base.shape

  @property
  def dtype(self) -> np.dtype:
    return self.base.dtype

  def astype(self, dtype: Any) -> Self:
    return dataclasses.replace(self, base=self.base.astype(dtype))

  def __len__(self) -> int:
    return self.shape[0]

  def __getitem__(self, index: Any) -> "Adapted":
    down = self.down[index] if self.down.ndim == 3 else self.down
    return Adapted(self.base[index], down, self.up[index])

  def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    change = np.asarray(self.up, np.float64) @ np.asarray(self.down, np.float64)
    return np.asarray(np.asarray(self.base, np.float32) + change, dtype or np.float32)


jax.tree_util.register_dataclass(Adapted, ("base", "down", "up"), ())

Weight = jax.Array | Quantised | Narrow | Mapped | Split | Adapted


def is_encoded(weight: Any) -> bool:
  return isinstance(weight, Quantised | Narrow | Mapped | Split | Adapted)


def dense(weight: Any) -> jax.Array:
  """Call it on one fixed shape: with float32 scales, a fused multiply-add would change bits."""
  if isinstance(weight, Narrow):
    return weight[:]
  if not isinstance(weight, Quantised):
    return weight
  format_ = weight.format
  codes, scales, biases = weight.fields(_unpacked)
  codes = codes.reshape(*scales.shape, format_.group)
  if format_.levels in INTEGER_LEVELS:
    values = codes.astype(jnp.float32) + format_.table[0]
  else:
    values = jnp.asarray(format_.table).at[codes].get(mode="promise_in_bounds")
  values *= scales.astype(jnp.float32)[..., None]
  if weight.row_scales is not None:
    values *= weight.row_scales[..., None]
  if biases is not None:
    values += biases.astype(jnp.float32)[..., None]
  return values.reshape(weight.shape).astype(weight.dtype)


def _unpacked(packed: jax.Array, bits: int) -> jax.Array:
  """A run of bytes holds a whole number of codes, and a code spans at most two bytes."""
  run = np.lcm(bits, 8) // 8
  runs = packed.reshape(*packed.shape[:-1], -1, run).astype(jnp.int32)
  codes = []
  for start in range(0, 8 * run, bits):
    byte, shift = divmod(start, 8)
    spill = runs[..., byte + 1] << 8 if shift + bits > 8 else 0
    codes.append((runs[..., byte] | spill) >> shift & 2**bits - 1)
  return jnp.stack(codes, axis=-1)
