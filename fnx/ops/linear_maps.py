"""A back end's products, with their gradient rules. Rounding the inputs counts as no change.

The backward pass reads each matrix as it is stored. On `xla` the plain form's derivative stands in
where it fits in memory, since that has a forward mode too.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fnx.ops.backend import Backend
from fnx.ops.gradients import differentiable
from fnx.ops.xla import products, transposed


def dense_product(backend: Backend, x: jax.Array, weight: Any) -> jax.Array:
  if backend.name == "xla":
    return differentiable("matmul", backend)(x, weight)
  return _dense(backend, x, weight)


def routed_products(
  backend: Backend, next_stack: Any, x: jax.Array, ids: jax.Array, stack: Any
) -> jax.Array:
  if backend.name == "xla" and _has_arrays(stack) and products.may_copy(ids, stack):
    return differentiable("expert_matmul", backend)(x, ids, stack)
  return _routed(backend, next_stack, x, ids, stack)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dense(backend: Backend, x: jax.Array, weight: Any) -> jax.Array:
  return backend.matmul(x, weight)


def _dense_forward(backend: Backend, *args: Any) -> Any:
  return _dense(backend, *args), args


def _dense_backward(backend: Backend, args: Any, gradients: jax.Array) -> Any:
  x, weight = args
  of_x = backend.transposed_matmul(gradients, None, weight)
  return of_x.astype(x.dtype), _of_leaves(weight, transposed.to_matrix(gradients, x))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _routed(
  backend: Backend, next_stack: Any, x: jax.Array, ids: jax.Array, stack: Any
) -> jax.Array:
  return stack.routed_on(backend, x, ids, next_stack)


def _routed_forward(backend: Backend, next_stack: Any, *args: Any) -> Any:
  return _routed(backend, next_stack, *args), args


def _routed_backward(backend: Backend, _: Any, args: Any, gradients: jax.Array) -> Any:
  x, ids, stack = args
  of_x = stack.transposed_on(backend, gradients, ids).reshape(*ids.shape, -1).sum(1)
  of_stack = None
  if _has_arrays(stack):
    of_stack = _of_leaves(stack, transposed.to_stack(gradients, x, ids, len(stack)))
  return of_x.astype(x.dtype), None, of_stack


def _has_arrays(stack: Any) -> bool:
  """One that stays in its files has at most their number."""
  return any(leaf.ndim for leaf in jax.tree.leaves(stack))


def _of_leaves(weight: Any, of_values: jax.Array) -> Any:
  """If a weight is frozen, compiling drops this, and with it the gradient of its values."""
  return jax.vjp(lambda held: held.astype(jnp.float32).dense(), weight)[1](of_values)[0]


_dense.defvjp(_dense_forward, _dense_backward)
_routed.defvjp(_routed_forward, _routed_backward)
