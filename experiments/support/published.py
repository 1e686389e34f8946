"""The published model's shape, and its parameters' shapes in the layouts that suit GPUs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from fnx import Config
from fnx.model import Params
from fnx.speculative import Cursor, Sampler
from fnx.storage.forms import Format
from fnx.storage.quantised import Quantised
from fnx.weights import PRESETS
from fnx.weights.tree import TreePath, is_matrix, param_shapes

BFLOAT16 = np.dtype(jnp.bfloat16)
PUBLISHED = dataclasses.replace(
  PRESETS["slice"],
  layer_types=PRESETS["slice"].layer_types * 12,
  num_experts=512,
  vocab_size=248_320,
  eos_token_id=248_044,
  ngram_vocab_size_base=20_000_000,
  split_ngram_parts=128,
)


def with_layers(count: int) -> Config:
  return dataclasses.replace(PUBLISHED, layer_types=PUBLISHED.layer_types[:count])


def shapes(config: Config, layout: str) -> Params:
  """In "mlx", routers have 8 bits and other matrices 4. In "fp8" only experts are quantised."""

  def of(path: TreePath, shape: tuple[int, ...]) -> Any:
    def each(columns: int, dtype: Any) -> jax.ShapeDtypeStruct:
      return jax.ShapeDtypeStruct((*shape[:-1], shape[-1] // columns), dtype)

    if layout == "mlx" and is_matrix(path, shape) and shape[-1] % 64 == 0:
      bits = 8 if path[-2] in ("gate", "shared_expert_gate") else 4
      factors = each(64, BFLOAT16)
      codes = each(8 // bits, np.uint8)
      return Quantised(codes, factors, factors, None, Format(bits, 64), BFLOAT16)
    if layout == "fp8" and "experts" in path:
      format_ = Format(8, 128, "fp8")
      return Quantised(each(1, np.uint8), each(128, BFLOAT16), None, None, format_, BFLOAT16)
    return each(1, BFLOAT16)

  flat = {path: of(path, shape) for path, shape in param_shapes(config).items()}
  return traverse_util.unflatten_dict(flat)


def cursor(config: Config, depth: int) -> Cursor:
  """That of one request, as the engine makes it."""
  return Cursor.of(Sampler.of(config.vocab_size), 9, depth)
