"""FP8 modules: E4M3 codes, each multiplied by the scale of its block."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fnx.errors import FnxError
from fnx.storage import small_floats
from fnx.storage.extents import in_files
from fnx.storage.forms import Format
from fnx.storage.lazy import FileTensor, Lazy, Tensor
from fnx.storage.quantised import Quantised
from fnx.weights.formats.matrices import (
  FLOATS,
  Matrix,
  Tensors,
  coded,
  flat_shape,
  peek,
  reader,
  take,
)

Block = tuple[int, int]  # rows and columns

_USUAL = 128
_CODES = "float8_e4m3fn"
_OF_STACKS = ".experts.gate_up_proj_scale_inv", ".experts.down_proj_scale_inv"
_MICROSCALED, _POWERS_OF_TWO = small_floats.MODES["mxfp8"]


def as_matrices(tensors: Tensors, settings: Mapping[str, Any]) -> None:
  """Puts a `Matrix` in the place of each weight and its scales. `settings` are the config's."""
  blocks = set(_named_blocks(settings))
  has_fp4_experts = settings.get("expert_dtype") == "fp4"
  for name in [name for name in tensors if name.endswith(_OF_STACKS)]:
    if name.removesuffix("_scale_inv") not in tensors:
      _pair_with_each_expert(tensors, name)
  for name, weight in list(tensors.items()):
    if isinstance(weight, Matrix) or len(weight.shape) < 2 or name not in tensors:
      continue
    module = name.removesuffix(".weight")
    # Despite its name, the official scale is a factor too.
    if weight.dtype == _CODES:
      places = f"{name}_scale", f"{name}_scale_inv", f"{module}.scale", f"{module}.qscale_weight"
    elif weight.dtype.name in FLOATS or (has_fp4_experts and weight.dtype == np.int8):
      places = (f"{name}_scale_inv",)  # type: ignore[assignment]
    else:
      continue
    if not (scale := next((place for place in places if place in tensors), None)):
      continue
    for unused in (".input_scale", ".input_scale_ub", ".activation_scale", "_activation_scale"):
      tensors.pop(module + unused, None)
    scales = tensors.pop(scale)
    if scales.dtype.name not in (*FLOATS, "uint8", _POWERS_OF_TWO):
      raise FnxError(f"tensor {scale} is {scales.dtype.name}, which is no type of FP8's scales")
    # transformers leaves a matrix that its blocks do not divide as it was, beside idle scales.
    if weight.dtype == _CODES:
      tensors[name] = _in_blocks(scale, weight, scales, blocks)
    elif weight.dtype == np.int8:
      tensors[name] = _in_four_bits(scale, weight, scales)


def _pair_with_each_expert(tensors: Tensors, name: str) -> None:
  """transformers saves a tensor for each expert's projection, but one for a stack's scales."""
  stack = name.removesuffix("_scale_inv")
  module, _, leaf = stack.rpartition(".")
  parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
  scales = tensors[name]
  if len(scales.shape) != 3:
    raise FnxError(f"tensor {name} has shape {list(scales.shape)}, which is no grid of blocks")
  names = [f"{module}.{i}.{part}.weight" for i in range(len(scales)) for part in parts]
  first = peek(tensors, f"{module}.0.{parts[0]}.weight")
  each, straddling = divmod(scales.shape[1], len(parts))
  if straddling and first.dtype == _CODES:  # a block holds rows of both gate and up
    halves = [take(tensors, half, first.shape, [_CODES]) for half in names]
    shape = 2 * len(first), *first.shape[1:]

    def experts(start: int, stop: int) -> np.ndarray:
      return np.array(list(map(np.asarray, halves[2 * start : 2 * stop]))).reshape(-1, *shape)

    tensors[stack] = Lazy((len(scales), *shape), first.dtype, experts)
    return
  del tensors[name]
  tensors.pop(f"{stack}_activation_scale", None)
  grid = each, scales.shape[2]
  for i, weight in enumerate(names):
    start = scales.start + i * math.prod(grid) * scales.dtype.itemsize
    tensors[f"{weight}_scale_inv"] = FileTensor(scales.file, start, grid, scales.dtype)


