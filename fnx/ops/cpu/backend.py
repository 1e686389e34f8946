"""The CPU kernels as a back end."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnx.errors import FnxError
from fnx.kernels import build
from fnx.ops import arithmetic
from fnx.ops.backend import Backend, require_platform
from fnx.ops.cpu import AMX, ISAS, library
from fnx.ops.fallbacks import in_xla
from fnx.ops.host_calls import HostFunction
from fnx.ops.xla import products
from fnx.ops.xla.backend import Xla
from fnx.translation import Untranslatable, translate

_XLA = Xla()
_ABSENT = np.zeros(0, np.float32)


@dataclasses.dataclass(frozen=True)
class Cpu(Backend):
  isa: str

  @property
  def name(self) -> str:
    return f"cpu-{self.isa}"

  @property
  def build(self) -> str:
    return build.source_digest()

  @property
  def arithmetic(self) -> int | None:
    bundled = arithmetic.bundled()
    return bundled.version if self.isa != AMX and library.hashes(self.isa) == bundled.ops else None

  @property
  def is_remote(self) -> bool:
    return False

  def exact_options(self) -> dict[str, Any]:
    return {}  # XLA only moves data

  def speed_options(self, is_round: bool) -> dict[str, Any]:
    # In a round, XLA's threads would have little to do but take cores from the kernels'.
    single_thread = {"xla_cpu_multi_thread_eigen": False} if is_round else {}
    return _XLA.speed_options(is_round) | single_thread

  def host_function(self, function: functools.partial[Any]) -> HostFunction:
    return _XLA.host_function(function)

  def matmul(self, x: Array, weight: Any) -> Array:
    if weight.has_kernels:
      return self._product(x, weight)
    with in_xla(f"products in {weight.dtype}"):
      return products.in_tiles(x, weight)

  def biased_product(self, x: Array, weight: Any, bias: Array) -> Array:
    if not weight.has_kernels:
      return super().biased_product(x, weight, bias)
    return _call("fnx_biased_product", (len(x), len(weight)))(
      x, weight.dense(), bias, isa=self.isa
    )[0]

  def expert_matmul(self, x: Array, ids: Array, stack: Any) -> Array:
    if stack.has_kernels:
      return self._product(x, stack, ids)
    with in_xla(f"products in {stack.dtype}"):
      return _XLA.expert_matmul(x, ids, stack)

  def open_experts(self, files: Any) -> None:
    _ = files.mapping

  def mapped_matmul(self, x: Array, ids: Array, stack: Any, next_stack: Any) -> Array:
    if not stack.form:
      return products.expert_by_expert(x, ids, stack, self._product)
    return self._mapped_product(x, ids, stack, next_stack)

  def transposed_matmul(self, gradients: Array, ids: Array | None, weight: Any) -> Array:
    if not weight.has_kernels:
      return _XLA.transposed_matmul(gradients, ids, weight)
    return weight.in_usual_order(self._as_stored(gradients, weight, ids, True))

  def transposed_mapped_matmul(self, gradients: Array, ids: Array, stack: Any) -> Array:
    if not stack.form:
      return _XLA.transposed_mapped_matmul(gradients, ids, stack)
    return self._mapped_product(gradients, ids, stack, None, is_transposed=True)

  def decode(self, rows: Any) -> Array:
    if not rows.has_kernels:
      with in_xla(f"rows in {rows.dtype}"):
        return _XLA.decode(rows)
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
      translated = translate(fn, *args)
    except Untranslatable as cause:
      with in_xla(str(cause)):
        return _XLA.map_tokens(fn, *args)
    program = translated.program
    places, scratch_size = program.place()
    numbers: list[int] = []
    for step in program.instructions:
      numbers += step.header
      for view in step.four_views:
        buffer, start = places[view.memory]
        numbers += buffer, start + view.offset, view.row_stride, view.column_stride
    mapped = jax.ffi.ffi_call("fnx_tokenwise", translated.results, vmap_method="sequential")(
      *(x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in translated.operands),
      isa=self.isa,
      instructions=np.array(numbers, np.int32),
      constants=translated.constants,
      scratch_size=np.int64(scratch_size),
      mapped_count=np.int64(translated.mapped_count),
    )
    return translated.finished(mapped)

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

  def write_cache(self, cache: Array, slots: Array, values: Array) -> Array:
    return _XLA.write_cache(cache, slots, values)  # it rounds in integers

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

  def draw(self, draws: Any, with_probabilities: bool) -> tuple[Array, Array, Array | None]:
    each = draws.positions.shape
    shapes = each, each, draws.logits.shape if with_probabilities else (0,)
    results = list(map(jax.ShapeDtypeStruct, shapes, (np.int32, np.float32, np.float32)))
    call = jax.ffi.ffi_call("fnx_draw", results, vmap_method="sequential")
    tokens, confidences, probabilities = call(*draws, isa=self.isa)
    return tokens, confidences, probabilities if with_probabilities else None

  def log_probabilities(self, logits: Array, ids: Array) -> Array:
    return _call("fnx_log_probabilities", ids.shape)(logits, ids, isa=self.isa)[0]


def find(name: str) -> Cpu:
  require_platform(name, "cpu")
  if name == "cpu":
    return _best()
  isa = name.removeprefix("cpu-")
  if not library.supports(isa):
    offered = ", ".join(f"cpu-{each}" for each in (AMX, *ISAS) if library.supports(each))
    raise FnxError(f"this processor cannot run {name}; it has {offered}")
  if fault := _fault("avx512vnni" if isa == AMX else isa):  # on which AMX's are built
    raise FnxError(fault)
  return Cpu(isa)


def _best() -> Cpu:
  return Cpu(next(isa for isa in ISAS if library.supports(isa) and not _fault(isa)))


@functools.cache
def _fault(isa: str) -> str | None:
  """If the portable kernels have other hashes too, their sources were edited, and they decide."""
  found = library.hashes(isa)
  if not (changed := arithmetic.differing(found, arithmetic.bundled().ops)):
    return None
  log = logging.getLogger("fnx")
  if wrong := arithmetic.differing(found, library.hashes("portable")):
    fault = f"the {isa} kernels part from the portable ones in the {wrong[0]}"
    log.warning("An instruction set is left out: %s.", fault)
    return fault
  log.warning("These kernels have bits of their own, in the %s.", changed[0])
  return None


def _or_absent(*arrays: Any) -> list[Any]:
  return [_ABSENT if array is None else array for array in arrays]


def _call(name: str, *results: tuple[int, ...], dtype: Any = np.float32, **options: Any) -> Any:
  shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in results]
  return jax.ffi.ffi_call(name, shapes, vmap_method="sequential", **options)
