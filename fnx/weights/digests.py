"""The digest that ties a prefix cache to its weights, and those that earlier releases wrote."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from fnx.ops.composites import Concatenated
from fnx.ops.mapped import files_of
from fnx.storage import digests
from fnx.storage.quantised import Quantised, joined, unifier
from fnx.weights.formats.gguf.earlier import as_held_earlier
from fnx.weights.tree import Weights, param_tensors

_VALUES_PER_PIECE = 2**24


def weights_digest(weights: Weights) -> str:
  """Every parameter's bits, mapped or not."""
  return _of_tensors(param_tensors(weights.params), lambda piece: piece)


def known_digests(weights: Weights) -> Iterator[str]:
  """Today's, and then those that earlier releases gave the same checkpoint.

  All of those read some tensors with other bits, and held a parameter in one format. The first also
  held GGUF's blocks unpacked, and did not look for a draft head in every place.
  """
  tensors = param_tensors(weights.params)
  yield from _digests_of(tensors)
  if weights.earlier:
    read = {name: x.read(0, x.rows).ravel() for name, x in weights.earlier.items()}
    yield from _digests_of(tensors | {name: x.astype(weights.dtype) for name, x in read.items()})


def _digests_of(tensors: dict[str, Any]) -> Iterator[str]:
  yield _of_tensors(tensors, lambda piece: piece)
  trunk = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
  unpacked = functools.partial(_in_one_format, unpacks_blocks=True)
  if any(map(_is_converted, jax.tree.leaves(tensors, _is_converted))) or files_of(tensors):
    yield _of_tensors(tensors, _in_one_format)
    yield _of_tensors(tensors, unpacked)
  if len(trunk) < len(tensors):
    yield _of_tensors(trunk, unpacked)


def _is_converted(node: Any) -> bool:
  return isinstance(node, Quantised | Concatenated)


def _in_one_format(piece: Any, unpacks_blocks: bool = False) -> Any:
  def converted(node: Any) -> Any:
    if isinstance(node, Concatenated):
      parts = [as_held_earlier(part) for part in node.parts]
      node = joined(list(map(unifier(parts), parts)), axis=-2).astype(node.dtype)
    node = as_held_earlier(node)
    return node.unpacked() if unpacks_blocks and isinstance(node, Quantised) else node

  return jax.tree.map(converted, piece, is_leaf=_is_converted)


def _of_tensors(named: dict[str, Any], as_held: Callable[[Any], Any]) -> str:
  bar = tqdm(sorted(named.items()), "hashing weights", unit="tensor", delay=5, leave=False)
  leaves = (leaf for _, tensor in bar for leaf in _leaves(tensor, as_held))
  return digests.of_parts(np.ascontiguousarray(leaf).view(np.uint8).data for leaf in leaves)


def _leaves(tensor: Any, as_held: Callable[[Any], Any]) -> Iterator[np.ndarray]:
  """The tensor's arrays one after another, each in pieces. Only the first is not held back."""
  step = max(1, _VALUES_PER_PIECE // math.prod(tensor.shape[1:]))
  held = []
  for start in range(0, len(tensor), step):
    first, *others = jax.tree.leaves(as_held(tensor[start : start + step]))
    held.append(others)
    yield first
  for pieces in zip(*held, strict=True):
    yield from pieces
