"""Which parameters are spread over a mesh, and putting a parameter on its devices."""

import concurrent.futures
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fnx.errors import FnxError, check_integer
from fnx.ops import Split
from fnx.storage.quantised import Quantised
from fnx.weights.formats.matrices import Matrix
from fnx.weights.tree import TreePath

# Cut along their outputs, so that no sum crosses a device.
_BY_HEADS = ("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj")
_BY_VOCABULARY = ("embed_tokens", "lm_head")
_READERS = 4
_ALIGNMENT = 64  # at which XLA's CPU back end adopts a host buffer without a copy


def make_mesh(mesh: int | Mesh | None) -> Mesh | None:
  """A number stands for that many of `jax.devices()`. A mesh's axes are all used alike."""
  if mesh is None:
    return None
  if isinstance(mesh, Mesh):
    devices = list(mesh.devices.flat)
  else:
    check_integer("mesh", mesh, 1)
    if mesh > jax.device_count():
      raise FnxError(f"a mesh of {mesh} devices was asked for, but JAX has {jax.device_count()}")
    devices = jax.devices()[:mesh]
  if len({device.process_index for device in devices}) < jax.process_count():
    raise FnxError("the mesh must have a device of every process")
  return Mesh(np.array(devices), ("model",)) if len(devices) > 1 or isinstance(mesh, Mesh) else None


def shares(path: TreePath, shape: tuple[int, ...], devices: int) -> int:
  """How many pieces a parameter is cut into: one for each device, or 1 if each has a copy."""
  if path[-2] == "experts" and shape[0] % devices:
    raise FnxError(f"{shape[0]} experts cannot be spread evenly over {devices} devices")
  is_spread = path[-2] in ("experts", *_BY_HEADS, *_BY_VOCABULARY)
  return devices if is_spread and not shape[0] % devices else 1


def described(matrix: Matrix, shape: tuple[int, ...], dtype: np.dtype) -> Any:
  """The parameter's shapes and dtypes in memory."""
  if not isinstance(matrix.empty, Quantised):
    return jax.ShapeDtypeStruct(shape, dtype)
  return matrix.empty.astype(dtype).map(
    lambda leaf: jax.ShapeDtypeStruct((*shape[:-1], leaf.shape[1]), leaf.dtype)
  )


def place(
  path: TreePath, matrix: Matrix, shape: tuple[int, ...], dtype: np.dtype, mesh: Mesh | None
) -> Any:
  """Each device's share is read on its own, and only for the devices of this process."""
  whole = described(matrix, shape, dtype)
  if mesh is None:
    return jax.device_put(read_share(matrix, whole, 0, 1), may_alias=True)
  count = shares(path, shape, mesh.size)
  sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names) if count > 1 else PartitionSpec())
  copy = read_share(matrix, whole, 0, 1) if count == 1 else None
  pieces = []
  for index, device in enumerate(mesh.devices.flat):
    if device in mesh.local_devices:
      share = read_share(matrix, whole, index, count) if copy is None else copy
      pieces.append(jax.device_put(share, device, may_alias=True))

  def join(leaf: jax.ShapeDtypeStruct, *arrays: jax.Array) -> jax.Array:
    return jax.make_array_from_single_device_arrays(leaf.shape, sharding, list(arrays))

  spread = jax.tree.map(join, whole, *pieces)
  return Split(spread, mesh) if count > 1 else spread


def replicated(tree: Any, mesh: Mesh | None) -> Any:
  if mesh is None:
    return jax.device_put(tree)
  everywhere = NamedSharding(mesh, PartitionSpec())
  return jax.tree.map(
    lambda x: jax.make_array_from_callback(x.shape, everywhere, lambda _: np.asarray(x)), tree
  )


def read_share(matrix: Matrix, whole: Any, index: int, count: int) -> Any:
  share = jax.tree.map(lambda x: _aligned((x.shape[0] // count, *x.shape[1:]), x.dtype), whole)
  rows = matrix.rows // count

  def fill(span: tuple[int, int]) -> None:
    place = slice(span[0] - index * rows, span[1] - index * rows)
    for target, values in zip(
      jax.tree.leaves(share), jax.tree.leaves(matrix.read(*span)), strict=True
    ):
      target.reshape(rows, -1)[place] = values

  first, *others = matrix.spans(index * rows, (index + 1) * rows)
  fill(first)  # alone, so that an array which is read whole is read once
  with concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
    list(pool.map(fill, others))
  return share


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
  size = math.prod(shape) * dtype.itemsize
  raw = np.empty(size + _ALIGNMENT, np.uint8)
  return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
