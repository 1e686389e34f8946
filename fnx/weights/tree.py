"""A checkpoint in memory, and the published names of its parts."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from fnx.config import Config
from fnx.model import FlashNext, Params, initial_params
from fnx.ple import NgramHash, Table

TRUNK = "model.language_model."

TreePath = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
  config: Config
  params: Params = dataclasses.field(repr=False)
  table: Table
  # The small files beside the tensors: tokenizer, chat template, generation settings.
  files: Mapping[str, bytes] = dataclasses.field(default_factory=dict, repr=False)
  # Mapped but never read, except by a save, which must not lose them.
  vision: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)

  @property
  def dtype(self) -> np.dtype:
    return self.params["embed_tokens"]["weight"].dtype

  def tensors(self) -> dict[str, np.ndarray]:
    """Every text tensor under its published name, as the reference decoder takes them."""
    return {**param_tensors(self.params), **table_tensors(self.table)}


@functools.cache
def param_shapes(config: Config) -> dict[TreePath, tuple[int, ...]]:
  """The model itself says which tensors a config needs."""
  tree = jax.eval_shape(functools.partial(initial_params, FlashNext(config)), jax.random.key(0))
  return {path: leaf.shape for path, leaf in traverse_util.flatten_dict(tree).items()}


def published_name(path: TreePath) -> str:
  name = re.sub(r"\blayers_(\d+)", r"layers.\1", ".".join(path))
  return name if path[0] in ("lm_head", "mtp") else TRUNK + name


def table_prefix(layer_id: int) -> str:
  return f"{TRUNK}layers.{layer_id - 1}.ple.ple_embedding."


def hash_buffers(hash_: NgramHash) -> dict[str, np.ndarray]:
  return {
    "layer_multipliers": hash_.multipliers,
    "ngram_heads_vocab_sizes": hash_.sizes,
    "ngram_heads_offsets": hash_.offsets,
  }


def split_rows(config: Config, rows: np.ndarray) -> list[np.ndarray]:
  """Cuts a table into views, where transformers would cut it."""
  step = -(-len(rows) // config.split_ngram_parts)
  return [rows[start : start + step] for start in range(0, len(rows), step)]


def param_tensors(params: Params) -> dict[str, np.ndarray]:
  flat: dict[TreePath, Any] = traverse_util.flatten_dict(params)
  return {published_name(path): np.asarray(leaf) for path, leaf in flat.items()}


def table_tensors(table: Table) -> dict[str, np.ndarray]:
  tensors = {}
  for layer_id, hash_, shards in zip(
    table.config.ple_layer_ids, table.hashes, table.shards, strict=True
  ):
    prefix = table_prefix(layer_id)
    tensors.update({prefix + name: buffer for name, buffer in hash_buffers(hash_).items()})
    parts = split_rows(table.config, shards[0]) if len(shards) == 1 else shards
    for i, shard in enumerate(parts):
      tensors[f"{prefix}ngram_embedding.shard_{i}.weight"] = shard
  return tensors
