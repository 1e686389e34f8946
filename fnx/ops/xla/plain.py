"""`exact=False`: each op in the form that XLA runs best. The exact ops take these gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fnx.ops.linear_maps import routed_products
from fnx.ops.xla import attention, delta, dense_attention, products, selection
from fnx.ops.xla.backend import Xla


@dataclasses.dataclass(frozen=True)
class Plain(Xla):
  is_exact = False

  def matmul(self, x: Array, weight: Any) -> Array:
    return products.dot(x, weight.dense())

  def expert_matmul(self, x: Array, ids: Array, stack: Any) -> Array:
    if not products.may_copy(ids, stack):
      return routed_products(Xla(), None, x, ids, stack)
    return products.in_a_batch_of_tiles(x, ids, stack)

  def decode(self, rows: Any) -> Array:
    return rows.dense().astype(jnp.float32)

  def map_tokens(self, fn: Callable[..., Any], *args: Any) -> Any:
    return jax.vmap(fn)(*args)

  def delta_rule(self, memory: Array, *tokens: Array) -> tuple[Array, Array]:
    return jax.vmap(delta.chunk_by_chunk)(memory, *tokens)

  def advance_memory(self, memory: Array, *writes: Array, start: Array, stop: Array) -> Array:
    return jax.vmap(delta.advance_at_once)(memory, writes, start, stop)

  def select_blocks(
    self, queries: Array, pooled: Array, positions: Array, block: int, budget: int
  ) -> Array:
    form = selection.at_once if pooled.shape[1] <= selection.PAGE else selection.in_pages
    return form(queries, pooled, positions, block, budget)

  def sparse_attention(
    self, queries: Array, keys: Array, values: Array, blocks: Array, positions: Array, block: int
  ) -> Array:
    return attention.at_once(queries, keys, values, blocks, positions, block)

  def dense_attention(
    self, queries: Array, keys: Array, values: Array, count: Array, may_round: bool
  ) -> Array:
    return dense_attention.by_queries(queries, keys, values, count)
