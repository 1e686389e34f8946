"""The ops that read a weight. Products round their inputs to its dtype, and sum in float32."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fnx.ops.backend import Backend, Choice, find_backend
from fnx.ops.gradients import differentiable
from fnx.ops.shapes import check_shapes
from fnx.ops.tokenwise import tokenwise
from fnx.ops.weights import Parameter, as_weight


def matmul(
  x: jax.Array, weight: Parameter, *, exact: bool = True, backend: Choice = "auto"
) -> jax.Array:
  """Maps x [..., in] through weight [out, in], which may be in any of fnx's formats."""
  return _matmul(x, weight, find_backend(backend, exact))


@functools.partial(jax.jit, static_argnames="backend")
def _matmul(x: jax.Array, weight: Parameter, backend: Backend) -> jax.Array:
  rows = x.reshape(-1, x.shape[-1])
  check_shapes("matmul", (rows, (len(rows), weight.shape[-1])))
  product = as_weight(weight).product(rows, backend)
  return product.reshape(*x.shape[:-1], product.shape[1])


@functools.partial(jax.jit, static_argnames="backend")
def biased_product(
  x: jax.Array, weight: jax.Array, bias: jax.Array, *, backend: Choice = "auto"
) -> jax.Array:
  """A product plus a bias, for the many rows of an image. Its bits need not be `matmul`'s."""
  rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
  check_shapes("biased_product", (weight, (len(weight), x.shape[-1])), (bias, (len(weight),)))
  op = differentiable("biased_product", backend)
  return op(rows, as_weight(weight), bias.astype(jnp.float32)).reshape(*x.shape[:-1], len(weight))


def expert_matmul(
  x: jax.Array,
  experts: jax.Array,
  stack: Parameter,
  *,
  backend: Choice = "auto",
  next_stack: Parameter | None = None,
) -> jax.Array:
  """Maps each x [..., in] through the matrix of stack [E, out, in] that experts [...] names.

  x may be [..., 1, in] for experts [..., K]. `next_stack` is about to meet the same experts, so
  if it is mapped, their reads are queued too.
  """
  uses = 1 if x.shape[:-1] == experts.shape else experts.shape[-1]
  rows = x.reshape(-1, x.shape[-1])
  ids = experts.reshape(-1, uses).astype(jnp.int32)
  check_shapes("matmul", (rows, (len(ids), stack.shape[-1])))
  after = None if next_stack is None else as_weight(next_stack)
  out = as_weight(stack).routed(rows, ids, after, find_backend(backend))
  return out.reshape(*experts.shape, stack.shape[1])


def expert_mlp(
  x: jax.Array,
  experts: jax.Array,
  first: Parameter,
  activation: Callable[[jax.Array], jax.Array],
  second: Parameter,
  *,
  backend: Choice = "auto",
) -> jax.Array:
  """Maps x [B, T, D] through both stacks of its experts [B, T, K], giving [B, T, K, D]."""
  hidden = expert_matmul(x[:, :, None], experts, first, next_stack=second, backend=backend)
  hidden = tokenwise(activation, hidden, backend=backend)
  return expert_matmul(hidden, experts, second, backend=backend)


def embed(weight: Parameter, ids: jax.Array, *, backend: Choice = "auto") -> jax.Array:
  """The float32 rows ids [...] of weight [N, D]. An id outside it gives NaN."""
  rows = as_weight(weight).rows(ids.ravel(), find_backend(backend))
  is_inside = (ids >= 0) & (ids < weight.shape[0])
  return jnp.where(is_inside[..., None], rows.reshape(*ids.shape, weight.shape[1]), jnp.nan)
