"""A checkpoint in memory, and the published names of its parts."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from fnx.config import Config
from fnx.errors import FnxError
from fnx.model import FlashNext, Params
from fnx.model.functions import any_params
from fnx.ops import Adapted, Split
from fnx.ops.mapped import Mapped
from fnx.ops.weights import as_weight
from fnx.ple import Table
from fnx.ple.formats import layouts
from fnx.ple.formats.codecs import RowFormat
from fnx.programs.program import eval_shape
from fnx.storage.lazy import Tensor, split_rows

TRUNK = "model.language_model."
TOWER = "model.visual."

TreePath = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
  """A loaded model: its config, its parameters as one tree, and its n-gram table."""

  config: Config
  params: Params = dataclasses.field(repr=False)
  table: Table
  # The small files beside the tensors: tokenizer, chat template, generation settings.
  files: Mapping[str, bytes] = dataclasses.field(default_factory=dict, repr=False)
  # The vision tower's tensors as they are stored. Only an image or a save has them read.
  vision: Mapping[str, Tensor] = dataclasses.field(default_factory=dict, repr=False)
  # The keys of the settings in `files` that fnx lacks, and is to run without.
  ignored: frozenset[str] = dataclasses.field(default=frozenset(), repr=False)
  # Unread matrices by name, as earlier releases read them. Their digests of the weights have those.
  earlier: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)

  @property
  def dtype(self) -> np.dtype:
    return self.params["embed_tokens"]["weight"].dtype

  @property
  def mesh(self) -> Mesh | None:
    return as_weight(self.params["layers_0"]["mlp"]["experts"]["down_proj"]).mesh

  def tensors(self) -> dict[str, Any]:
    """Every text tensor under its published name, as the reference decoder takes them.

    Quantised ones can be indexed by row, and `np.asarray` gives their values.
    """
    return {**param_tensors(self.params), **_table_values(self.table)}


@functools.cache
def param_shapes(config: Config) -> dict[TreePath, tuple[int, ...]]:
  """The model itself says which tensors a config needs. One layer of each kind is traced."""
  kinds = [(kind, i + 1 in config.ple_layer_ids) for i, kind in enumerate(config.layer_types)]
  distinct = list(dict.fromkeys(kinds))
  short = dataclasses.replace(
    config,
    layer_types=tuple(kind for kind, _ in distinct),
    ple_layer_ids=tuple(i + 1 for i, (_, has_ple) in enumerate(distinct) if has_ple),
  )
  tree = eval_shape(any_params, FlashNext(short))
  tree |= {f"layers_{i}": tree[f"layers_{distinct.index(kind)}"] for i, kind in enumerate(kinds)}
  return {path: leaf.shape for path, leaf in traverse_util.flatten_dict(tree).items()}


def is_matrix(path: TreePath, shape: tuple[int, ...]) -> bool:
  """Whether only matmuls and row lookups use it, so that it may be quantised."""
  return len(shape) > 1 and "conv1d" not in path


def published_name(path: TreePath) -> str:
  name = re.sub(r"\blayers_(\d+)", r"layers.\1", ".".join(path))
  return name if path[0] in ("lm_head", "mtp") else TRUNK + name


def table_prefixes(config: Config) -> list[str]:
  return [f"{TRUNK}layers.{layer - 1}.ple.ple_embedding." for layer in config.ple_layer_ids]


def _mapped(params: Params) -> list[Mapped]:
  bases = (base for x in traverse_util.flatten_dict(params).values() for base in as_weight(x).bases)
  return [base for base in bases if isinstance(base, Mapped)]


def is_adapted(params: Params) -> bool:
  return any(isinstance(x, Adapted) for x in traverse_util.flatten_dict(params).values())


def nbytes(tree: Any) -> int:
  return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def mapped_bytes(params: Params) -> int:
  """What the mapped experts would take if they were loaded."""
  return sum(len(stack) * nbytes(stack[0]) for stack in _mapped(params))


def on_host(parameter: Any) -> Any:
  """As NumPy arrays. A quantised parameter stays quantised."""
  if not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(parameter)):
    raise FnxError("these weights are spread over several processes, so no one of them has all")

  def is_split(node: Any) -> bool:
    return isinstance(node, Split)

  whole = jax.tree.map(lambda x: x.whole if is_split(x) else x, parameter, is_leaf=is_split)
  return jax.tree.map(np.asarray, whole)


def param_tensors(params: Params) -> dict[str, Any]:
  flat: dict[TreePath, Any] = traverse_util.flatten_dict(params)
  return {published_name(path): on_host(leaf) for path, leaf in flat.items()}


def table_tensors(table: Table, codec: RowFormat | None = None) -> dict[str, Tensor]:
  """As stored, or with its values encoded anew by `codec`."""
  layers = zip(table.to_save, table.hashes, table_prefixes(table.config), strict=True)
  return {name: x for layer in layers for name, x in layouts.as_tensors(*layer, codec).items()}


def _table_values(table: Table) -> dict[str, Any]:
  tensors: dict[str, Any] = {}
  for prefix, hash_, shards in zip(
    table_prefixes(table.config), table.hashes, table.shards, strict=True
  ):
    tensors.update({prefix + name: buffer for name, buffer in layouts.hash_buffers(hash_).items()})
    if len(shards) == 1:
      shards = split_rows(shards[0], layouts.published_sizes(hash_))
    tensors.update({f"{prefix}ngram_embedding.shard_{i}.weight": s for i, s in enumerate(shards)})
  return tensors
