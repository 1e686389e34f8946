"""The published BF16 layout, and the ways in which fine-tunes depart from it."""

import dataclasses
import itertools
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from tqdm import tqdm

from fnx.config import Config
from fnx.errors import FnxError
from fnx.ple import NgramHash, Table, ngram_hashes
from fnx.weights.tree import (
  TRUNK,
  Weights,
  hash_buffers,
  param_shapes,
  published_name,
  table_prefix,
)

_VISION = "model.visual."
_FLOATS = ("bfloat16", "float16", "float32")

Tensors = dict[str, np.ndarray]


def assemble(config: Config, stored: Mapping[str, np.ndarray], dtype: str) -> Weights:
  """Checks every name and shape first, so that a bad checkpoint is refused before any copying."""
  vision = {name: tensor for name, tensor in stored.items() if name.startswith(_VISION)}
  unused = {_full_name(name): tensor for name, tensor in stored.items() if name not in vision}
  for name, tensor in unused.items():
    if name.endswith(".weight") and tensor.dtype.name not in _FLOATS:
      raise FnxError(f"tensor {name} is {tensor.dtype.name}; fnx reads no quantised checkpoints")

  has_head = any(name.startswith("mtp.") for name in unused)
  config = dataclasses.replace(config, mtp_num_hidden_layers=int(has_head))
  shapes = param_shapes(config)
  pieces = {path: _take_pieces(unused, published_name(path), shapes[path]) for path in shapes}
  layers = zip(config.ple_layer_ids, ngram_hashes(config), strict=True)
  table = Table(config, [_take_table(unused, table_prefix(i), hash_) for i, hash_ in layers])
  if config.tie_word_embeddings:
    unused.pop("lm_head.weight", None)
  if unused:
    raise FnxError(f"tensor {min(unused)} has no place in the model that config.json describes")

  params = {}
  for path in tqdm(shapes, "loading", unit="tensor", delay=2, leave=False):
    # Always a copy: parameters that alias a mapped file would change with it.
    joined = np.concatenate(pieces.pop(path), dtype=jnp.dtype(dtype), casting="unsafe")
    params[path] = jax.device_put(joined.reshape(shapes[path]))
  return Weights(config, traverse_util.unflatten_dict(params), table, vision=vision)


def _full_name(name: str) -> str:
  """A text-only fine-tune has no `language_model` level."""
  return re.sub(r"^model\.(?!language_model\.)", TRUNK, name)


def _take(tensors: Tensors, name: str, shape: tuple[int, ...]) -> np.ndarray:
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


def _take_pieces(tensors: Tensors, name: str, shape: tuple[int, ...]) -> list[np.ndarray]:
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


def _take_table(tensors: Tensors, prefix: str, hash_: NgramHash) -> list[np.ndarray]:
  for name, derived in hash_buffers(hash_).items():
    if not np.array_equal(tensors.pop(prefix + name, derived), derived):
      raise FnxError(
        f"tensor {prefix}{name} differs from the hash that config.json implies;"
        " check seed, vocab_size and ngram_vocab_size_base"
      )
  rows, width = hash_.table_shape
  if f"{prefix}ngram_embedding.weight" in tensors:
    return [_take(tensors, f"{prefix}ngram_embedding.weight", (rows, width))]

  def shard_name(i: int) -> str:
    return f"{prefix}ngram_embedding.shard_{i}.weight"

  # Shards may be cut anywhere. If they do not add up, the published cuts say which one is at fault.
  names = itertools.takewhile(tensors.__contains__, map(shard_name, itertools.count()))
  sizes = [tensors[name].size // width for name in names]
  if sum(sizes) != rows:
    step = -(-rows // hash_.config.split_ngram_parts)
    sizes = [min(step, rows - start) for start in range(0, rows, step)]
  return [_take(tensors, shard_name(i), (size, width)) for i, size in enumerate(sizes)]
