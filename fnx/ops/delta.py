"""The gated delta rule. Per head, a token does this to the memory M [key width, value width]:

delta = beta * (value - decay * key @ M)
M = decay * M + outer(key, delta)
output = query @ M
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.backend import Backend, Choice, find_backend, plain
from fnx.ops.functions import fading
from fnx.ops.gradients import differentiable, with_gradient_of
from fnx.ops.shapes import check_shapes
from fnx.translation import fused_multiply_add


def recall(memory: jax.Array, probes: jax.Array) -> jax.Array:
  """Each head's key or query [H, K] times its memory [H, K, D].

  This and the next two are one token's steps, with the bits of the kernel.
  """
  return lax.dot_general(probes, memory, (((1,), (1,)), ((0,), (0,))), "highest")


def delta_of(
  memory: jax.Array, key: jax.Array, value: jax.Array, log_decay: jax.Array, beta: jax.Array
) -> jax.Array:
  return beta[:, None] * (value - fading(log_decay)[:, None] * recall(memory, key))


def remember(
  memory: jax.Array, key: jax.Array, delta: jax.Array, log_decay: jax.Array
) -> jax.Array:
  decayed = fading(log_decay)[:, None, None] * memory
  return fused_multiply_add(key[:, :, None], delta[:, None, :], decayed)


@functools.partial(jax.jit, static_argnames="backend")
def delta_rule(
  memory: jax.Array,
  queries: jax.Array,
  keys: jax.Array,
  values: jax.Array,
  log_decays: jax.Array,
  betas: jax.Array,
  *,
  backend: Choice = "auto",
) -> tuple[jax.Array, jax.Array]:
  """Returns outputs and deltas, both shaped like values [B, T, H, D]. The memory is only read."""
  _check_writes(memory, keys, values, log_decays)
  check_shapes("the delta rule", (queries, keys.shape), (betas, log_decays.shape))
  rule = differentiable("delta_rule", backend)
  return rule(memory, queries, keys, values, log_decays, betas)


@functools.partial(jax.jit, static_argnames="backend")
def advance_memory(
  memory: jax.Array,
  keys: jax.Array,
  deltas: jax.Array,
  log_decays: jax.Array,
  stop: jax.Array,
  start: jax.Array | int = 0,
  *,
  backend: Choice = "auto",
) -> jax.Array:
  """Writes each row's tokens from start [B] up to stop [B] into memory [B, H, key, value]."""
  _check_writes(memory, keys, deltas, log_decays)
  start, stop = (jnp.broadcast_to(bound, len(memory)).astype(jnp.int32) for bound in (start, stop))

  def by(chosen: Backend) -> Callable[..., jax.Array]:
    return lambda start, stop, *arrays: chosen.advance_memory(*arrays, start=start, stop=stop)

  arrays = memory, keys, deltas, log_decays
  return with_gradient_of(by(plain()), by(find_backend(backend)), start, stop, *arrays)


def _check_writes(
  memory: jax.Array, keys: jax.Array, values: jax.Array, log_decays: jax.Array
) -> None:
  batch, heads, key_width, value_width = memory.shape
  each = batch, keys.shape[1], heads
  check_shapes(
    "the delta rule", (keys, (*each, key_width)), (values, (*each, value_width)), (log_decays, each)
  )
