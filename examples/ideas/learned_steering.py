"""Add a learnt direction to the reply's residual streams. It is zero until it is trained."""

import jax
import jax.numpy as jnp

import fnx
from fnx.model import Site


def steer(streams: jax.Array, site: Site, direction: jax.Array) -> jax.Array:
  return jnp.where(site.is_reply, streams + direction, streams)


parts = fnx.Parts(taps={"layers.1": jax.tree_util.Partial(steer, direction=jnp.zeros(128))})
