"""The base of every module, and the layers that several parts share."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jax.typing import DTypeLike

from fnx import ops
from fnx.config import Config
from fnx.errors import FnxError
from fnx.model.parts import STOCK, Parts, Read, Site
from fnx.model.taps import COLLECTION

small_normal = nn.initializers.normal(0.02)


class Part(nn.Module):
  """Arithmetic in a part goes through `fnx.ops`; code between the ops only moves data."""

  config: Config
  dtype: DTypeLike = jnp.float32
  exact: bool = True
  backend: ops.Choice = "auto"
  parts: Parts = STOCK

  @property
  def site(self) -> Site | None:
    """None outside the trunk's layers."""
    kind, _, number = self.path[0].partition("_")
    return Site(self.config, int(number)) if kind == "layers" else None

  @property
  def form(self) -> dict[str, Any]:
    """The keywords that pick an op's code."""
    backend = self.backend if self.exact else "xla"
    named = ops.resolve_backend(backend) if isinstance(backend, str) else backend
    return {"exact": self.exact, "backend": named}

  @nn.nowrap
  def child(self, kind: type["Part"], name: str | None = None, **fields: Any) -> Any:
    return kind(self.config, self.dtype, self.exact, self.backend, self.parts, name=name, **fields)

  @nn.nowrap
  def weight(self, name: str, init: Callable[..., jax.Array], *shape: int) -> Any:
    """A matrix may come quantised or spread over devices, which only `fnx.ops` looks into."""
    stored: Any = self.get_variable("params", name)
    value = stored if ops.is_encoded(stored) else self.param(name, init, shape)
    # Under a jit that closes over the parameters, XLA would fold them with other arithmetic.
    return lax.optimization_barrier(value.astype(self.dtype))

  @nn.nowrap
  def tokenwise(self, fn: Callable[..., Any], *args: Any) -> Any:
    return ops.tokenwise(fn, *args, **self.form)

  @nn.nowrap
  def tap(self, values: jax.Array, name: str = "") -> jax.Array:
    """Passes this module's output [B, T, ...], or what it calls `name`, through any taps on it."""
    if not self.parts.taps:
      return values
    full_name = re.sub(r"\blayers_", "layers.", ".".join(filter(None, (*self.path, name))))
    if taps := self.parts.taps_at(full_name).values():
      for patch in (tap for tap in taps if not isinstance(tap, Read)):
        with ops.fallbacks.part(f"the tap on {full_name}"):
          patched = self.tokenwise(patch, values)
        if patched.shape != values.shape:
          own, wanted = (list(x.shape[2:]) for x in (patched, values))
          raise FnxError(f"the tap on {full_name} must return the shape {wanted}, not {own}")
        values = patched.astype(values.dtype)
      self.sow(COLLECTION, full_name, values)
    return values

  @nn.nowrap
  def linear(self, name: str, x: jax.Array, features: int) -> jax.Array:
    return self.linears(x, **{name: features})[0]

  @nn.nowrap
  def linears(self, x: jax.Array, **features: int) -> list[jax.Array]:
    """Several projections of one input, by name."""
    layers = (self.child(Linear, name, shape=(n, x.shape[-1])) for name, n in features.items())
    return self.project(x, *layers)

  @nn.nowrap
  def project(self, x: jax.Array, *layers: "Linear") -> list[jax.Array]:
    """On a GPU, they are all one launch."""
    products = ops.matmuls(x, [layer.matrix for layer in layers], **self.form)
    return [layer(x, product) for layer, product in zip(layers, products, strict=True)]

  @nn.nowrap
  def norm(self, name: str, x: jax.Array, *, per_stream: bool = False) -> jax.Array:
    return self.child(RMSNorm, name, per_stream=per_stream)(x)


class Linear(Part):
  shape: tuple[int, ...] = ()  # [out, in]

  def setup(self) -> None:
    self.matrix = self.weight("weight", small_normal, *self.shape)

  def __call__(self, x: jax.Array, product: jax.Array) -> jax.Array:
    """The product passes through this call, where Flax's tools can capture or change it."""
    return self.tap(product)


class RMSNorm(Part):
  """Normalises the last axis and scales by 1 + weight. With `per_stream`, weights are [S * D]."""

  per_stream: bool = False

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    groups = x.shape[-2] if self.per_stream else 1
    weight = self.weight("weight", nn.initializers.zeros, groups * x.shape[-1])
    offset = weight.reshape(x.shape[-2:] if self.per_stream else -1)
    normed = ops.rms_norm(x, offset, self.config.rms_norm_eps, **self.form)
    return normed if self.name == "k_layernorm" else self.tap(normed)  # that has a row per block


class CausalConv(Part):
  """A depthwise convolution over time, then SiLU."""

  width: int = 4
  dilation: int = 1

  @nn.compact
  def __call__(self, x: jax.Array, window: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Maps x [B, T, D], which follows window [B, W, D], to outputs and a trail [B, W + T, D]."""
    weight = self.weight("weight", nn.initializers.normal(0.3), x.shape[-1], 1, self.width)
    outputs, trail = ops.causal_conv(x, window, weight[:, 0], self.dilation, **self.form)
    return self.tap(outputs), trail


def split_last(x: jax.Array, groups: int) -> jax.Array:
  return x.reshape(*x.shape[:-1], groups, -1)


def merge_last(x: jax.Array) -> jax.Array:
  return x.reshape(*x.shape[:-2], -1)


def pick_tokens(streams: jax.Array, offsets: jax.Array) -> jax.Array:
  """Of streams [B, T, S, D], those at offsets [B, N]."""
  return jnp.take_along_axis(streams, offsets[..., None, None], axis=1)
