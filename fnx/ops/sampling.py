"""Drawing tokens by the Gumbel-max trick."""

from typing import Any

import jax
import jax.numpy as jnp

from fnx.ops.backend import Choice, find_backend
from fnx.ops.shapes import check_shapes


def sampling_noise(seed: jax.Array, position: jax.Array | int, vocab_size: int) -> jax.Array:
  """Gumbel noise [V] for the token at `position`. `seed` is one row of `Sampling.seed`."""
  key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
  with jax.threefry_partitionable(True):  # an id's noise is then the same at any vocabulary size
    return jax.random.gumbel(key, (vocab_size,), jnp.float32, mode="low")


def draw(
  logits: jax.Array,
  positions: jax.Array,
  seen: jax.Array,
  sampling: Any,
  *,
  backend: Choice = "auto",
) -> tuple[jax.Array, jax.Array]:
  """Tokens and confidences [B, T], as `fnx.speculative.sample_with_confidence` defines them."""
  check_shapes("sampling", (seen, logits.shape), (positions, logits.shape[:2]))
  for setting in jax.tree.leaves(sampling):
    check_shapes("sampling", (setting, (len(logits), *setting.shape[1:])))
  return find_backend(backend).draw(logits, positions, seen, sampling)
