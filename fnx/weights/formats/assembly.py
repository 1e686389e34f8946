"""From tensors under published names to the parameters that a config needs. Nothing is read."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnx.config import Config
from fnx.errors import FnxError
from fnx.weights.formats import foreign
from fnx.weights.formats.matrices import (
  Matrix,
  Tensors,
  flat_shape,
  interleaved,
  peek,
  reader,
  stacked,
  take,
)
from fnx.weights.formats.safetensors import compressed_tensors, fp8, mlx, nvfp4
from fnx.weights.tree import TreePath, is_matrix, param_shapes, published_name

_QUANTISED = {"uint32": mlx.take_module, "uint8": nvfp4.take_module}
_UNREADABLE = {"int8": "INT8", "float8_e5m2": "FP8 E5M2"}
# Calibration for quantised keys and values, which changes no weight.
_CACHE_SCALE = re.compile(
  r"\.self_attn\.(.*\.)?((k|v|q|kv|prob)_(scale|zero_point|offset|bias|global_scale)"
  r"|[kv]_proj\.output_scale|[kvq]_bmm_quantizer\.\w+)$"
)

Shape = tuple[int, ...]


def assemble(
  config: Config, stored: Tensors, quantised: Mapping[str, Any], of_head: bool = False
) -> dict[TreePath, Matrix]:
  """The trunk's or the draft head's. Every shape is checked, and a spare tensor is an error.

  `quantised` is what config.json says of the quantisation.
  """
  tensors = {name: x for name, x in stored.items() if not _CACHE_SCALE.search(name)}
  fp8.as_matrices(tensors, quantised)
  _split_appended_injects(config, tensors)
  matrices = {}
  for path, shape in param_shapes(config).items():
    if (path[0] == "mtp") == of_head:
      name = published_name(path)
      matrix = (_take_experts if path[-2] == "experts" else take_matrix)(tensors, name, shape)
      matrices[path] = matrix if is_matrix(path, shape) else matrix.map(np.asarray)
  if tensors:
    raise FnxError(f"tensor {min(tensors)} has no place in the model that its config describes")
  return matrices


def _has(tensors: Tensors, module: str) -> bool:
  return f"{module}.weight" in tensors or f"{module}.weight_packed" in tensors


def take_matrix(tensors: Tensors, name: str, shape: Shape) -> Matrix:
  """The tensor's own dtype says which layout it has."""
  module = name.removesuffix(".weight")
  if name not in tensors and f"{module}.weight_packed" in tensors and len(shape) > 1:
    return compressed_tensors.take_module(tensors, module, shape)
  tensor = peek(tensors, name)
  rows, columns = flat_shape(shape)
  if isinstance(tensor, Matrix):
    if (tensor.rows, tensor.columns) != (rows, columns):
      raise FnxError(
        f"tensor {name} has {tensor.rows} rows of {tensor.columns}, but its config implies"
        f" {rows} of {columns}"
      )
    return tensors.pop(name)
  if tensor.dtype.name in _QUANTISED and len(shape) > 1:
    return _QUANTISED[tensor.dtype.name](tensors, module, shape)
  if tensor.dtype.name == "float8_e4m3fn":
    peek(tensors, f"{name}_scale_inv")  # with its scales, it would be a matrix by now
  if tensor.dtype.name in _UNREADABLE:
    foreign.refuse(name, _UNREADABLE[tensor.dtype.name])
  if "conv1d" in name and tensor.shape == (rows, columns, 1):  # MLX's order; the same bytes
    shape = tensor.shape
  return Matrix.of(take(tensors, name, shape), rows, columns)


def _take_experts(tensors: Tensors, name: str, shape: Shape) -> Matrix:
  """Fused, fused and transposed, a stack for each projection, or a tensor for each expert."""
  module, _, leaf = name.rpartition(".")
  count, rows, columns = shape
  parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
  each = rows // len(parts)
  switch = module.removesuffix("experts") + "switch_mlp"
  if _has(tensors, name):  # fused and quantised
    return take_matrix(tensors, f"{name}.weight", shape)
  if name in tensors:
    if not isinstance(tensors[name], Matrix) and tensors[name].dtype.kind in "iu":
      foreign.refuse(name, "fused FP4")
    if rows != columns and getattr(tensors[name], "shape", None) == (count, columns, rows):
      turned = reader(take(tensors, name, (count, columns, rows)), columns, transposed=True)
      return Matrix(count * rows, columns, turned)
    return take_matrix(tensors, name, shape)
  if len(parts) > 1 and _has(tensors, f"{switch}.{leaf}"):
    return take_matrix(tensors, f"{switch}.{leaf}.weight", shape)
  if _has(tensors, f"{switch}.{parts[0]}"):
    stacks = [
      take_matrix(tensors, f"{switch}.{part}.weight", (count, each, columns)) for part in parts
    ]
    return interleaved(stacks, each) if len(stacks) > 1 else stacks[0]
  if not _has(tensors, f"{module}.0.{parts[0]}"):
    peek(tensors, name)
  names = (f"{module}.{expert}.{part}.weight" for expert in range(count) for part in parts)
  return stacked([take_matrix(tensors, name, (each, columns)) for name in names])


def _split_appended_injects(config: Config, tensors: Tensors) -> None:
  """mlx-lm's layout keeps the inject rows under those of the mixer's first matrix."""
  low = config.hc_lowrank
  count = config.hc_count
  suffix = "input_mix_weight_down.weight"
  for name in [name for name in tensors if name.endswith(suffix)]:
    if getattr(tensors[name], "shape", ())[:1] == (low + count,):
      both = take_matrix(tensors, name, (low + count, count * config.hidden_size))
      inject = name.removesuffix(suffix) + "block_inject_weight.weight"
      tensors[name] = both.cut(0, low)
      tensors[inject] = both.cut(low, count)
