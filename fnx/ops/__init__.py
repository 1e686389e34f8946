"""The primitives whose bits must not depend on shape. All of the model's arithmetic is in one.

Each op has one entry point here, which hands it to a back end: `xla`, `cpu` or `cuda`.
The entry point also carries the op's gradient rule.
Axes: B batch, T tokens, H heads, D channels, C cache capacity, E experts, K experts per token.
"""

# ruff: noqa: F401 (the other ops are for the model, and may change with the kernels)
from fnx.ops import arithmetic, fallbacks
from fnx.ops.attention import dense_attention, sparse_attention
from fnx.ops.backend import BACKENDS, Backend, Choice, find_backend, resolve_backend
from fnx.ops.bound import Ops
from fnx.ops.cache import cache_dtype, read_cache, write_cache
from fnx.ops.composites import Adapted, Split
from fnx.ops.convolution import causal_conv
from fnx.ops.cpu.library import set_threads
from fnx.ops.delta import advance_memory, delta_rule
from fnx.ops.gradients import with_gradient_of
from fnx.ops.matmul import biased_product, embed, expert_matmul, expert_mlp, matmul
from fnx.ops.replaceable import (
  at_sites,
  attend,
  empty_cache,
  empty_memory,
  recur,
  reroute,
  route,
  select,
)
from fnx.ops.sampling import draw, log_probabilities, sampled_log_probabilities
from fnx.ops.selection import block_scores, select_blocks
from fnx.ops.streams import gated_mean, rms_norm
from fnx.ops.tokenwise import tokenwise
from fnx.ops.weights import Weight, is_encoded
from fnx.storage.quantised import Quantised
from fnx.translation import fused_multiply_add

__all__ = [
  "Quantised",
  "fused_multiply_add",
  "matmul",
  "set_threads",
  "tokenwise",
]
