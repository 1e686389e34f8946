"""The vision tower: from one image's patches to the vectors that stand in for its tokens.

Activations are [1, N, D], with a row for each patch, and after the merger for each token.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn

from fnx.model.basics import Module, merge_last, small_normal, split_last
from fnx.model.patches import Patches
from fnx.model.rope import periods_of, turn
from fnx.ops.functions import erf_gelu, mean, silu, tanh_gelu, unit_rms
from fnx.vision_config import VisionConfig

_EPSILON = 1e-6
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
  "gelu_pytorch_tanh": tanh_gelu,
  "gelu_new": tanh_gelu,
  "gelu": erf_gelu,
  "silu": silu,
}

# The names in a trace: before the blocks, in each ("" is its own output), and after them.
TRACED = (
  ["pixel_values", "patch_embed"],
  ["norm1", "attn.qkv", "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2", ""],
  ["merger.norm", "merger.linear_fc1", "merger"],
)


class _TowerModule(Module):
  config: VisionConfig  # type: ignore[assignment]

  @nn.nowrap
  def project(self, name: str, x: jax.Array, features: int) -> jax.Array:
    return self.child(Projection, name, shape=(features, x.shape[-1]))(x)


class VisionTower(_TowerModule):
  """The vision tower, as a Flax module. Its parameters follow `model.visual`."""

  def setup(self) -> None:
    self.patch_embed = self.child(PatchEmbedding)
    self.pos_embed = self.child(PositionEmbedding)
    self.blocks = [self.child(VisionBlock) for _ in range(self.config.depth)]
    self.merger = self.child(Merger)

  def __call__(self, patches: Patches) -> jax.Array:
    """The vectors [tokens, out_hidden_size], row by row."""
    x = self.embed(patches)
    for block in self.blocks:
      x = block(x, patches.cells, patches.count)
    return self.merge(x)

  def embed(self, patches: Patches) -> jax.Array:
    return self.tokenwise(jnp.add, self.patch_embed(patches), self.pos_embed(patches))

  def merge(self, x: jax.Array) -> jax.Array:
    return self.merger(x)[0]


class PatchEmbedding(_TowerModule):
  """A convolution whose stride is its kernel, and so one product."""

  @nn.compact
  def __call__(self, patches: Patches) -> jax.Array:
    shape = self.config.hidden_size, *self.config.patch_shape
    return self.child(Projection, "proj", shape=shape)(patches.values[None])


class PositionEmbedding(_TowerModule):
  @nn.compact
  def __call__(self, patches: Patches) -> jax.Array:
    shape = self.config.num_position_embeddings, self.config.hidden_size
    table = self.weight("weight", small_normal, *shape)
    corners = self.ops.embed(table, patches.corners[None])
    return self.tokenwise(
      lambda corners, shares: (corners * shares[:, None]).sum(0), corners, patches.shares[None]
    )


class VisionBlock(_TowerModule):
  @nn.compact
  def __call__(self, x: jax.Array, cells: jax.Array, count: jax.Array) -> jax.Array:
    attended = self.child(VisionAttention, "attn")(self.child(LayerNorm, "norm1")(x), cells, count)
    x = self.tokenwise(jnp.add, x, attended)
    mixed = self.child(VisionMlp, "mlp")(self.child(LayerNorm, "norm2")(x))
    return self.tokenwise(jnp.add, x, mixed)


class VisionAttention(_TowerModule):
  """Every patch sees every other. Half of a head turns with the row, and half with the column."""

  @nn.compact
  def __call__(self, x: jax.Array, cells: jax.Array, count: jax.Array) -> jax.Array:
    config = self.config
    heads = config.num_heads
    frequencies = 1 / periods_of(config.rope_theta, config.hidden_size // heads // 2)

    def by_head(qkv: jax.Array, cell: jax.Array) -> tuple[jax.Array, ...]:
      angles = (cell.astype(jnp.float32)[:, None] * frequencies).ravel()
      both, values = jnp.split(split_last(qkv, 3 * heads), [2 * heads])
      return *jnp.split(turn(both, angles), 2), values

    qkv = self.tokenwise(by_head, self.project("qkv", x, 3 * config.hidden_size), cells[None])
    attend = functools.partial(self.ops.dense_attention, may_round=self.dtype == jnp.bfloat16)
    outputs = attend(*(each[0] for each in qkv), count)
    return self.project("proj", merge_last(outputs)[None], config.hidden_size)


class VisionMlp(_TowerModule):
  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    hidden = self.project("linear_fc1", x, self.config.intermediate_size)
    hidden = self.tokenwise(_ACTIVATIONS[self.config.hidden_act], hidden)
    return self.project("linear_fc2", hidden, self.config.hidden_size)


class Merger(_TowerModule):
  """Joins each token's patches."""

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    width = self.config.hidden_size * self.config.patches_per_token
    joined = self.child(LayerNorm, "norm")(x).reshape(1, -1, width)
    hidden = self.tokenwise(erf_gelu, self.project("linear_fc1", joined, width))
    return self.project("linear_fc2", hidden, self.config.out_hidden_size)


class Projection(_TowerModule):
  shape: tuple[int, ...] = ()  # [out, ...]

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    matrix = self.weight("weight", small_normal, *self.shape).reshape(self.shape[0], -1)
    bias = self.weight("bias", nn.initializers.zeros, self.shape[0])
    return self.ops.biased_product(x, matrix, bias)


class LayerNorm(_TowerModule):
  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    scale = self.weight("weight", nn.initializers.ones, x.shape[-1])
    bias = self.weight("bias", nn.initializers.zeros, x.shape[-1])
    return self.tokenwise(lambda x: unit_rms(x - mean(x), _EPSILON) * scale + bias, x)
