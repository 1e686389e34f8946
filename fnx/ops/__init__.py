"""The primitives whose bits must not depend on shape. All of the model's arithmetic is in one.

Axes: B batch, T tokens, H heads, D channels, C cache capacity, E experts, K experts per token.
"""

# ruff: noqa: F401 (the other ops are for the model, and may change with the kernels)
from fnx.ops.attention import sparse_attention
from fnx.ops.backends import BACKENDS, resolve_backend
from fnx.ops.cache import cache_dtype, read_cache, write_cache
from fnx.ops.cpu.library import set_threads
from fnx.ops.delta import advance_memory, delta_rule
from fnx.ops.loops import tokenwise
from fnx.ops.matmul import expert_matmul, matmul
from fnx.ops.selection import block_scores, select_blocks
from fnx.ops.streams import gated_mean, rms_norm, unit_rms
from fnx.ops.weights import Split, Weight, embed, is_encoded
from fnx.storage.quantised import Quantised

__all__ = [
  "BACKENDS",
  "Quantised",
  "Split",
  "matmul",
  "resolve_backend",
  "set_threads",
  "tokenwise",
]
