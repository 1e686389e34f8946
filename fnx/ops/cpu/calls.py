"""The kernels as JAX functions. C++ trusts these shapes, so they are checked here."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnx.errors import FnxError
from fnx.ops.cpu import forms
from fnx.ops.mapped import Mapped
from fnx.ops.weights import Narrow
from fnx.storage.block_quantised import BlockQuantised
from fnx.storage.quantised import Quantised

_ABSENT = np.zeros(0, np.float32)


def _call(name: str, *results: tuple[int, ...], dtype: Any = np.float32, **options: Any) -> Any:
  shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in results]
  return jax.ffi.ffi_call(name, shapes, vmap_method="sequential", **options)


def _check(op: str, *pairs: tuple[Any, tuple[int, ...]]) -> None:
  for array, shape in pairs:
    if array is not None and array.shape != shape:
      raise FnxError(f"{op} was given shape {list(array.shape)} where it needs {list(shape)}")


def takes(weight: Any) -> bool:
  return weight.dtype in (np.float32, jnp.bfloat16)


def matmul(isa: str, x: jax.Array, weight: Any, ids: jax.Array | None = None) -> jax.Array:
  """Maps x [N, in] through weight [out, in], or through the matrices ids [N, K] of a stack."""
  *rows, columns = weight.shape
  stored = weight.values if isinstance(weight, Narrow) else weight
  parts: list[Any] = [stored, None, None, None]
  if isinstance(weight, BlockQuantised):
    parts[0] = weight.blocks
    x = _in_stored_order(x, weight.runs)
  elif isinstance(weight, Quantised):
    _check(
      "matmul",
      (weight.codes, (*rows, columns * weight.format.bits // 8)),
      (weight.biases, weight.scales.shape),
      (weight.row_scales, (*rows, 1)),
    )
    stored = _with_one_float_type(weight)
    parts = [stored.codes, stored.scales, stored.biases, stored.row_scales]
  arrays = (_ABSENT if part is None else part for part in parts)
  call = _product("fnx_matmul", x, weight, ids)
  return call(*arrays, isa=isa, form=forms.form(weight.shape, stored, weight.dtype))[0]


def mapped_matmul(
  isa: str, x: jax.Array, stack: Mapped, ids: jax.Array, next_stack: Mapped | None
) -> jax.Array:
  """The same for a stack that is read in place."""
  mapping = stack.files.mapping
  place = [mapping.number, mapping.first_parts[stack.index], 0, 0]
  if (
    next_stack and next_stack.files is stack.files and len(next_stack.stored.experts) == len(stack)
  ):
    place[2:] = mapping.first_parts[next_stack.index], len(next_stack.stored.experts[0])
  form = forms.form(stack.shape, stack.stored.empty, stack.dtype, stack.stored.experts[0])
  call = _product("fnx_mapped_matmul", x, stack, ids)
  return call(isa=isa, form=form, place=np.array(place, np.int64))[0]


def _product(name: str, x: jax.Array, weight: Any, ids: jax.Array | None) -> Any:
  outputs, inputs = weight.shape[-2:]
  _check("matmul", (x, (len(x) if ids is None else len(ids), inputs)))
  call = _call(name, (len(x) if ids is None else ids.size, outputs))
  return functools.partial(
    call, x.astype(np.float32), _ABSENT if ids is None else ids.astype(np.int32)
  )


def _in_stored_order(x: jax.Array, runs: tuple[int, ...]) -> jax.Array:
  if not runs:
    return x
  return x.reshape(len(x), len(runs), -1)[:, np.argsort(runs)].reshape(x.shape)


def _with_one_float_type(weight: Quantised) -> Quantised:
  dtypes = {leaf.dtype.name for leaf in (weight.scales, weight.biases) if leaf is not None}
  if len(dtypes) == 1 and dtypes.pop() in forms.FLOATS:
    return weight
  return weight.map(lambda leaf: leaf if leaf is weight.codes else leaf.astype(np.float32))


def delta_rule(isa: str, memory: jax.Array, *tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
  queries, keys, values, log_decays, betas = tokens
  _check_delta(memory, keys, values, log_decays)
  _check("delta_rule", (queries, keys.shape), (betas, log_decays.shape))
  return tuple(_call("fnx_delta_rule", values.shape, values.shape)(memory, *tokens, isa=isa))


def advance_memory(isa: str, memory: jax.Array, *writes: jax.Array, start: Any, stop: Any) -> Any:
  _check_delta(memory, *writes)
  bounds = (jnp.broadcast_to(bound, len(memory)).astype(np.int32) for bound in (start, stop))
  call = _call("fnx_advance_memory", memory.shape, input_output_aliases={0: 0})
  return call(memory, *writes, *bounds, isa=isa)[0]


def _check_delta(
  memory: jax.Array, keys: jax.Array, values: jax.Array, log_decays: jax.Array
) -> None:
  (batch, heads, key_width, value_width), tokens = memory.shape, keys.shape[1]
  each = batch, tokens, heads
  _check(
    "the delta rule", (keys, (*each, key_width)), (values, (*each, value_width)), (log_decays, each)
  )


def attention(
  isa: str,
  block: int,
  queries: jax.Array,
  keys: jax.Array,
  values: jax.Array,
  blocks: jax.Array,
  positions: jax.Array,
) -> jax.Array:
  (batch, tokens, _, width), (_, capacity, key_heads, _) = queries.shape, keys.shape
  cache = batch, capacity, key_heads, width
  _check(
    "attention",
    (keys, cache),
    (values, cache),
    (blocks, (batch, tokens, blocks.shape[-1])),
    (positions, (batch, tokens)),
  )
  call = functools.partial(_call("fnx_attention", queries.shape), isa=isa, block=np.int64(block))
  return call(queries, keys, values, blocks.astype(np.int32), positions.astype(np.int32))[0]


def select_blocks(
  isa: str, block: int, budget: int, queries: jax.Array, pooled: jax.Array, positions: jax.Array
) -> jax.Array:
  batch, tokens, _, width = queries.shape
  _check("selection", (pooled, (batch, pooled.shape[1], width)), (positions, (batch, tokens)))
  call = _call("fnx_select_blocks", (batch, tokens, budget), dtype=np.int32)
  return call(queries, pooled, positions.astype(np.int32), isa=isa, block=np.int64(block))[0]


def rms_norm(isa: str, x: jax.Array, offsets: jax.Array, eps: float) -> jax.Array:
  _check("rms_norm", (offsets, x.shape[-offsets.ndim :]))
  rows = x.reshape(-1, offsets.size // x.shape[-1], x.shape[-1]).astype(np.float32)
  normed = _call("fnx_rms_norm", rows.shape)(rows, offsets, isa=isa, epsilon=np.float32(eps))[0]
  return normed.reshape(x.shape)


def gated_mean(isa: str, gates: jax.Array, x: jax.Array) -> jax.Array:
  _check("gated_mean", (gates, x.shape))
  *tokens, count, width = x.shape
  rows = x.reshape(-1, count, width)
  mean = _call("fnx_gated_mean", (len(rows), width))(rows, gates.reshape(rows.shape), isa=isa)[0]
  return mean.reshape(*tokens, width)
