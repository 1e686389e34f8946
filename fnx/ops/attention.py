"""Attention over the selected keys.

How many keys a token reads, and in which order, depends on its position alone. So neither the
capacity nor what lies past the token can change a bit.
"""

import functools

import jax
import numpy as np

from fnx.ops.backend import Choice, find_backend
from fnx.ops.shapes import check_shapes


@functools.partial(jax.jit, static_argnames=("block", "exact", "backend"))
def sparse_attention(
  queries: jax.Array,
  keys: jax.Array,
  values: jax.Array,
  blocks: jax.Array,
  positions: jax.Array,
  *,
  block: int,
  exact: bool = True,
  backend: Choice = "auto",
) -> jax.Array:
  """Attends from queries [B, T, H, D] to their `blocks` and to their own open block.

  `keys` and `values` are caches [B, C, key heads, D] that already hold the T tokens.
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
  return find_backend(backend, exact).sparse_attention(
    queries, keys, values, blocks.astype(np.int32), positions.astype(np.int32), block
  )
