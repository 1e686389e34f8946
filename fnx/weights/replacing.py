"""New parameters for weights that are in use, in the form that compiled programs expect."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import traverse_util

from fnx.errors import FnxError
from fnx.model import Params
from fnx.ops import is_encoded
from fnx.weights.tree import TreePath, Weights, published_name


def fitted(params: Mapping[str, Any], weights: Weights) -> tuple[Params, bool]:
  """`params` in the weights' dtype, and whether their programs can take them as they are."""
  old = traverse_util.flatten_dict(weights.params)
  new = traverse_util.flatten_dict(dict(params))
  if odd := sorted(".".join(map(str, path)) for path in old.keys() ^ new.keys()):
    raise FnxError(f"the new parameters must have the model's own tree, but differ at {odd[0]}")
  new = {path: _cast(path, new[path], old[path]) for path in old}
  is_alike = form_of(new) == form_of(old)
  new = jax.tree.map(_placed, new, old) if is_alike else jax.device_put(new)
  return traverse_util.unflatten_dict(new), is_alike


def _cast(path: TreePath, new: Any, old: Any) -> Any:
  if getattr(new, "shape", None) != old.shape:
    raise FnxError(f"{published_name(path)} must have the shape {list(old.shape)}")
  if not (is_encoded(new) or jax.numpy.issubdtype(new.dtype, jax.numpy.floating)):
    raise FnxError(f"{published_name(path)} must hold floats, not {new.dtype}")
  return new if new.dtype == old.dtype else new.astype(old.dtype)


def form_of(params: Any) -> Any:
  return jax.tree.structure(params), [(x.shape, x.dtype) for x in jax.tree.leaves(params)]


def _placed(new: Any, old: Any) -> Any:
  """JAX would compile again for an array that is placed otherwise, or is only now committed."""
  if getattr(old, "committed", False):
    return jax.device_put(new, old.sharding)
  return jax.device_put(jax.device_get(new) if getattr(new, "committed", False) else new)
