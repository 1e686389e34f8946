"""The gated delta rule. Per head, a token does this to the memory M [key width, value width]:

delta = beta * (value - decay * key @ M)
M = decay * M + outer(key, delta)
output = query @ M
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fnx.ops.backend import Backend, Choice, find_backend
from fnx.ops.gradients import differentiable, with_gradient_of
from fnx.ops.shapes import check_shapes


@functools.partial(jax.jit, static_argnames=("exact", "backend"))
def delta_rule(
  memory: jax.Array,
  queries: jax.Array,
  keys: jax.Array,
  values: jax.Array,
  log_decays: jax.Array,
  betas: jax.Array,
  *,
  exact: bool = True,
  backend: Choice = "auto",
) -> tuple[jax.Array, jax.Array]:
  """Returns outputs and deltas, both shaped like values [B, T, H, D]. The memory is only read."""
  _check_writes(memory, keys, values, log_decays)
  check_shapes("the delta rule", (queries, keys.shape), (betas, log_decays.shape))
  rule = differentiable("delta_rule", backend, exact)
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

  def form(exact: bool) -> Callable[..., jax.Array]:
    advance = find_backend(backend, exact).advance_memory
    return lambda start, stop, *arrays: advance(*arrays, start=start, stop=stop)

  return with_gradient_of(form(False), form(True), start, stop, memory, keys, deltas, log_decays)


@functools.cache
def memory_writer(backend: Backend) -> Callable[..., jax.Array]:
  """`advance_memory` on one back end. It is always the same object, so a pytree may hold it."""
  return functools.partial(advance_memory, backend=backend)


def _check_writes(
  memory: jax.Array, keys: jax.Array, values: jax.Array, log_decays: jax.Array
) -> None:
  batch, heads, key_width, value_width = memory.shape
  each = batch, keys.shape[1], heads
  check_shapes(
    "the delta rule", (keys, (*each, key_width)), (values, (*each, value_width)), (log_decays, each)
  )
