"""The base of every module, and the layers that several of them share."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jax.typing import DTypeLike

from fnx import ops
from fnx.config import Config
from fnx.model.parts import STOCK, Parts
from fnx.ops import Choice, Ops
from fnx.ops.parts import Site

small_normal = nn.initializers.normal(0.02)
_INHERITED = "config", "dtype", "exact", "backend", "parts", "layer"


class Module(nn.Module):
  """All arithmetic goes through `self.ops`. The code between the ops only moves data."""

  config: Config
  dtype: DTypeLike = jnp.float32
  exact: bool = True
  backend: Choice = "auto"
  parts: Parts = STOCK
  layer: int = -1

  @property
  def ops(self) -> Ops:
    return Ops(ops.find_backend(self.backend, self.exact))

  @property
  def site(self) -> Site:
    return Site(self.config, self.layer)

  @nn.nowrap
  def child(self, kind: type["Module"], name: str | None = None, **own: Any) -> Any:
    inherited = {field: getattr(self, field) for field in _INHERITED}
    return kind(name=name, **inherited | own)

  @nn.nowrap
  def weight(self, name: str, init: Callable[..., jax.Array], *shape: int) -> Any:
    """A matrix may come quantised or spread over devices, which only the ops look into."""
    stored: Any = self.get_variable("params", name)
    value = stored if ops.is_encoded(stored) else self.param(name, init, shape)
    # Under a jit that closes over the parameters, XLA would fold them with other arithmetic.
    return lax.optimization_barrier(value.astype(self.dtype))

  @nn.nowrap
  def tokenwise(self, fn: Callable[..., Any], *args: Any) -> Any:
    """`fnx.ops.tokenwise`, on this model's back end."""
    return self.ops.tokenwise(fn, *args)

  @nn.nowrap
  def linear(self, name: str, x: jax.Array, features: int) -> jax.Array:
    return self.child(Linear, name, features=features)(x)

  @nn.nowrap
  def norm(self, name: str, x: jax.Array, *, per_stream: bool = False) -> jax.Array:
    return self.child(RMSNorm, name, per_stream=per_stream)(x)

  def named(self, name: str, values: jax.Array) -> jax.Array:
    """Gives taps a name for what is no module's output."""
    return values


class Linear(Module):
  features: int = 0

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    return self.ops.matmul(x, self.weight("weight", small_normal, self.features, x.shape[-1]))


class RMSNorm(Module):
  """Normalises the last axis and scales by 1 + weight. With `per_stream`, weights are [S * D]."""

  per_stream: bool = False

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    shape = x.shape[-2:] if self.per_stream else x.shape[-1:]
    weight = self.weight("weight", nn.initializers.zeros, math.prod(shape))
    return self.ops.rms_norm(x, weight.reshape(shape), self.config.rms_norm_eps)


class CausalConv(Module):
  """A depthwise convolution over time, then SiLU."""

  width: int = 4
  dilation: int = 1

  @nn.compact
  def __call__(self, x: jax.Array, window: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Maps x [B, T, D], which follows window [B, W, D], to outputs and a trail [B, W + T, D]."""
    weight = self.weight("weight", nn.initializers.normal(0.3), x.shape[-1], 1, self.width)
    return self.ops.causal_conv(x, window, weight[:, 0], self.dilation)


def split_last(x: jax.Array, groups: int) -> jax.Array:
  return x.reshape(*x.shape[:-1], groups, -1)


def merge_last(x: jax.Array) -> jax.Array:
  return x.reshape(*x.shape[:-2], -1)