def _named_blocks(settings: Mapping[str, Any]) -> Iterator[Block]:
  """In transformers' words and in compressed-tensors'."""
  named = [settings.get("weight_block_size")]
  with contextlib.suppress(AttributeError):
    for group in settings.get("config_groups", {}).values():
      weights = group.get("weights") or {}
      if weights.get("num_bits") == 8 and weights.get("type") == "float":
        named += [weights.get("block_structure"), (size := weights.get("group_size")) and [1, size]]
  for block in filter(None, named):
    sides = block.split("x") if isinstance(block, str) else block
    if not (isinstance(sides, list) and [str(side).isdecimal() for side in sides] == [True] * 2):
      raise FnxError(f"config.json has the FP8 block size {block!r:.40}, not rows and columns")
    yield max(int(sides[0]), 1), max(int(sides[1]), 1)


def _in_blocks(name: str, weight: Tensor, stored: Tensor, blocks: set[Block]) -> Matrix:
  """A scale is kept for each row, so that experts and shares can be cut anywhere."""
  *stack, each, columns = weight.shape
  count = math.prod(stack)
  grid = _grid(name, stored.shape, stack)
  are_powers = stored.dtype.itemsize == 1
  height, width = _block(name, (each, columns), grid, blocks, are_powers, bool(stack))
  codes = reader(weight, columns)
  scales = reader(stored, grid[1])
  format_ = Format(8, math.gcd(width, columns), "fp8")
  of_group = np.arange(0, columns, format_.group) // width

  def read(first: int, stop: int) -> Quantised:
    matrix, row = np.divmod(np.arange(first, stop), each)
    wanted = matrix * grid[0] + row // height
    low, high = (wanted[0], wanted[-1] + 1) if len(wanted) else (0, 0)
    factors = scales(low, high)[wanted - low][:, of_group]
    factors = factors.view(_POWERS_OF_TWO) if are_powers else factors
    return Quantised(codes(first, stop).view(np.uint8), factors, None, None, format_)

  sharing = {"rows_per_scale": height, "groups_per_scale": width // format_.group}
  is_even = count == 1 or not each % height  # or the stack's blocks would straddle its experts
  extents = in_files(count * each, weight, stored, **sharing) if is_even else ()  # type: ignore
  return Matrix(count * each, columns, read, extents)


def _in_four_bits(name: str, codes: Tensor, scales: Tensor) -> Matrix:
  format_, _ = small_floats.MODES["mxfp4"]
  rows, row_bytes = flat_shape(codes.shape)
  if not scales.shape or flat_shape(scales.shape) != (rows, 2 * row_bytes / format_.group):
    raise FnxError(f"tensor {name} has shape {list(scales.shape)}, not a scale for every 32 values")
  return coded(format_, codes, scales, None, _POWERS_OF_TWO if scales.dtype.itemsize == 1 else None)


def _grid(name: str, shape: tuple[int, ...], stack: list[int]) -> Block:
  """Of one matrix's blocks."""
  own = shape[len(stack) :]
  grid = own[:: 2 if len(own) == 4 else 1] if math.prod(own) != 1 else (1, 1)
  if list(shape[: len(stack)]) != stack or len(grid) != 2 or math.prod(grid) != math.prod(own):
    raise FnxError(f"tensor {name} has shape {list(shape)}, which is no grid of blocks")
  return grid[0], grid[1]


def _block(
  name: str, shape: Block, grid: Block, named: set[Block], are_powers: bool, is_stack: bool
) -> Block:
  """The last block of an axis may be cut short, so the grid alone does not give their size."""

  def fits(block: Block) -> bool:
    return grid == (-(-shape[0] // block[0]), -(-shape[1] // block[1]))

  fitting = sorted(filter(fits, named))
  if len({tuple(map(min, block, shape)) for block in fitting}) > 1:
    raise FnxError(f"tensor {name} fits several of the config's block sizes: {fitting}")
  if fitting:
    return fitting[0]
  if are_powers and fits((1, _MICROSCALED.group)):
    return 1, _MICROSCALED.group
  # One scale for a row, for the matrix, or for each of an expert's gate and up.
  has_no_blocks = grid[1] == 1 and grid[0] in (1, shape[0], 2 * is_stack)
  if named and not has_no_blocks:
    raise FnxError(f"tensor {name} has {list(grid)} scales, which fit no block of {sorted(named)}")
  halves = is_stack and grid == (2, 1) and not shape[0] % 2
  return shape[0] // 2 if halves else _side(name, shape[0], grid[0]), _side(name, shape[1], grid[1])


def _side(name: str, size: int, count: int) -> int:
  if count == -(-size // _USUAL):
    return _USUAL
  if not count or size % count:
    raise FnxError(f"tensor {name} has {count} scales along an axis of {size} values")
  return size // count
