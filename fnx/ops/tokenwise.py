"""Any arithmetic that reads one token."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from fnx.ops.backend import Backend, Choice, find_backend
from fnx.ops.gradients import closure_converted, with_gradient_of


def tokenwise(
  fn: Callable[..., Any], *args: Any, exact: bool = True, backend: Choice = "xla"
) -> Any:
  """Maps `fn`, written for one token, over the leading [B, T] of `args`.

  With `exact`, a token's result has the same bits at any B and T. Without it this is `vmap`.
  The kernels run `fn` if they have instructions for all that it does. Otherwise XLA loops over it,
  and fnx says so.
  """
  batch, tokens = jax.tree.leaves(args)[0].shape[:2]
  flat = jax.tree.map(lambda x: x.reshape(batch * tokens, *x.shape[2:]), args)
  chosen = find_backend(backend, exact)
  mapped = _exactly(chosen, fn, flat) if chosen.is_exact else jax.vmap(fn)(*flat)
  return jax.tree.map(lambda y: y.reshape(batch, tokens, *y.shape[1:]), mapped)


def _exactly(backend: Backend, fn: Callable[..., Any], args: Any) -> Any:
  one_token = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), args)
  converted, captured = closure_converted(fn, *one_token)

  def plain(captured: Any, *args: Any) -> Any:
    return jax.vmap(functools.partial(converted, captured))(*args)

  def exact(captured: Any, *args: Any) -> Any:
    return backend.map_tokens(functools.partial(converted, captured), *args)

  return with_gradient_of(plain, exact, captured, *args)
