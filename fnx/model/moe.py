"""Mixture of experts: a few routed experts per token, and one gated shared expert."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from fnx import ops
from fnx.errors import FnxError
from fnx.model.basics import Linear, Part, small_normal
from fnx.model.parts import Router, Site, top_k_router
from fnx.ops.functions import sigmoid, silu


class MixtureOfExperts(Part):
  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    config = self.config

    shared_expert = self.child(SharedExpert, "shared_expert")
    logits, shared_gate, *shared_inputs = self.project(
      x,
      self.child(Linear, "gate", shape=(config.num_experts, config.hidden_size)),
      self.child(Linear, "shared_expert_gate", shape=(1, config.hidden_size)),
      shared_expert.gate_proj,
      shared_expert.up_proj,
    )
    shares, experts = self._route(logits)
    # The kernels would read past the experts.
    experts = self._in_range(self.tap(experts, "gate.experts"))
    self.sow("intermediates", "routing", (logits, experts))

    def combine(
      shares: jax.Array, routed: jax.Array, gate: jax.Array, shared: jax.Array
    ) -> jax.Array:
      # XLA fuses these additions, but would hand a reduction to a library and its threads.
      return functools.reduce(jnp.add, shares[:, None] * routed) + sigmoid(gate) * shared

    routed = self.child(Experts, "experts")(x, experts)
    shared = shared_expert(*shared_inputs)
    return self.tap(self.tokenwise(combine, shares, routed, shared_gate, shared))

  @nn.nowrap
  def _route(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's shares and experts [B, T, K]."""
    router: Any = self.parts.router if self.site else top_k_router
    route = functools.partial(_checked_route, router, self.site or Site(self.config, 0))
    with ops.fallbacks.part("the router"):
      return self.tokenwise(route, logits)

  @nn.nowrap
  def _in_range(self, experts: jax.Array) -> jax.Array:
    return experts.clip(0, self.config.num_experts - 1) if self.parts.changes_logits else experts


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


def _checked_route(router: Router, site: Site, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
  shares, experts = map(jnp.asarray, router(logits, site))
  if shares.shape != experts.shape or experts.ndim != 1 or experts.dtype.kind not in "iu":
    raise FnxError("a router must return shares [K], and then the experts' integer ids [K]")
  is_in_range = (experts >= 0) & (experts < len(logits))
  return jnp.where(is_in_range, shares.astype(jnp.float32), jnp.nan), experts.astype(jnp.int32)


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
  return silu(gate) * up
