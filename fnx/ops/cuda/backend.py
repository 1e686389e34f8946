"""The CUDA kernels as a back end. Each call lists the fields of its kernel's struct, in order."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnx.errors import FnxError
from fnx.kernels import build
from fnx.ops.backend import Backend, require_platform
from fnx.ops.cuda import first_contact, library, products, tokenwise
from fnx.ops.cuda.launches import MULTIPROCESSORS, THREADS, Output, floats, launch, pieces
from fnx.ops.fallbacks import in_xla
from fnx.ops.host_calls import HostFunction
from fnx.ops.xla.backend import EXACT_ON_A_GPU, Xla
from fnx.ops.xla.products import expert_by_expert
from fnx.translation import Untranslatable

_XLA = Xla()
_HEADS, _KEYS = 4, 64  # that a block of attention has at a time
_MOST_SELECTION_PARTS = 16
# Wider shapes than these do not fit a block's shared memory, and run in XLA.
_WIDEST_DELTA_KEY = 224
_WIDEST_HEAD = 2048
_LARGEST_BUDGET = 2048
_MOST_INDEX_CHANNELS = 2048


@dataclasses.dataclass(frozen=True)
class Cuda(Backend):
  """`target` is a kind of card, such as "sm_90", or one of the emulator's builds."""

  target: str
  sources: Path = build.SOURCES

  @property
  def is_emulated(self) -> bool:
    return self.target in (build.EMULATED, build.SANITISED)

  @property
  def name(self) -> str:
    return "cuda-emulated" if self.is_emulated else "cuda"

  @property
  def library(self) -> library.Library:
    return library.load(self.target, self.sources)

  @property
  def build(self) -> str:
    return self.library.path.name

  @property
  def is_remote(self) -> bool:
    return True  # the emulator too, so that it runs the programs that a card would

  def exact_options(self) -> dict[str, Any]:
    return {} if self.is_emulated else EXACT_ON_A_GPU

  def speed_options(self, is_round: bool) -> dict[str, Any]:
    return _XLA.speed_options(is_round) if self.is_emulated else {}

  def host_function(self, function: functools.partial[Any]) -> HostFunction:
    return HostFunction.through(self.library.functions, self.library.target("call_host"), function)

  def _launch(self, kernel: str, blocks: int, *fields: Any) -> list[Array]:
    return launch(self.library, kernel, blocks, fields)

  def matmuls(self, x: Array, weights: Sequence[Any]) -> list[Array]:
    if not all(weight.has_kernels for weight in weights):
      if len(weights) == 1:
        with in_xla(f"products in {weights[0].dtype}"):
          return _XLA.matmuls(x, weights)
      return [self.matmuls(x, [weight])[0] for weight in weights]
    return products.dense(self.library, x, weights)

  def expert_matmul(self, x: Array, ids: Array, stack: Any) -> Array:
    if not stack.has_kernels:
      with in_xla(f"products in {stack.dtype}"):
        return _XLA.expert_matmul(x, ids, stack)
    return products.routed(self.library, x, ids, stack)

  def mapped_matmul(self, x: Array, ids: Array, stack: Any, next_stack: Any) -> Array:
    def one_expert(tile: Array, weight: Any) -> Array:
      return products.routed(self.library, tile, jnp.zeros((len(tile), 1), np.int32), weight)

    return expert_by_expert(x, ids, stack, one_expert)

  def transposed_matmul(self, gradients: Array, ids: Array | None, weight: Any) -> Array:
    return _XLA.transposed_matmul(gradients, ids, weight)

  def transposed_mapped_matmul(self, gradients: Array, ids: Array, stack: Any) -> Array:
    return _XLA.transposed_mapped_matmul(gradients, ids, stack)

  def decode(self, rows: Any) -> Array:
    if rows.runs or not rows.has_kernels:
      with in_xla("these rows' layout"):
        return _XLA.decode(rows)
    blocks = pieces(len(rows) * pieces(rows.shape[1], 32), THREADS)
    return self._launch("Decode", blocks, *products.matrix_fields(rows), Output(rows.shape))[0]

  def map_tokens(self, fn: Callable[..., Any], *args: Any) -> Any:
    try:
      return tokenwise.map_tokens(self.library, fn, *args)
    except Untranslatable as cause:
      with in_xla(str(cause)):
        return _XLA.map_tokens(fn, *args)

  def rms_norm(self, x: Array, offsets: Array, eps: float) -> Array:
    fields = x, *floats(offsets), Output(x.shape), *offsets.shape, float(eps)
    return self._launch("RmsNorm", len(x) * len(offsets), *fields)[0]

  def gated_mean(self, gates: Array, x: Array) -> Array:
    tokens, _, width = x.shape
    fields = *_float32(gates, x), Output((tokens, width)), *x.shape
    return self._launch("GatedMean", pieces(tokens * width, THREADS), *fields)[0]

  def causal_conv(self, x: Array, window: Array, taps: Array, dilation: int) -> Any:
    batch, tokens, channels = x.shape
    trail = batch, window.shape[1] + tokens, channels
    arrays = *_float32(x, window), *floats(taps), Output(x.shape), Output(trail)
    blocks = pieces(math.prod(trail), THREADS)
    return tuple(self._launch("CausalConv", blocks, *arrays, *x.shape, taps.shape[1], dilation))

  def write_cache(self, cache: Array, slots: Array, values: Array) -> Array:
    written = Output(cache.shape, cache.dtype, starts_as=cache)
    arrays = *floats(written), slots.astype(np.int32), *_float32(values)
    sizes = *slots.shape, cache.shape[1], math.prod(cache.shape[2:])
    return self._launch("WriteCache", pieces(values.size, THREADS), *arrays, *sizes)[0]

  def delta_rule(self, memory: Array, *tokens: Array) -> tuple[Array, Array]:
    batch, heads, key_width, value_width = memory.shape
    if key_width > _WIDEST_DELTA_KEY:
      with in_xla(f"keys wider than {_WIDEST_DELTA_KEY}"):
        return _XLA.delta_rule(memory, *tokens)
    like_values = Output(tokens[2].shape)
    fields = *_float32(memory, *tokens), like_values, like_values, tokens[0].shape[1]
    blocks = batch * heads * pieces(value_width, 32)
    outputs, deltas = self._launch("DeltaRule", blocks, *fields, *memory.shape[1:])
    return outputs, deltas

  def advance_memory(self, memory: Array, *writes: Array, start: Array, stop: Array) -> Array:
    batch, heads, key_width, value_width = memory.shape
    if key_width > _WIDEST_DELTA_KEY:
      with in_xla(f"keys wider than {_WIDEST_DELTA_KEY}"):
        return _XLA.advance_memory(memory, *writes, start=start, stop=stop)
    arrays = Output(memory.shape, starts_as=memory), *_float32(*writes), start, stop
    blocks = pieces(batch * heads * pieces(key_width, 8) * value_width, THREADS)
    return self._launch("AdvanceMemory", blocks, *arrays, *writes[0].shape, value_width)[0]

  def select_blocks(
    self, queries: Array, pooled: Array, positions: Array, block: int, budget: int
  ) -> Array:
    _, tokens, heads, width = queries.shape
    channels = pieces(heads, _HEADS) * _HEADS * pieces(width, 8) * 8
    if budget > _LARGEST_BUDGET or channels > _MOST_INDEX_CHANNELS:
      with in_xla("an indexer of this size"):
        return _XLA.select_blocks(queries, pooled, positions, block, budget)
    parts = min(pieces(MULTIPROCESSORS, positions.size), _MOST_SELECTION_PARTS)
    partials = Output((positions.size, parts, budget, 2), np.uint32) if parts > 1 else None
    chosen = Output((*positions.shape, budget), np.int32)
    arrays = *_float32(queries), *floats(pooled), positions, chosen, partials
    sizes = tokens, heads, width, pooled.shape[1], block, budget, parts, budget + _LARGEST_BUDGET
    return self._launch("SelectBlocks", positions.size * parts, *arrays, *sizes, width**-0.5)[0]

  def sparse_attention(
    self, queries: Array, keys: Array, values: Array, blocks: Array, positions: Array, block: int
  ) -> Array:
    _, tokens, heads, width = queries.shape
    _, capacity, key_heads, _ = keys.shape
    if width > _WIDEST_HEAD:
      with in_xla(f"heads wider than {_WIDEST_HEAD}"):
        return _XLA.sparse_attention(queries, keys, values, blocks, positions, block)
    budget = blocks.shape[-1]
    tasks = positions.size * key_heads * pieces(heads // key_heads, _HEADS) * pieces(width, THREADS)
    parts = pieces((budget + 1) * block - 1, _KEYS) if tasks < 2 * MULTIPROCESSORS else 1
    partials = Output((tasks, parts, _HEADS, 2 + THREADS)) if parts > 1 else None
    arrays = *_float32(queries), *floats(keys), *floats(values), blocks, positions
    sizes = tokens, heads, key_heads, width, capacity, block, budget, parts
    fields = *arrays, Output(queries.shape), partials, *sizes, width**-0.5
    return self._launch("Attention", tasks * parts, *fields)[0]

  def dense_attention(
    self, queries: Array, keys: Array, values: Array, count: Array, may_round: bool
  ) -> Array:
    with in_xla("the vision tower's attention on a GPU"):
      return _XLA.dense_attention(queries, keys, values, count, may_round)

  def draw(self, draws: Any, with_probabilities: bool) -> tuple[Array, Array, Array | None]:
    each = draws.positions.shape
    like_logits = Output(draws.logits.shape)
    arrays = (x if x.size else None for x in draws)
    results = Output(each, np.int32), Output(each), like_logits if with_probabilities else None
    sizes = map(np.int64, (*draws.logits.shape[1:], draws.drafts.shape[2]))
    found = self._launch("Draw", math.prod(each), *arrays, *results, *sizes, like_logits)
    return found[0], found[1], found[2] if with_probabilities else None

  def log_probabilities(self, logits: Array, ids: Array) -> Array:
    fields = logits, ids, Output(ids.shape), logits.shape[1], ids.shape[1]
    return self._launch("LogProbabilities", len(ids), *fields)[0]


def find(name: str) -> Cuda:
  if name == "cuda-emulated":
    require_platform(name, "cpu")
    is_watched = hasattr(ctypes.CDLL(None), "__asan_init")  # AddressSanitizer was preloaded
    target = build.SANITISED if is_watched else build.EMULATED
    library.load(target, build.SOURCES)  # or raise now
    return Cuda(target)
  require_platform(name, "gpu")
  return _for_card()


@functools.cache
def _for_card() -> Cuda:
  device = jax.local_devices()[0]
  capability = str(getattr(device, "compute_capability", "")).replace(".", "")
  if not capability.isdecimal() or int(capability) < 80:
    raise FnxError(f"the CUDA kernels need sm_80 or later, and cannot run on {device.device_kind}")
  backend = Cuda(f"sm_{capability}")
  for each in jax.local_devices():
    backend.library.load_onto(each)
  first_contact.require_agreement(backend, device.device_kind)
  return backend


def _float32(*arrays: Array) -> list[Array]:
  return [array.astype(np.float32) for array in arrays]
