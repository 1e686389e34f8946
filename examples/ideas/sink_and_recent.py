"""Attend to the first block of keys and to the latest ones, whatever the indexer says."""

import jax
import jax.numpy as jnp

import fnx
from fnx.model import Site


def select(scores: jax.Array, blocks: jax.Array, position: jax.Array, site: Site) -> jax.Array:
  return jnp.where(blocks == 0, position, blocks)


parts = fnx.Parts(selector=select)
