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
from fnx.ple import Table, layouts
from fnx.storage.lazy import Tensor

TRUNK = "model.language_model."

TreePath = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
  config: Config
  params: Params = dataclasses.field(repr=False)
  table: Table
  # The small files beside the tensors: tokenizer, chat template, generation settings.
  files: Mapping[str, bytes] = dataclasses.field(default_factory=dict, repr=False)
  # Never read, except by a save, which must not lose them.
  vision: Mapping[str, Tensor] = dataclasses.field(default_factory=dict, repr=False)

  @property
  def dtype(self) -> np.dtype:
    return self.params["embed_tokens"]["weight"].dtype

  def tensors(self) -> dict[str, np.ndarray]:
    """Every text tensor under its published name, as the reference decoder takes them."""
    return {**param_tensors(self.params), **_table_values(self.table)}


@functools.cache
def param_shapes(config: Config) -> dict[TreePath, tuple[int, ...]]:
  """The model itself says which tensors a config needs."""
  tree = jax.eval_shape(functools.partial(initial_params, FlashNext(config)), jax.random.key(0))
  return {path: leaf.shape for path, leaf in traverse_util.flatten_dict(tree).items()}


def published_name(path: TreePath) -> str:
  name = re.sub(r"\blayers_(\d+)", r"layers.\1", ".".join(path))
  return name if path[0] in ("lm_head", "mtp") else TRUNK + name


def table_prefixes(config: Config) -> list[str]:
  return [f"{TRUNK}layers.{layer - 1}.ple.ple_embedding." for layer in config.ple_layer_ids]


def param_tensors(params: Params) -> dict[str, np.ndarray]:
  flat: dict[TreePath, Any] = traverse_util.flatten_dict(params)
  return {published_name(path): np.asarray(leaf) for path, leaf in flat.items()}


def table_tensors(table: Table) -> dict[str, Tensor]:
  """As stored: a quantised table stays quantised."""
  layers = zip(table.stored, table.hashes, table_prefixes(table.config), strict=True)
  return {name: tensor for layer in layers for name, tensor in layouts.as_tensors(*layer).items()}


def _table_values(table: Table) -> dict[str, Any]:
  tensors: dict[str, Any] = {}
  for prefix, hash_, shards in zip(
    table_prefixes(table.config), table.hashes, table.shards, strict=True
  ):
    tensors.update({prefix + name: buffer for name, buffer in layouts.hash_buffers(hash_).items()})
    if len(shards) == 1 and isinstance(shards[0], np.ndarray):
      shards = tuple(np.split(shards[0], np.cumsum(layouts.published_sizes(hash_))[:-1]))
    tensors.update({f"{prefix}ngram_embedding.shard_{i}.weight": s for i, s in enumerate(shards)})
  return tensors
