"""The primitives whose bits must not depend on shape. All of the model's arithmetic is in one.

Axes: B batch, T tokens, H heads, D channels, C cache capacity, E experts, K experts per token.
"""

from fnx.ops.attention import block_scores, select_blocks, sparse_attention
from fnx.ops.cache import cache_dtype, read_cache, write_cache
from fnx.ops.delta import advance_memory, delta_rule
from fnx.ops.loops import tokenwise
from fnx.ops.matmul import expert_matmul, matmul

__all__ = [
  "advance_memory",
  "block_scores",
  "cache_dtype",
  "delta_rule",
  "expert_matmul",
  "matmul",
  "read_cache",
  "select_blocks",
  "sparse_attention",
  "tokenwise",
  "write_cache",
]
