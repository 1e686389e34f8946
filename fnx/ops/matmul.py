"""Dense and routed products. Inputs are rounded to the weights' dtype; sums are float32."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnx.errors import FnxError
from fnx.ops.backend import Choice, find_backend
from fnx.ops.gradients import differentiable
from fnx.ops.linear_maps import dense_products, routed_products
from fnx.ops.mapped import Mapped
from fnx.ops.shapes import check_shapes
from fnx.ops.weights import Adapted, Split, Weight
from fnx.storage.concatenated import Concatenated


def matmul(
  x: jax.Array, weight: Weight, *, exact: bool = True, backend: Choice = "auto"
) -> jax.Array:
  """Maps x [..., in] through weight [out, in]."""
  return matmuls(x, [weight], exact=exact, backend=backend)[0]


@functools.partial(jax.jit, static_argnames=("exact", "backend"))
def matmuls(
  x: jax.Array, weights: Sequence[Any], *, exact: bool = True, backend: Choice = "auto"
) -> list[jax.Array]:
  """The bits that `matmul` gives for each weight. A back end may compute them all at once."""

  def own_outputs(share: Any, _: jax.Array, axes: Any, x: jax.Array) -> jax.Array:
    own = matmul(x, share, exact=exact, backend=backend)
    return lax.all_gather(own, axes, axis=x.ndim - 1, tiled=True)

  if any(isinstance(weight, Adapted) for weight in weights):
    return _with_adapters(x, weights, exact=exact, backend=backend)
  rows = x.reshape(-1, x.shape[-1])
  for weight in weights:
    check_shapes("matmul", (rows, (len(rows), weight.shape[-1])))
  whole = [weight for weight in weights if not isinstance(weight, Split)]
  chosen = find_backend(backend, exact)
  products = iter(dense_products(chosen, rows, whole) if exact else chosen.matmuls(rows, whole))
  return [
    weight.on_each_device(own_outputs, x)
    if isinstance(weight, Split)
    else next(products).reshape(*x.shape[:-1], len(weight))
    for weight in weights
  ]


@functools.partial(jax.jit, static_argnames=("exact", "backend"))
def affine(
  x: jax.Array, weight: jax.Array, bias: jax.Array, *, exact: bool = True, backend: Choice = "auto"
) -> jax.Array:
  """A product plus a bias, for the many rows of an image. Its bits need not be `matmul`'s."""
  rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
  check_shapes("affine", (weight, (len(weight), x.shape[-1])), (bias, (len(weight),)))
  mapped = differentiable("affine", backend, exact)(rows, weight, bias.astype(jnp.float32))
  return mapped.reshape(*x.shape[:-1], len(weight))


def _with_adapters(x: jax.Array, weights: Sequence[Any], **form: Any) -> list[jax.Array]:
  products = matmuls(x, [w.base if isinstance(w, Adapted) else w for w in weights], **form)
  lows = iter(matmuls(x, [w.down for w in weights if isinstance(w, Adapted)], **form))
  return [
    product + matmul(next(lows), weight.up, **form) if isinstance(weight, Adapted) else product
    for product, weight in zip(products, weights, strict=True)
  ]


def expert_matmul(
  x: jax.Array,
  experts: jax.Array,
  stack: Weight,
  *,
  exact: bool = True,
  backend: Choice = "auto",
  next_stack: Weight | None = None,
) -> jax.Array:
  """Maps each x [..., in] through the matrix of stack [E, out, in] that experts [...] names.

  x may be [..., 1, in] for experts [..., K]. `next_stack` is about to meet the same experts, so
  if it is mapped, their reads are queued too.
  """
  product = functools.partial(expert_matmul, x, experts, exact=exact, backend=backend)
  if isinstance(stack, Adapted):
    change = expert_matmul(product(stack.down), experts, stack.up, exact=exact, backend=backend)
    return product(stack.base, next_stack=next_stack) + change
  if isinstance(stack, Concatenated):
    successors = *stack.parts[1:], next_stack
    outputs = [product(a, next_stack=b) for a, b in zip(stack.parts, successors, strict=True)]
    return jnp.concatenate(outputs, axis=-1)
  if not isinstance(stack, Mapped):
    return _resident_experts(x, experts, stack, exact=exact, backend=backend)
  # Outside a jit of its own, whose cache would keep the files open for ever.
  if not exact:
    raise FnxError('exact=False needs resident experts; load them with weights="resident"')
  while isinstance(next_stack, Adapted):
    next_stack = next_stack.base
  queued = next_stack if isinstance(next_stack, Mapped) else None
  out = routed_products(find_backend(backend), queued, *_by_input(x, experts, stack), stack)
  return out.reshape(*experts.shape, stack.shape[1])


@functools.partial(jax.jit, static_argnames=("exact", "backend"))
def _resident_experts(
  x: jax.Array, experts: jax.Array, stack: Any, *, exact: bool, backend: Choice
) -> jax.Array:
  def own_experts(share: Any, first: jax.Array, axes: Any, x: jax.Array, ids: jax.Array) -> Any:
    is_own = (ids >= first) & (ids < first + len(share))
    # An id past the stack is another device's: it sorts last, and nothing is computed for it.
    own_ids = jnp.where(is_own, ids - first, len(share))
    out = expert_matmul(x, own_ids, share, exact=exact, backend=backend)
    return lax.psum(jnp.where(is_own[..., None], out, 0), axes)

  if isinstance(stack, Split):
    return stack.on_each_device(own_experts, x, experts)
  chosen = find_backend(backend, exact)
  arrays = *_by_input(x, experts, stack), stack
  out = routed_products(chosen, None, *arrays) if exact else chosen.expert_matmul(*arrays)
  return out.reshape(*experts.shape, stack.shape[1])


def _by_input(x: jax.Array, experts: jax.Array, stack: Any) -> tuple[jax.Array, jax.Array]:
  """Inputs [N, in], and each input's experts [N, K]."""
  uses = 1 if x.shape[:-1] == experts.shape else experts.shape[-1]
  rows = x.reshape(-1, x.shape[-1])
  ids = experts.reshape(-1, uses).astype(jnp.int32)
  check_shapes("matmul", (rows, (len(ids), stack.shape[-1])))
  return rows, ids
