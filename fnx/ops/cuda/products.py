"""Launching the products of `kernels/cuda/float_products.h` and `integer_products.h`."""

from typing import Any, NamedTuple

import jax
import numpy as np

from fnx.kernels.formats.gguf_types import TYPES
from fnx.ops.cuda.launches import MULTIPROCESSORS, SHARED_BYTES, THREADS, Output, launch, pieces
from fnx.ops.cuda.library import Library

# Up to these numbers of rows, a product is bound by reading weights and wants many small blocks.
_NARROW_ROWS = 32
_UNGROUPED_ROWS = 320
_MOST_GROUPED_EXPERTS = SHARED_BYTES // 4 - 16
_STEP = 32  # columns
_RUN_STEPS = 16
_ROUNDED_BYTES = 48  # of a step of inputs
_MOST_INTEGER_ROWS = 8  # in the narrow kernel's tile
_ENOUGH_BLOCKS = 2 * MULTIPROCESSORS  # more would only round the same inputs again


class _Plan(NamedTuple):
  kernel: str
  rows: int  # of a block's tile
  outputs: int


_NARROW_FLOATS = _Plan("NarrowFloatProducts", 4, 16)
_WIDE_FLOATS = _Plan("WideFloatProducts", 32, 32)
_WIDE_INTEGERS = _Plan("WideIntegerProducts", 64, 128)
_RESIDENT: dict[str, Any] = {"places": None, "slots": None}


def dense(library: Library, x: jax.Array, weight: Any) -> jax.Array:
  plan = _narrow(weight, len(x), 1) if len(x) <= _NARROW_ROWS else _wide(weight)
  routing = {"ids": None, "order": None, "tiles": None, "rows": len(x), "uses": 1} | _RESIDENT
  return _multiply(library, plan, x, weight, routing | {"tile_count": pieces(len(x), plan.rows)})


def routed(
  library: Library, x: jax.Array, ids: jax.Array, stack: Any, found: dict[str, Any] = _RESIDENT
) -> jax.Array:
  rows = ids.size
  experts = (1, *stack.shape)[-3]
  if rows > _UNGROUPED_ROWS and experts <= _MOST_GROUPED_EXPERTS:
    plan = _wide(stack)
    count = min(rows, rows // plan.rows + experts)
    outputs = {"order": Output((rows,), np.int32), "tiles": Output((count, 3), np.int32)}
    sizes = {"rows": rows, "experts": experts, "tile_count": count, "tile_rows": plan.rows}
    order, tiles = launch(library, "Group", 1, ids=ids, **outputs, **sizes)
    grouping = {"order": order, "tiles": tiles, "tile_count": count}
  else:
    plan = _narrow(stack, 1, rows)
    grouping = {"order": None, "tiles": None, "tile_count": rows}
  routing = {"ids": ids, "rows": rows, "uses": ids.shape[1], **grouping, **found}
  return _multiply(library, plan, x, stack, routing)


def matrix_fields(weight: Any) -> dict[str, Any]:
  (data, scales, biases, row_scales), form = weight.for_kernels()
  arrays = {"data": data, "scales": scales, "biases": biases, "row_scales": row_scales}
  return arrays | {"form": form.fields.tobytes()}


def _has_integer_product(weight: Any) -> bool:
  """As `with_format` decides, in `kernels/formats/formats.h`."""
  form = weight.for_kernels()[1]
  codes = form.format
  fills_steps = not weight.shape[-1] % _STEP and (codes.group == 16 or not codes.group % _STEP)
  is_regular = fills_steps and codes.levels != "fp8" and codes.bits in (2, 3, 4, 5, 6, 8)
  return bool(form.rounds_inputs) and (form.encoding in TYPES or is_regular)


def _wide(weight: Any) -> _Plan:
  return _WIDE_INTEGERS if _has_integer_product(weight) else _WIDE_FLOATS


def _outputs_at_once(steps: int) -> int:
  return max(1, THREADS // steps)


def _narrow(weight: Any, rows: int, repeats: int) -> _Plan:
  """For `repeats` products, of `rows` each."""
  if not _has_integer_product(weight):
    return _NARROW_FLOATS
  steps = weight.shape[-1] // _STEP
  at_once = _outputs_at_once(steps)
  # The arrays of the kernel's `Places`.
  for_all_rows = 16 * at_once * steps + 32
  for_a_row = _ROUNDED_BYTES * steps + at_once * (8 * steps + 4 * pieces(steps, _RUN_STEPS)) + 4
  if (fitting := (SHARED_BYTES - for_all_rows) // for_a_row) < 1:
    return _WIDE_INTEGERS
  tile_rows = max(1, min(rows, fitting, _MOST_INTEGER_ROWS))
  outputs = repeats * pieces(rows, tile_rows) * weight.shape[-2]
  turns = max(1, pieces(outputs, at_once * _ENOUGH_BLOCKS))
  return _Plan("NarrowIntegerProducts", tile_rows, turns * at_once)


def _multiply(
  library: Library, plan: _Plan, x: jax.Array, weight: Any, routing: dict[str, Any]
) -> jax.Array:
  inputs = _inputs(library, plan, weight.in_stored_order(x).astype(np.float32))
  blocks = pieces(weight.shape[-2], plan.outputs) * routing["tile_count"]
  routing = routing | {"tile_rows": plan.rows, "tile_outputs": plan.outputs}
  fields = {"routing": routing, "matrix": matrix_fields(weight), **inputs}
  out = Output((routing["rows"], weight.shape[-2]))
  return launch(library, plan.kernel, blocks, **fields, out=out)[0]


def _inputs(library: Library, plan: _Plan, x: jax.Array) -> dict[str, Any]:
  steps = x.shape[1] // _STEP
  if plan in (_NARROW_FLOATS, _WIDE_FLOATS):
    return {"x": x}
  if plan != _WIDE_INTEGERS:
    return {"x": x, "at_once": _outputs_at_once(steps)}
  rounded = Output((len(x), steps, _ROUNDED_BYTES // 4), np.int32)
  outputs = {"rounded": rounded, "units": Output((len(x),))}
  found = launch(library, "RoundInputs", len(x), x=x, steps=steps, **outputs)
  return dict(zip(outputs, found, strict=True))
