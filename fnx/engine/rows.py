"""Moving one request's arrays between batches, capacities and the prefix cache.

This goes through the host, so it compiles nothing. It happens only as requests come and go.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fnx.errors import FnxError
from fnx.speculative import Context, Decoder

Named = Mapping[str, np.ndarray]


def take(tree: Any, row: int) -> Any:
  return jax.tree.map(lambda x: np.asarray(x)[row : row + 1], tree)


def stack(trees: list[Any]) -> Any:
  return jax.device_put(jax.tree.map(lambda *rows: np.concatenate(rows), *trees))


def named(context: Context) -> dict[str, np.ndarray]:
  """Empty arrays are left out, because Orbax cannot store them."""
  leaves = jax.tree.leaves_with_path(context)
  return {_name(path): np.asarray(leaf) for path, leaf in leaves if leaf.size}


def fit(decoder: Decoder, arrays: Named, capacity: int) -> Context:
  """A copy of one row, its caches cut or padded to `capacity`."""

  def fit_leaf(path: Any, wanted: jax.ShapeDtypeStruct) -> np.ndarray:
    fitted = np.zeros(wanted.shape, wanted.dtype)
    if fitted.size:
      if _name(path) not in arrays:
        raise FnxError(f"a saved prefix lacks {_name(path)}; has its drafter changed?")
      source = arrays[_name(path)]
      corner = tuple(slice(size) for size in map(min, source.shape, wanted.shape))
      fitted[corner] = source[corner]
    return fitted

  shapes = jax.eval_shape(functools.partial(decoder.start, 1, capacity))
  return jax.tree.map_with_path(fit_leaf, shapes)


def _name(path: Any) -> str:
  return jax.tree_util.keystr(path, simple=True, separator="-")
