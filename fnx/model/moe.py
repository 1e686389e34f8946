"""Mixture of experts: a few routed experts per token, and one gated shared expert."""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

from fnx import ops
from fnx.errors import FnxError
from fnx.model.basics import Linear, Part, small_normal
from fnx.model.parts import Router, Site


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
      return functools.reduce(jnp.add, shares[:, None] * routed) + jax.nn.sigmoid(gate) * shared

    routed = self.child(Experts, "experts")(x, experts)
    shared = shared_expert(*shared_inputs)
    return self.tap(self.tokenwise(combine, shares, routed, shared_gate, shared))

  @nn.nowrap
  def _route(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's shares and experts [B, T, K]."""
    config = self.config
    if (router := self.parts.router) is not None and (site := self.site):
      return self.tokenwise(functools.partial(_checked_route, router, site), logits)

    def normalised(shares: jax.Array) -> jax.Array:
      return shares / shares.sum(-1, keepdims=True) if config.norm_topk_prob else shares

    def top_experts(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
      shares, experts = lax.top_k(jax.nn.softmax(logits), config.num_experts_per_tok)
      return normalised(shares), experts

    def shares_of(_: jax.Array, logits: jax.Array, experts: jax.Array) -> jax.Array:
      return normalised(jnp.take_along_axis(jax.nn.softmax(logits), experts, axis=-1))

    if not self.exact:
      return self.tokenwise(top_experts, logits)
    # The backward pass must not choose again: its softmax rounds otherwise, and could flip a tie.
    shares, experts = self.tokenwise(top_experts, lax.stop_gradient(logits))
    return ops.with_gradient_of(shares_of, lambda own, *_: own, shares, logits, experts), experts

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
  return jax.nn.silu(gate) * up
