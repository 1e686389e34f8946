"""A mixer for an attention layer: the latest 16 keys in a ring, and no cache that grows."""

import jax
import jax.numpy as jnp

import fnx
from fnx.model import Site, Token


class Window:
  def start(self, site: Site) -> jax.Array:
    return jnp.zeros((2, 16, site.config.num_key_value_heads, site.config.head_dim))

  def write(self, ring: jax.Array, token: Token) -> jax.Array:
    return ring.at[:, token.position % 16].set(jnp.stack([token.key, token.value]))

  def read(self, ring: jax.Array, token: Token) -> jax.Array:
    keys, values = jnp.repeat(ring, len(token.query) // ring.shape[2], axis=2)
    scores = (keys * token.query).sum(-1, keepdims=True) * keys.shape[-1] ** -0.5
    is_filled = jnp.arange(16)[:, None, None] <= token.position
    return (jax.nn.softmax(scores, 0, where=is_filled) * values).sum(0)


parts = fnx.Parts(mixers={3: Window()})
