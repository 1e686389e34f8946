"""Hold the recurrent state in 8 bits, with a scale for each row."""

import jax
import jax.numpy as jnp

import fnx


class Int8:
  def encode(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    scales = jnp.maximum(jnp.abs(values).max(-1, keepdims=True), 1e-30) / 127
    return jnp.round(values / scales).astype(jnp.int8), scales

  def decode(self, stored: tuple[jax.Array, jax.Array]) -> jax.Array:
    return stored[0] * stored[1]


parts = fnx.Parts(state_codec=Int8())
