"""Push every residual stream in one direction after the first layer."""

import jax
import jax.numpy as jnp
import numpy as np

import fnx


def push(streams: jax.Array) -> jax.Array:
  direction = np.random.default_rng(0).standard_normal(streams.shape[-1], np.float32)
  return streams + 0.1 * direction / jnp.linalg.norm(direction)  # NumPy's norm varies by machine


parts = fnx.Parts(taps={"layers.0": push})
