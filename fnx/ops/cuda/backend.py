"""The CUDA kernels as a back end. Each call names the fields of its kernel's struct."""

import concurrent.futures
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
from fnx.ops import arithmetic
from fnx.ops.backend import Backend, require_platform
from fnx.ops.cuda import (
  expert_cache,
  first_contact,
  host_products,
  joining,
  library,
  products,
  tokenwise,
)
from fnx.ops.cuda.launches import MULTIPROCESSORS, THREADS, Output, floats, launch, pieces
from fnx.ops.fallbacks import in_xla
from fnx.ops.functions import inverse_root
from fnx.ops.host_calls import HostFunction
from fnx.ops.xla.backend import EXACT_ON_A_GPU, Xla
from fnx.translation import Untranslatable

_XLA = Xla()
_QUERIES, _KEYS = 4, 64  # that a block of attention has at a time
_BIASED_SIDE = 64
_MOST_SELECTION_PARTS = 16
# Wider shapes than these do not fit a block, and run in XLA.
_WIDEST_DELTA_KEY = 256
_WIDEST_HEAD = 2048
_LARGEST_BUDGET = 2048
_MOST_INDEX_CHANNELS = 3072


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
  def arithmetic(self) -> int | None:
    return arithmetic.bundled().version  # which `first_contact` holds a card to

  @property
  def is_remote(self) -> bool:
    return True  # the emulator too, so that it runs the programs that a card would

  def exact_options(self) -> dict[str, Any]:
    return {} if self.is_emulated else EXACT_ON_A_GPU

  def speed_options(self, is_round: bool) -> dict[str, Any]:
    return _XLA.speed_options(is_round) if self.is_emulated else {}

  def host_function(self, function: functools.partial[Any]) -> HostFunction:
    return HostFunction.through(self.library.functions, self.library.target("call_host"), function)

  def joined(self, function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(joining.run_joined, function)

  def _launch(self, kernel: str, grid: int, /, **fields: Any) -> list[Array]:
    return launch(self.library, kernel, grid, **fields)

  def matmul(self, x: Array, weight: Any) -> Array:
    if not weight.has_kernels:
      with in_xla(f"products in {weight.dtype}"):
        return _XLA.matmul(x, weight)
    return products.dense(self.library, x, weight)

  def biased_product(self, x: Array, weight: Any, bias: Array) -> Array:
    if not weight.has_kernels:
      return super().biased_product(x, weight, bias)
    outputs, inputs = weight.shape
    grid = pieces(len(x), _BIASED_SIDE) * pieces(outputs, _BIASED_SIDE)
    arrays = {"x": x, "weights": floats(weight.dense()), "bias": bias}
    sizes = {"rows": len(x), "inputs": inputs, "outputs": outputs}
    return self._launch("BiasedProduct", grid, **arrays, **sizes, out=Output((len(x), outputs)))[0]

  def expert_matmul(self, x: Array, ids: Array, stack: Any) -> Array:
    if not stack.has_kernels:
      with in_xla(f"products in {stack.dtype}"):
        return _XLA.expert_matmul(x, ids, stack)
    return products.routed(self.library, x, ids, stack)

  def open_experts(self, files: Any) -> None:
    if self.is_emulated or jax.default_backend() == "gpu":  # or it only compiles
      expert_cache.open_for(files, self.library, self.is_emulated)

  def mapped_matmul(self, x: Array, ids: Array, stack: Any, next_stack: Any) -> Array:
    if stack.dtype not in (np.float32, jnp.bfloat16):
      with in_xla(f"products in {stack.dtype}"):
        return _XLA.mapped_matmul(x, ids, stack, next_stack)
    self.open_experts(stack.files)
    return host_products.routed(self.library, x, ids, stack, is_last=next_stack is None)

  def transposed_matmul(self, gradients: Array, ids: Array | None, weight: Any) -> Array:
    return _XLA.transposed_matmul(gradients, ids, weight)

  def transposed_mapped_matmul(self, gradients: Array, ids: Array, stack: Any) -> Array:
    return _XLA.transposed_mapped_matmul(gradients, ids, stack)

  def decode(self, rows: Any) -> Array:
    if not rows.has_kernels:
      with in_xla(f"rows in {rows.dtype}"):
        return _XLA.decode(rows)
    grid = pieces(len(rows) * pieces(rows.shape[1], 32), THREADS)
    matrix = products.matrix_fields(rows)
    (decoded,) = self._launch("Decode", grid, matrix=matrix, out=Output(rows.shape))
    return rows.in_usual_order(decoded)

  def map_tokens(self, fn: Callable[..., Any], *args: Any) -> Any:
    try:
      return tokenwise.map_tokens(self.library, fn, *args)
    except Untranslatable as cause:
      with in_xla(str(cause)):
        return _XLA.map_tokens(fn, *args)

  def rms_norm(self, x: Array, offsets: Array, eps: float) -> Array:
    arrays = {"x": x, "offsets": floats(offsets), "out": Output(x.shape)}
    sizes = _sizes("count width", offsets.shape)
    return self._launch("RmsNorm", len(x) * len(offsets), **arrays, **sizes, epsilon=eps)[0]

  def gated_mean(self, gates: Array, x: Array) -> Array:
    out = Output((len(x), x.shape[2]))
    fields = _float32(gates=gates, x=x) | _sizes("tokens count width", x.shape)
    return self._launch("GatedMean", _one_thread_each(out.shape), **fields, out=out)[0]

  def causal_conv(self, x: Array, window: Array, taps: Array, dilation: int) -> Any:
    batch, tokens, channels = x.shape
    trail = Output((batch, window.shape[1] + tokens, channels))
    found = self._launch(
      "CausalConv",
      _one_thread_each(trail.shape),
      **_float32(x=x, window=window),
      **_sizes("batch tokens channels", x.shape),
      taps=floats(taps),
      tap_count=taps.shape[1],
      dilation=dilation,
      out=Output(x.shape),
      trail=trail,
    )
    return tuple(found)

  def write_cache(self, cache: Array, slots: Array, values: Array) -> Array:
    return self._launch(
      "WriteCache",
      _one_thread_each(values.shape),
      **_float32(values=values),
      **_sizes("batch tokens", slots.shape),
      cache=floats(Output(cache.shape, cache.dtype, starts_as=cache)),
      slots=slots.astype(np.int32),
      capacity=cache.shape[1],
      width=math.prod(cache.shape[2:]),
    )[0]

  def delta_rule(self, memory: Array, *tokens: Array) -> tuple[Array, Array]:
    batch, heads, key_width, value_width = memory.shape
    if key_width > _WIDEST_DELTA_KEY:
      with in_xla(f"keys wider than {_WIDEST_DELTA_KEY}"):
        return _XLA.delta_rule(memory, *tokens)
    queries, keys, values, log_decays, betas = tokens
    outputs, deltas = self._launch(
      "DeltaRule",
      batch * heads * pieces(value_width, 32),
      **_float32(memory=memory, queries=queries, keys=keys, values=values),
      **_float32(log_decays=log_decays, betas=betas),
      **_sizes("tokens heads key_width", keys.shape[1:]),
      value_width=value_width,
      outputs=Output(values.shape),
      deltas=Output(values.shape),
    )
    return outputs, deltas

  def advance_memory(self, memory: Array, *writes: Array, start: Array, stop: Array) -> Array:
    batch, heads, key_width, value_width = memory.shape
    if key_width > _WIDEST_DELTA_KEY:
      with in_xla(f"keys wider than {_WIDEST_DELTA_KEY}"):
        return _XLA.advance_memory(memory, *writes, start=start, stop=stop)
    keys, deltas, log_decays = writes
    return self._launch(
      "AdvanceMemory",
      _one_thread_each((batch, heads, pieces(key_width, 8), value_width)),
      **_float32(keys=keys, deltas=deltas, log_decays=log_decays),
      **_sizes("batch tokens heads key_width", keys.shape),
      value_width=value_width,
      starts=start,
      stops=stop,
      memory=Output(memory.shape, starts_as=memory),
    )[0]

  def select_blocks(
    self, queries: Array, pooled: Array, positions: Array, block: int, budget: int
  ) -> Array:
    heads, width = queries.shape[2:]
    if budget > _LARGEST_BUDGET or heads * (pieces(width, 16) * 16 + 4) > _MOST_INDEX_CHANNELS:
      with in_xla("an indexer of this size"):
        return _XLA.select_blocks(queries, pooled, positions, block, budget)
    parts = min(pieces(MULTIPROCESSORS, positions.size), _MOST_SELECTION_PARTS)
    return self._launch(
      "SelectBlocks",
      positions.size * parts,
      **_float32(queries=queries),
      **_sizes("tokens heads width", queries.shape[1:]),
      pooled=floats(pooled),
      positions=positions,
      blocks=pooled.shape[1],
      block_size=block,
      budget=budget,
      parts=parts,
      room=budget + _LARGEST_BUDGET,
      scale=inverse_root(width),
      out=Output((*positions.shape, budget), np.int32),
      partials=Output((positions.size, parts, budget, 2), np.uint32) if parts > 1 else None,
    )[0]

  def sparse_attention(
    self, queries: Array, keys: Array, values: Array, blocks: Array, positions: Array, block: int
  ) -> Array:
    heads, width = queries.shape[2:]
    key_heads = keys.shape[2]
    if width > _WIDEST_HEAD:
      with in_xla(f"heads wider than {_WIDEST_HEAD}"):
        return _XLA.sparse_attention(queries, keys, values, blocks, positions, block)
    budget = blocks.shape[-1]
    groups = key_heads * pieces(heads // key_heads, _QUERIES)
    tasks = positions.size * groups * pieces(width, THREADS)
    parts = pieces((budget + 1) * block - 1, _KEYS) if tasks < 2 * MULTIPROCESSORS else 1
    return self._launch(
      "Attention",
      tasks * parts,
      **_float32(queries=queries),
      **_sizes("tokens heads width", queries.shape[1:]),
      **_sizes("capacity key_heads", keys.shape[1:3]),
      keys=floats(keys),
      values=floats(values),
      blocks=blocks,
      positions=positions,
      block_size=block,
      budget=budget,
      parts=parts,
      scale=inverse_root(width),
      out=Output(queries.shape),
      partials=Output((tasks, parts, _QUERIES, 2 + THREADS)) if parts > 1 else None,
    )[0]

  def dense_attention(
    self, queries: Array, keys: Array, values: Array, count: Array, may_round: bool
  ) -> Array:
    heads, patches, width = queries.shape
    if width > THREADS:
      with in_xla(f"a vision tower's heads wider than {THREADS}"):
        return _XLA.dense_attention(queries, keys, values, count, may_round)
    groups = THREADS // max(width, _KEYS)
    return self._launch(
      "DenseAttention",
      heads * pieces(patches, groups * _QUERIES),
      **_float32(queries=queries, keys=keys, values=values),
      **_sizes("heads patches width", queries.shape),
      count=jnp.asarray(count, np.int32),
      groups=groups,
      scale=inverse_root(width),
      out=Output((patches, heads, width)),
    )[0]

  def draw(self, draws: Any, with_probabilities: bool) -> tuple[Array, Array, Array | None]:
    each = draws.positions.shape
    found = self._launch(
      "Draw",
      math.prod(each),
      **_sizes("tokens size", draws.logits.shape[1:]),
      logits=draws.logits,
      positions=draws.positions,
      forced=draws.forced,
      drafts=draws.drafts if draws.drafts.size else None,
      depth=draws.drafts.shape[2],
      counts=draws.counts,
      in_prompt=draws.in_prompt,
      bias=draws.bias,
      repetitions=draws.repetition,
      frequency_penalties=draws.frequency_penalty,
      presence_penalties=draws.presence_penalty,
      temperatures=draws.temperature,
      top_ks=draws.top_k,
      top_ps=draws.top_p,
      min_ps=draws.min_p,
      seeds=draws.seed,
      drawn=Output(each, np.int32),
      confidences=Output(each),
      probabilities=Output(draws.logits.shape) if with_probabilities else None,
      steered=Output(draws.logits.shape),
    )
    return found[0], found[1], found[2] if with_probabilities else None

  def log_probabilities(self, logits: Array, ids: Array) -> Array:
    arrays = {"logits": logits, "ids": ids, "out": Output(ids.shape)}
    sizes = {"size": logits.shape[1], "count": ids.shape[1]}
    return self._launch("LogProbabilities", len(ids), **arrays, **sizes)[0]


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
  with concurrent.futures.ThreadPoolExecutor(1) as pool:  # so that this thread keeps its card
    list(pool.map(backend.library.load_onto, jax.local_devices()))
  first_contact.require_hashes(backend, device)
  return backend


def _float32(**arrays: Array) -> dict[str, Any]:
  return {name: array.astype(np.float32) for name, array in arrays.items()}


def _sizes(names: str, shape: Sequence[int]) -> dict[str, Any]:
  return dict(zip(names.split(), shape, strict=True))


def _one_thread_each(shape: Sequence[int]) -> int:
  return pieces(math.prod(shape), THREADS)
