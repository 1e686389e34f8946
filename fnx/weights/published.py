"""The published BF16 layout, and the ways in which fine-tunes depart from it."""

import dataclasses
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from tqdm import tqdm

from fnx.config import Config
from fnx.errors import FnxError
from fnx.ple import Table
from fnx.storage.lazy import Tensor
from fnx.weights.tree import (
  TRUNK,
  Weights,
  param_shapes,
  published_name,
)

_VISION = "model.visual."
_FLOATS = ("bfloat16", "float16", "float32")

Tensors = dict[str, Tensor]


def assemble(
  config: Config, stored: Tensors, dtype: str, open_table: Callable[[Config], Table]
) -> Weights:
  """Checks every name and shape first, so that a bad checkpoint is refused before any copying."""
  vision = {name: tensor for name, tensor in stored.items() if name.startswith(_VISION)}
  unused = {name: tensor for name, tensor in stored.items() if name not in vision}
  for name, tensor in unused.items():
    if name.endswith(".weight") and tensor.dtype.name not in _FLOATS:
      raise FnxError(f"tensor {name} is {tensor.dtype.name}; fnx reads no quantised checkpoints")

  has_head = any(name.startswith("mtp.") for name in unused)
  config = dataclasses.replace(config, mtp_num_hidden_layers=int(has_head))
  shapes = param_shapes(config)
  pieces = {path: _take_pieces(unused, published_name(path), shapes[path]) for path in shapes}
  if config.tie_word_embeddings:
    unused.pop("lm_head.weight", None)
  if unused:
    raise FnxError(f"tensor {min(unused)} has no place in the model that config.json describes")

  table, params = open_table(config), {}
  for path in tqdm(shapes, "loading", unit="tensor", delay=2, leave=False):
    joined = np.concatenate(pieces.pop(path), dtype=jnp.dtype(dtype), casting="unsafe")
    params[path] = jax.device_put(joined.reshape(shapes[path]))
  return Weights(config, traverse_util.unflatten_dict(params), table, vision=vision)


def full_name(name: str) -> str:
  """A text-only fine-tune has no `language_model` level, and MLX has it first."""
  return re.sub(r"^(language_model\.)?model\.(?!language_model\.|visual\.)", TRUNK, name)


def _take(tensors: Tensors, name: str, shape: tuple[int, ...]) -> Tensor:
  if name not in tensors:
    raise FnxError(f"tensor {name} is missing from the checkpoint")
  tensor = tensors.pop(name)
  if tensor.shape != shape:
    raise FnxError(
      f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
    )
  if tensor.dtype.name not in _FLOATS:
    raise FnxError(f"tensor {name} is {tensor.dtype.name}, not a float of 16 or 32 bits")
  return tensor


def _take_pieces(tensors: Tensors, name: str, shape: tuple[int, ...]) -> list[Tensor]:
  """The arrays whose concatenation is the parameter: one, or one or two for each expert."""
  module, _, leaf = name.rpartition(".")
  per_expert = leaf in ("gate_up_proj", "down_proj") and name not in tensors
  if not (per_expert and any(re.match(re.escape(module) + r"\.\d", key) for key in tensors)):
    return [_take(tensors, name, shape)]
  parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else ("down_proj",)
  experts, rows, columns = shape
  return [
    _take(tensors, f"{module}.{expert}.{part}.weight", (rows // len(parts), columns))
    for expert in range(experts)
    for part in parts
  ]
