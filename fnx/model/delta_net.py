"""Gated DeltaNet: linear attention whose whole past is one matrix per head."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

from fnx import ops
from fnx.model.basics import CausalConv, Part, merge_last, split_last
from fnx.model.state import DeltaState, DeltaTrail


class GatedDeltaNet(Part):
  @nn.compact
  def __call__(self, x: jax.Array, state: DeltaState) -> tuple[jax.Array, DeltaTrail]:
    config = self.config
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    key_width = key_heads * config.linear_key_head_dim
    value_width = heads * config.linear_value_head_dim

    conv = self.child(CausalConv, "conv1d", width=config.linear_conv_kernel_dim)
    qkv, window = conv(self.linear("in_proj_qkv", x, 2 * key_width + value_width), state.window)
    queries, keys, values = jnp.split(qkv, [key_width, 2 * key_width], axis=-1)

    def unit_heads(query: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
      query, key = (
        _unit_length(split_last(query, key_heads)),
        _unit_length(split_last(key, key_heads)),
      )
      return query * config.linear_key_head_dim**-0.5, key

    queries, keys = (
      jnp.repeat(shared, heads // key_heads, axis=2)
      for shared in self.tokenwise(unit_heads, queries, keys)
    )

    log_rate = self.weight("A_log", _log_uniform(1, 16), heads).astype(jnp.float32)
    step_bias = self.weight("dt_bias", _log_uniform(0.001, 0.1), heads).astype(jnp.float32)

    def gates(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
      return -jnp.exp(log_rate) * jax.nn.softplus(a + step_bias), jax.nn.sigmoid(b)

    log_decays, betas = self.tokenwise(
      gates, self.linear("in_proj_a", x, heads), self.linear("in_proj_b", x, heads)
    )
    outputs, deltas = ops.delta_rule(
      state.memory, queries, keys, split_last(values, heads), log_decays, betas, **self.form
    )
    output_gate = split_last(self.linear("in_proj_z", x, value_width), heads)
    outputs = merge_last(self.child(GatedNorm, "norm")(outputs, output_gate))
    trail = DeltaTrail(window, keys, deltas, log_decays, self.form["backend"])
    return self.linear("out_proj", outputs, config.hidden_size), trail


class GatedNorm(Part):
  """The one norm of the model that scales by its weight, not by 1 + weight."""

  @nn.compact
  def __call__(self, x: jax.Array, gate: jax.Array) -> jax.Array:
    scale = self.weight("weight", nn.initializers.ones, x.shape[-1]).astype(jnp.float32)
    activation = jax.nn.sigmoid if self.config.output_gate_type == "sigmoid" else jax.nn.silu
    eps = self.config.rms_norm_eps
    return self.tokenwise(lambda x, gate: ops.unit_rms(x, eps) * scale * activation(gate), x, gate)


def _unit_length(x: jax.Array) -> jax.Array:
  return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _log_uniform(low: float, high: float) -> Callable[..., jax.Array]:
  def init(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(key, shape, minval=math.log(low), maxval=math.log(high))

  return init
