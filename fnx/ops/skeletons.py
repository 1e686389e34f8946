"""A part as its arrays, which are data, and all the rest, which is fixed in a program."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
  """A pytree less its arrays. An object that is no pytree is one leaf, whatever it holds."""

  structure: Any
  leaves: tuple[Any, ...]  # None in an array's place
  names: tuple[str, ...]  # each array's path, with dots between the keys

  def filled(self, arrays: Iterable[Any]) -> Any:
    arrays = iter(arrays)
    return self.structure.unflatten(next(arrays) if x is None else x for x in self.leaves)

  def __eq__(self, other: object) -> bool:
    return isinstance(other, Skeleton) and self._key == other._key

  def __hash__(self) -> int:
    return hash(self._key)

  @property
  def _key(self) -> Hashable:
    return self.structure, *map(identity, self.leaves)


def split(tree: Any) -> tuple[list[Any], Skeleton]:
  pairs, structure = jax.tree.flatten_with_path(tree)
  arrays = [(path, leaf) for path, leaf in pairs if _is_array(leaf)]
  names = tuple(jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in arrays)
  others = tuple(None if _is_array(leaf) else leaf for _, leaf in pairs)
  return [leaf for _, leaf in arrays], Skeleton(structure, others, names)


def _is_array(leaf: Any) -> bool:
  return isinstance(leaf, jax.Array | np.ndarray)


def identity(leaf: object) -> Hashable:
  """A researcher's own object need not be hashable."""
  try:
    hash(leaf)
  except TypeError:
    return id(leaf)
  return type(leaf), leaf
