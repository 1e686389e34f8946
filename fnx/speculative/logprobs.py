"""The model's own log-probabilities, before any bias, penalty, temperature or filter."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from fnx import ops

TopLogprobs = list[tuple[int, float]]  # ids and their log-probabilities, the likeliest first


class Logprobs(struct.PyTreeNode):
  chosen: jax.Array  # [B, T]
  top_ids: jax.Array  # [B, T, K]
  top: jax.Array  # [B, T, K]

  def listed(self, row: int, count: int, top: int) -> tuple[list[float], list[TopLogprobs]]:
    """On the host: those of a row's first `count` tokens, each with its `top` alternatives."""
    ids, values = (x[row, :count, :top].tolist() for x in (self.top_ids, self.top))
    pairs = [list(zip(*each, strict=True)) for each in zip(ids, values, strict=True)]
    return self.chosen[row, :count].tolist(), pairs


def log_probabilities(
  backend: ops.Choice, top: int, logits: jax.Array, tokens: jax.Array
) -> Logprobs:
  """Of tokens [B, T] under logits [B, T, V]. A token's bits depend on neither B, T nor `top`."""
  best = lax.top_k(logits.reshape(-1, logits.shape[2]), top)[1].reshape(*tokens.shape, top)
  ids = jnp.concatenate([tokens[..., None], best], axis=2)
  found = ops.log_probabilities(logits, ids, backend=backend)
  return Logprobs(found[..., 0], best, found[..., 1:])
