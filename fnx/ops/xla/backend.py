"""The exact ops as loops over pieces of one shape."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnx.ops.backend import Backend
from fnx.ops.cache import as_cached
from fnx.ops.cpu import library
from fnx.ops.functions import unit_rms
from fnx.ops.host_calls import HostFunction, require_host_device
from fnx.ops.xla import attention, delta, dense_attention, products, sampling, selection, transposed
from fnx.ops.xla.loops import map_rows

# Timed choices differ from one compilation to the next, and excess precision skips roundings.
EXACT_ON_A_GPU = {"xla_gpu_autotune_level": 0, "xla_allow_excess_precision": False}


@dataclasses.dataclass(frozen=True)
class Xla(Backend):
  @property
  def name(self) -> str:
    return "xla"

  @property
  def build(self) -> str:
    return ""

  @property
  def is_remote(self) -> bool:
    return jax.default_backend() != "cpu"

  def exact_options(self) -> dict[str, Any]:
    return EXACT_ON_A_GPU if jax.default_backend() == "gpu" else {}

  def speed_options(self, is_round: bool) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
      return {}
    # The CPU's default order of ops takes twice the scratch memory.
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}

  def host_function(self, function: functools.partial[Any]) -> HostFunction:
    if jax.default_backend() == "cpu" and library.is_built():
      return HostFunction.through(library.loaded(), "fnx_call_host", function)
    require_host_device()
    return HostFunction(function, None)

  def matmul(self, x: Array, weight: Any) -> Array:
    return products.in_tiles(x, weight)

  def expert_matmul(self, x: Array, ids: Array, stack: Any) -> Array:
    return products.expert_by_expert(x, ids, stack)

  def mapped_matmul(self, x: Array, ids: Array, stack: Any, next_stack: Any) -> Array:
    return products.expert_by_expert(x, ids, stack)

  def transposed_matmul(self, gradients: Array, ids: Array | None, weight: Any) -> Array:
    if ids is None:
      return transposed.to_inputs(gradients, weight)
    return transposed.to_experts_inputs(gradients, ids, weight)

  def transposed_mapped_matmul(self, gradients: Array, ids: Array, stack: Any) -> Array:
    return transposed.to_experts_inputs(gradients, ids, stack)

  def decode(self, rows: Any) -> Array:
    # Widened in the loop, or XLA would copy a bfloat16 array for each row written.
    return map_rows(lambda row: row.dense().astype(jnp.float32), rows)

  def map_tokens(self, fn: Callable[..., Any], *args: Any) -> Any:
    return map_rows(fn, *args)

  def rms_norm(self, x: Array, offsets: Array, eps: float) -> Array:
    offsets = offsets.astype(jnp.float32)
    return self.map_tokens(lambda x: unit_rms(x, eps) * (1 + offsets), x)

  def gated_mean(self, gates: Array, x: Array) -> Array:
    return self.map_tokens(lambda gates, x: (jax.nn.sigmoid(gates) * x).mean(0), gates, x)

  def causal_conv(self, x: Array, window: Array, taps: Array, dilation: int) -> Any:
    taps = taps.T.astype(jnp.float32)
    trail = jnp.concatenate([window, x], axis=1)
    _, tokens, channels = x.shape
    views = [trail[:, i * dilation :][:, :tokens].reshape(-1, channels) for i in range(len(taps))]

    def convolve(inputs: list[Array]) -> Array:
      return jax.nn.silu(sum(taps[i] * past for i, past in enumerate(inputs)))

    return self.map_tokens(convolve, views).reshape(x.shape), trail

  def write_cache(self, cache: Array, slots: Array, values: Array) -> Array:
    values = as_cached(values, cache.dtype)
    rows = jnp.arange(len(cache))[:, None]
    return cache.at[rows, slots].set(values, mode="drop", unique_indices=True)

  def delta_rule(self, memory: Array, *tokens: Array) -> tuple[Array, Array]:
    return lax.map(lambda one_row: delta.token_by_token(*one_row), (memory, *tokens))

  def advance_memory(self, memory: Array, *writes: Array, start: Array, stop: Array) -> Array:
    return lax.map(lambda one_row: delta.advance(*one_row), (memory, writes, start, stop))

  def select_blocks(
    self, queries: Array, pooled: Array, positions: Array, block: int, budget: int
  ) -> Array:
    return selection.in_pages(queries, pooled, positions, block, budget)

  def sparse_attention(
    self, queries: Array, keys: Array, values: Array, blocks: Array, positions: Array, block: int
  ) -> Array:
    return attention.in_pages(queries, keys, values, blocks, positions, block)

  def dense_attention(
    self, queries: Array, keys: Array, values: Array, count: Array, may_round: bool
  ) -> Array:
    return dense_attention.in_pages(queries, keys, values, count)

  def draw(self, draws: Any, with_probabilities: bool) -> tuple[Array, Array, Array | None]:
    return sampling.token_by_token(draws, with_probabilities)

  def log_probabilities(self, logits: Array, ids: Array) -> Array:
    totals = self.map_tokens(jax.nn.logsumexp, logits)[:, None]
    known = jnp.where(ids < 0, logits.shape[1], ids)
    return jnp.take_along_axis(logits, known, axis=1) - totals


def find(name: str) -> Xla:
  return Xla()
