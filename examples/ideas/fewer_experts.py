"""Route each token to half as many experts."""

import jax

import fnx
from fnx.model import Site


def half(logits: jax.Array, site: Site) -> tuple[jax.Array, jax.Array]:
  best, experts = jax.lax.top_k(logits, max(site.config.num_experts_per_tok // 2, 1))
  return jax.nn.softmax(best), experts


parts = fnx.Parts(router=half)
