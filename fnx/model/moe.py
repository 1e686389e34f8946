"""Mixture of experts: a few routed experts per token, and one gated shared expert."""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn

from fnx.model.basics import Module, small_normal
from fnx.model.step import Step
from fnx.ops.functions import sigmoid, silu


class MixtureOfExperts(Module):
  @nn.compact
  def __call__(self, x: jax.Array, step: Step) -> jax.Array:
    logits = self.linear("gate", x, self.config.num_experts)
    shares, experts = self.route(logits, step)
    self.sow("intermediates", "routing", (logits, experts))
    routed = self.child(Experts, "experts")(x, experts)
    shared = self.child(SharedExpert, "shared_expert")(x)
    return self.tokenwise(_combine, shares, routed, self.linear("shared_expert_gate", x, 1), shared)

  def route(self, logits: jax.Array, step: Step) -> tuple[jax.Array, jax.Array]:
    """Each token's shares and experts [B, T, K]."""
    return self.ops.route(self.parts.router, self.site, step.facts(logits), logits)


class Experts(Module):
  @nn.compact
  def __call__(self, x: jax.Array, experts: jax.Array) -> jax.Array:
    """Maps x [B, T, D] through experts [B, T, K], giving [B, T, K, D]."""
    count = self.config.num_experts
    inner = self.config.moe_intermediate_size
    gate_up = self.weight("gate_up_proj", small_normal, count, 2 * inner, x.shape[-1])
    down = self.weight("down_proj", small_normal, count, x.shape[-1], inner)
    return self.ops.expert_mlp(x, experts, gate_up, lambda h: _swiglu(*jnp.split(h, 2, -1)), down)


class SharedExpert(Module):
  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    inner = self.config.shared_expert_intermediate_size
    gate = self.linear("gate_proj", x, inner)
    up = self.linear("up_proj", x, inner)
    return self.linear("down_proj", self.tokenwise(_swiglu, gate, up), x.shape[-1])


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
  return silu(gate) * up


def _combine(shares: jax.Array, routed: jax.Array, gate: jax.Array, shared: jax.Array) -> jax.Array:
  # XLA fuses these additions, but would hand a reduction to a library and its threads.
  return functools.reduce(jnp.add, shares[:, None] * routed) + sigmoid(gate) * shared
