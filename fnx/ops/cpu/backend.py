"""The CPU kernels as a back end."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnx.errors import FnxError
from fnx.kernels import build
from fnx.ops import translation
from fnx.ops.backend import require_platform
from fnx.ops.cpu import library
from fnx.ops.xla import products
from fnx.ops.xla.backend import Xla

_ABSENT = np.zeros(0, np.float32)


@dataclasses.dataclass(frozen=True)
class Cpu(Xla):
  isa: str

  @property
  def name(self) -> str:
    return f"cpu-{self.isa}"

  @property
  def build(self) -> str:
    return build.library_name()

  def compiler_options(self, is_round: bool) -> dict[str, Any]:
    # In a round, XLA's threads would have little to do but take cores from the kernels'.
    single_thread = {"xla_cpu_multi_thread_eigen": False} if is_round else {}
    return super().compiler_options(is_round) | single_thread

  def matmuls(self, x: Array, weights: Sequence[Any]) -> list[Array]:
    return [
      self._product(x, weight) if weight.has_kernels else products.in_tiles(x, weight)
      for weight in weights
    ]

  def affine(self, x: Array, weight: Any, bias: Array) -> Array:
    if not weight.has_kernels:
      return super().affine(x, weight, bias)
    return _call("fnx_affine", (len(x), len(weight)))(x, weight.dense(), bias, isa=self.isa)[0]

  def expert_matmul(self, x: Array, ids: Array, stack: Any) -> Array:
    if not stack.has_kernels:
      return super().expert_matmul(x, ids, stack)
    return self._product(x, stack, ids)

  def mapped_matmul(self, x: Array, ids: Array, stack: Any, next_stack: Any) -> Array:
    if not stack.form:
      return products.expert_by_expert(x, ids, stack, self._product)
    return self._mapped_product(x, ids, stack, next_stack)

  def transposed_matmul(self, gradients: Array, ids: Array | None, weight: Any) -> Array:
    if not weight.has_kernels:
      return super().transposed_matmul(gradients, ids, weight)
    return weight.in_usual_order(self._as_stored(gradients, weight, ids, True))

  def transposed_mapped_matmul(self, gradients: Array, ids: Array, stack: Any) -> Array:
    if not stack.form:
      return super().transposed_mapped_matmul(gradients, ids, stack)
    return self._mapped_product(gradients, ids, stack, None, is_transposed=True)

  def decode(self, rows: Any) -> Array:
    if not rows.has_kernels:
      return super().decode(rows)
    parts, form = rows.for_kernels()
    (decoded,) = _call("fnx_decode", rows.shape)(*_or_absent(*parts), form=form.fields)
    return rows.in_usual_order(decoded)

  def _product(self, x: Array, weight: Any, ids: Array | None = None) -> Array:
    return self._as_stored(weight.in_stored_order(x), weight, ids, False)

  def _as_stored(self, x: Array, weight: Any, ids: Array | None, is_transposed: bool) -> Array:
    parts, form = weight.for_kernels()
    arrays = _or_absent(ids, *parts)
    width = weight.shape[-1 if is_transposed else -2]
    call = _call("fnx_matmul", (len(x) if ids is None else ids.size, width))
    x = x.astype(np.float32)
    return call(x, *arrays, isa=self.isa, is_transposed=is_transposed, form=form.fields)[0]

  def _mapped_product(
    self, x: Array, ids: Any, stack: Any, next_stack: Any, is_transposed: bool = False
  ) -> Array:
    mapping = stack.files.mapping
    place = np.array([mapping.first_parts[stack.index], 0, 0], np.int64)
    if next_stack and len(next_stack.stored.experts) == len(stack):
      place[1:] = mapping.first_parts[next_stack.index], len(next_stack.stored.experts[0])
    form = stack.form.fields
    call = _call("fnx_mapped_matmul", (ids.size, stack.shape[2 if is_transposed else 1]))
    arrays = x.astype(np.float32), ids, stack.files_number
    return call(*arrays, isa=self.isa, is_transposed=is_transposed, form=form, place=place)[0]

  def map_tokens(self, fn: Callable[..., Any], *args: Any) -> Any:
    try:
      translated = translation.translate(fn, *args)
    except translation.Untranslatable:
      return super().map_tokens(fn, *args)
    program = translated.program
    places, scratch_size = program.place()
    numbers: list[int] = []
    for step in program.instructions:
      numbers += step.header
      for view in step.four_views:
        buffer, start = places[view.memory]
        numbers += buffer, start + view.offset, view.row_stride, view.column_stride
    mapped = jax.ffi.ffi_call("fnx_tokenwise", translated.results, vmap_method="sequential")(
      *(x if x.dtype == np.int32 else x.astype(np.float32) for x in translated.operands),
      isa=self.isa,
      instructions=np.array(numbers, np.int32),
      constants=translated.constants,
      scratch_size=np.int64(scratch_size),
      mapped_count=np.int64(translated.mapped_count),
    )
    return jax.tree.unflatten(translated.structure, mapped)

  def rms_norm(self, x: Array, offsets: Array, eps: float) -> Array:
    call = _call("fnx_rms_norm", x.shape)
    return call(x, offsets.astype(np.float32), isa=self.isa, epsilon=np.float32(eps))[0]

  def gated_mean(self, gates: Array, x: Array) -> Array:
    return _call("fnx_gated_mean", (len(x), x.shape[2]))(x, gates, isa=self.isa)[0]

  def causal_conv(self, x: Array, window: Array, taps: Array, dilation: int) -> Any:
    arrays = (array.astype(np.float32) for array in (x, window, taps.T))
    call = _call("fnx_causal_conv", x.shape)
    (outputs,) = call(*arrays, isa=self.isa, dilation=np.int64(dilation))
    return outputs, jnp.concatenate([window, x], axis=1)

  def delta_rule(self, memory: Array, *tokens: Array) -> tuple[Array, Array]:
    shape = tokens[2].shape
    return tuple(_call("fnx_delta_rule", shape, shape)(memory, *tokens, isa=self.isa))

  def advance_memory(self, memory: Array, *writes: Array, start: Array, stop: Array) -> Array:
    call = _call("fnx_advance_memory", memory.shape, input_output_aliases={0: 0})
    return call(memory, *writes, start, stop, isa=self.isa)[0]

  def select_blocks(
    self, queries: Array, pooled: Array, positions: Array, block: int, budget: int
  ) -> Array:
    call = _call("fnx_select_blocks", (*positions.shape, budget), dtype=np.int32)
    return call(queries, pooled, positions, isa=self.isa, block=np.int64(block))[0]

  def sparse_attention(
    self, queries: Array, keys: Array, values: Array, blocks: Array, positions: Array, block: int
  ) -> Array:
    call = _call("fnx_attention", queries.shape)
    return call(queries, keys, values, blocks, positions, isa=self.isa, block=np.int64(block))[0]

  def dense_attention(
    self, queries: Array, keys: Array, values: Array, count: Array, may_round: bool
  ) -> Array:
    heads, patches, width = queries.shape
    call = _call("fnx_dense_attention", (patches, heads, width))
    return call(queries, keys, values, count, isa=self.isa, may_round=may_round)[0]


def find(name: str) -> Cpu:
  require_platform(name, "cpu")
  offered = [Cpu(isa) for isa in library.supported()]
  for backend in offered:
    if name in ("cpu", backend.name):
      return backend
  names = ", ".join(backend.name for backend in offered)
  raise FnxError(f"this processor cannot run {name}; it has {names}")


def _or_absent(*arrays: Any) -> list[Any]:
  return [_ABSENT if array is None else array for array in arrays]


def _call(name: str, *results: tuple[int, ...], dtype: Any = np.float32, **options: Any) -> Any:
  shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in results]
  return jax.ffi.ffi_call(name, shapes, vmap_method="sequential", **options)
