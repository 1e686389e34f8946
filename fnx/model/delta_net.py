"""Gated DeltaNet: linear attention whose whole past is one matrix per head."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

from fnx.model.basics import CausalConv, Module, merge_last, split_last
from fnx.model.state import Mixed, RecurrentState, RecurrentTrail
from fnx.model.step import Step
from fnx.ops.functions import inverse_root, sigmoid, silu, softplus, unit_rms
from fnx.ops.parts import Token


class GatedDeltaNet(Module):
  @nn.compact
  def __call__(self, x: jax.Array, state: RecurrentState, step: Step) -> Mixed:
    config = self.config
    heads = config.linear_num_value_heads
    key_heads = config.linear_num_key_heads
    key_width = key_heads * config.linear_key_head_dim
    value_width = heads * config.linear_value_head_dim
    log_rate = self.weight("A_log", _log_uniform(1, 16), heads)
    step_bias = self.weight("dt_bias", _log_uniform(0.001, 0.1), heads)

    qkv = self.linear("in_proj_qkv", x, 2 * key_width + value_width)
    a = self.linear("in_proj_a", x, heads)
    b = self.linear("in_proj_b", x, heads)
    z = self.linear("in_proj_z", x, value_width)
    conv = self.child(CausalConv, "conv1d", width=config.linear_conv_kernel_dim)
    qkv, window = conv(qkv, state.window)

    def by_head(qkv: jax.Array, a: jax.Array, b: jax.Array) -> tuple[jax.Array, ...]:
      query, key, value = jnp.split(qkv, [key_width, 2 * key_width])
      query = _unit_length(split_last(query, key_heads)) * inverse_root(config.linear_key_head_dim)
      key = _unit_length(split_last(key, key_heads))
      # Neighbouring value heads share a query and a key.
      query, key = (jnp.concatenate([each] * (heads // key_heads), -1) for each in (query, key))
      log_decay = -jnp.exp(log_rate.astype(jnp.float32)) * softplus(a + step_bias)
      return *(each.reshape(heads, -1) for each in (query, key, value)), log_decay, sigmoid(b)

    queries, keys, values, log_decays, betas = self.tokenwise(by_head, qkv, a, b)
    tokens = Token(queries, keys, values, step.positions.indices, log_decays, betas)
    outputs, writes = self.ops.recur(self.parts.mixer_at(self.site), state.memory, tokens)
    outputs = self.child(GatedNorm, "norm")(outputs, split_last(z, heads))
    y = self.linear("out_proj", merge_last(outputs), config.hidden_size)
    return y, RecurrentTrail(writes, window)


class GatedNorm(Module):
  """The one norm of the model that scales by its weight, not by 1 + weight."""

  @nn.compact
  def __call__(self, x: jax.Array, gate: jax.Array) -> jax.Array:
    scale = self.weight("weight", nn.initializers.ones, x.shape[-1])
    activation = sigmoid if self.config.output_gate_type == "sigmoid" else silu
    eps = self.config.rms_norm_eps
    return self.tokenwise(lambda x, gate: unit_rms(x, eps) * scale * activation(gate), x, gate)


def _unit_length(x: jax.Array) -> jax.Array:
  return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _log_uniform(low: float, high: float) -> Callable[..., jax.Array]:
  def init(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(key, shape, minval=math.log(low), maxval=math.log(high))

  return init
