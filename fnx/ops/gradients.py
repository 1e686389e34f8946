"""The gradient rule of the exact ops: a back end's own values, and the plain form's derivative."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from fnx.ops.backend import Choice, find_backend, plain


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def with_gradient_of(derivable: Callable[..., Any], exact: Callable[..., Any], *args: Any) -> Any:
  """exact(*args), with the derivative of the other. Neither may close over a traced array."""
  return exact(*args)


@with_gradient_of.defjvp
def _derivative(derivable: Callable[..., Any], exact: Any, args: Any, tangents: Any) -> Any:
  """JAX transposes this for the backward pass, which keeps only the arguments."""
  return with_gradient_of(derivable, exact, *args), jax.jvp(
    jax.checkpoint(derivable), args, tangents
  )[1]


def differentiable(op: str, choice: Choice, **static: Any) -> Callable[..., Any]:
  """That method of a back end, as a function of its arrays."""
  backend = find_backend(choice)
  own, derivable = (functools.partial(getattr(x, op), **static) for x in (backend, plain()))
  return functools.partial(with_gradient_of, derivable, own) if backend.is_exact else own


def closure_converted(fn: Callable[..., Any], *shapes: Any) -> tuple[Callable[..., Any], Any]:
  """A form of `fn` whose first argument is the arrays that it closes over, and those arrays.

  `jax.closure_convert` would keep them alive in its cache.
  """
  traced, results = jax.make_jaxpr(fn, return_shape=True)(*shapes)

  def converted(captured: Any, *args: Any) -> Any:
    outputs = jax.core.eval_jaxpr(traced.jaxpr, captured, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(results), outputs)

  return converted, list(traced.consts)
