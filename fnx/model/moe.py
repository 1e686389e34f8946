"""Mixture of experts: a few routed experts per token, and one gated shared expert."""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

from fnx import ops
from fnx.model.basics import Linear, Part, small_normal


class MixtureOfExperts(Part):
  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    config = self.config

    def route(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
      shares, experts = lax.top_k(jax.nn.softmax(logits), config.num_experts_per_tok)
      return shares / shares.sum() if config.norm_topk_prob else shares, experts

    shared_expert = self.child(SharedExpert, "shared_expert")
    logits, shared_gate, *shared_inputs = self.project(
      x,
      self.child(Linear, "gate", shape=(config.num_experts, config.hidden_size)),
      self.child(Linear, "shared_expert_gate", shape=(1, config.hidden_size)),
      shared_expert.gate_proj,
      shared_expert.up_proj,
    )
    shares, experts = self.tokenwise(route, logits)
    self.sow("intermediates", "routing", (logits, experts))

    def combine(
      shares: jax.Array, routed: jax.Array, gate: jax.Array, shared: jax.Array
    ) -> jax.Array:
      # XLA fuses these additions, but would hand a reduction to a library and its threads.
      return functools.reduce(jnp.add, shares[:, None] * routed) + jax.nn.sigmoid(gate) * shared

    routed = self.child(Experts, "experts")(x, experts)
    return self.tokenwise(combine, shares, routed, shared_gate, shared_expert(*shared_inputs))


class Experts(Part):
  @nn.compact
  def __call__(self, x: jax.Array, experts: jax.Array) -> jax.Array:
    """Maps x [B, T, D] through experts [B, T, K], giving [B, T, K, D]."""
    count = self.config.num_experts
    inner = self.config.moe_intermediate_size
    width = x.shape[-1]
    gate_up = self.weight("gate_up_proj", small_normal, count, 2 * inner, width)
    down = self.weight("down_proj", small_normal, count, width, inner)
    hidden = ops.expert_matmul(x[:, :, None], experts, gate_up, next_stack=down, **self.form)
    hidden = self.tokenwise(lambda both: _swiglu(*jnp.split(both, 2, axis=-1)), hidden)
    return ops.expert_matmul(hidden, experts, down, **self.form)


class SharedExpert(Part):
  def setup(self) -> None:
    shape = self.config.shared_expert_intermediate_size, self.config.hidden_size
    self.gate_proj = self.child(Linear, shape=shape)
    self.up_proj = self.child(Linear, shape=shape)
    self.down_proj = self.child(Linear, shape=shape[::-1])

  def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
    """The caller has made the first two projections, together with the router's."""
    return self.project(self.tokenwise(_swiglu, gate, up), self.down_proj)[0]


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
  return jax.nn.silu(gate) * up
