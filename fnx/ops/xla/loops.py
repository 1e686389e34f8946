"""Loops whose bodies compile alike in every program.

XLA picks fusions, summation orders and fused multiply-adds by shape. So each exact op is a loop
over pieces of one fixed shape: the number of tokens changes only how often the body runs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def sealed_loop(start: Any, stop: Any, body: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
  """A `fori_loop` with hidden bounds. XLA would inline a loop that it knows to run once."""
  start, stop = lax.optimization_barrier((jnp.int32(start), jnp.int32(stop)))
  return lax.fori_loop(start, stop, body, carry)


def pad_rows(x: jax.Array, rows: int) -> jax.Array:
  return jnp.pad(x, [(0, rows)] + [(0, 0)] * (x.ndim - 1))


def with_spare(x: jax.Array) -> jax.Array:
  """Gives a lone row company. Its slice would be loop-invariant, and its users hoisted."""
  return x if len(x) > 1 else pad_rows(x, 1)


def row(tree: Any, index: jax.Array) -> Any:
  def pick(x: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)

  return jax.tree.map(pick, tree)


def put_row(tree: Any, index: jax.Array, values: Any) -> Any:
  def put(x: jax.Array, value: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)

  return jax.tree.map(put, tree, values)


def map_rows(fn: Callable[..., Any], *args: Any) -> Any:
  """Maps `fn` over the first axis of `args`, one row at a time."""
  count = len(jax.tree.leaves(args)[0])
  traced = jax.jit(fn)  # one trace serves the shapes and the body
  one_row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), args)
  shapes = traced.eval_shape(*one_row)
  blank = jax.tree.map(lambda y: jnp.zeros((max(count, 2), *y.shape), y.dtype), shapes)
  args = jax.tree.map(with_spare, args)
  filled = sealed_loop(0, count, lambda i, out: put_row(out, i, traced(*row(args, i))), blank)
  return jax.tree.map(lambda y: y[:count], filled)
