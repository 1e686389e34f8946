"""Attention over the selected keys, and over all the patches of an image.

How many keys a token reads, and in which order, depends on its position alone. So neither the
capacity nor what lies past the token can change a bit, and no more can an image's padding.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnx.ops.backend import Choice, find_backend, plain
from fnx.ops.cache import read_cache
from fnx.ops.gradients import differentiable, with_gradient_of
from fnx.ops.shapes import check_shapes


@functools.partial(jax.jit, static_argnames=("block", "backend"))
def sparse_attention(
  queries: jax.Array,
  keys: jax.Array,
  values: jax.Array,
  blocks: jax.Array,
  positions: jax.Array,
  *,
  block: int,
  written: tuple[jax.Array, jax.Array] | None = None,
  backend: Choice = "auto",
) -> jax.Array:
  """Attends from queries [B, T, H, D] to their `blocks` and to their own open block.

  `keys` and `values` are caches [B, C, key heads, D] that already hold the T tokens. No
  gradient passes through a bfloat16 cache, so there it goes to those tokens' `written` keys and
  values [B, T, key heads, D].
  """
  batch, tokens, _, width = queries.shape
  cache = batch, *keys.shape[1:3], width
  check_shapes(
    "attention",
    (keys, cache),
    (values, cache),
    (blocks, (batch, tokens, blocks.shape[-1])),
    (positions, (batch, tokens)),
  )
  arrays = queries, keys, values, blocks.astype(np.int32), positions.astype(np.int32)
  if written is None or keys.dtype == np.float32:
    return differentiable("sparse_attention", backend, block=block)(*arrays)
  attend = functools.partial(find_backend(backend).sparse_attention, block=block)
  return straight_through(attend, read_cache, block, written, *arrays)


@functools.partial(jax.jit, static_argnames=("may_round", "backend"))
def dense_attention(
  queries: jax.Array,
  keys: jax.Array,
  values: jax.Array,
  count: jax.Array,
  *,
  may_round: bool = False,
  backend: Choice = "auto",
) -> jax.Array:
  """Attends from queries [N, H, D] to the first `count` keys. No array [N, N] is ever held.

  `may_round` lets `cpu-amx` round the inputs of both products to bfloat16.
  """
  check_shapes("attention", (keys, queries.shape), (values, queries.shape), (count, ()))
  by_head = (x.astype(np.float32).swapaxes(0, 1) for x in (queries, keys, values))
  count = jnp.clip(count, 1, len(keys)).astype(np.int32)
  return differentiable("dense_attention", backend, may_round=may_round)(*by_head, count)


def visible(
  block: int, blocks: jax.Array, position: jax.Array
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
  """How many keys a token sees, and a function from their ordinals to their slots."""
  open_start = (position + 1) // block * block
  in_blocks = jnp.minimum(open_start, len(blocks) * block)

  def slots(n: jax.Array) -> jax.Array:
    at = jnp.where(
      n < in_blocks, blocks[n // block] * block + n % block, open_start + n - in_blocks
    )
    return jnp.minimum(at, position)  # a stale NaN would survive a weight of zero

  return in_blocks + position + 1 - open_start, slots


def straight_through(
  attend: Callable[..., jax.Array],
  decode: Callable[[Any], jax.Array],
  block: int,
  written: tuple[jax.Array, jax.Array],
  *arrays: Any,
) -> jax.Array:
  """attend(*arrays), with gradients for the `written` tokens as if storing had not rounded them."""

  def derivable(
    written: Any, queries: Any, keys: Any, values: Any, blocks: Any, at: Any
  ) -> jax.Array:
    def decoded(cache: Any, new: jax.Array) -> jax.Array:
      held = lax.stop_gradient(decode(cache)).astype(jnp.float32)
      return held.at[jnp.arange(len(at))[:, None], at].add(
        new - lax.stop_gradient(new), mode="drop"
      )

    caches = map(decoded, (keys, values), written)
    return sparse_attention(queries, *caches, blocks, at, block=block, backend=plain())

  return with_gradient_of(derivable, lambda _, *arrays: attend(*arrays), written, *arrays)
