"""Mixture of experts: a few routed experts per token, and one gated shared expert."""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

from fnx import ops
from fnx.model.basics import Part, small_normal


class MixtureOfExperts(Part):
  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    config = self.config

    def route(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
      shares, experts = lax.top_k(jax.nn.softmax(logits), config.num_experts_per_tok)
      return shares / shares.sum() if config.norm_topk_prob else shares, experts

    logits, shared_gate = self.linears(x, gate=config.num_experts, shared_expert_gate=1)
    shares, experts = self.tokenwise(route, logits)
    self.sow("intermediates", "routing", (logits, experts))

    def combine(
      shares: jax.Array, routed: jax.Array, gate: jax.Array, shared: jax.Array
    ) -> jax.Array:
      # XLA fuses these additions, but would hand a reduction to a library and its threads.
      return functools.reduce(jnp.add, shares[:, None] * routed) + jax.nn.sigmoid(gate) * shared

    routed = self.child(Experts, "experts")(x, experts)
    shared = self.child(SharedExpert, "shared_expert")(x)
    return self.tokenwise(combine, shares, routed, shared_gate, shared)


class Experts(Part):
  @nn.compact
  def __call__(self, x: jax.Array, experts: jax.Array) -> jax.Array:
    """Maps x [B, T, D] through experts [B, T, K], giving [B, T, K, D]."""
    count, inner, width = self.config.num_experts, self.config.moe_intermediate_size, x.shape[-1]
    gate_up = self.weight("gate_up_proj", small_normal, count, 2 * inner, width)
    down = self.weight("down_proj", small_normal, count, width, inner)
    hidden = ops.expert_matmul(x[:, :, None], experts, gate_up, next_stack=down, **self.form)
    hidden = self.tokenwise(lambda both: _swiglu(*jnp.split(both, 2, axis=-1)), hidden)
    return ops.expert_matmul(hidden, experts, down, **self.form)


class SharedExpert(Part):
  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    inner = self.config.shared_expert_intermediate_size
    gate, up = self.linears(x, gate_proj=inner, up_proj=inner)
    return self.linear("down_proj", self.tokenwise(_swiglu, gate, up), x.shape[-1])


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
  return jax.nn.silu(gate) * up
