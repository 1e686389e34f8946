"""A saved prefix, and where in a prompt to take one."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from fnx.errors import FnxError
from fnx.images.prompts import Encoded, Placed
from fnx.speculative import Context

NO_DRAFTER = "none"
_MOST_FRONTIERS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
  tokens: np.ndarray
  drafter: str  # whose memory is among the arrays
  arrays: Mapping[str, np.ndarray]  # the context after the tokens, its caches cut to their length
  images: tuple[Placed, ...] = ()  # those that begin among the tokens
  salt: str = ""  # only requests with the same one find it

  @classmethod
  def of(
    cls,
    tokens: np.ndarray,
    drafter: str,
    context: Context,
    shapes: Context,
    images: tuple[Placed, ...] = (),
  ) -> Self:
    """A copy on the host, cut to `shapes`. Empty arrays are left out: Orbax cannot store them."""
    pairs = zip(jax.tree.leaves_with_path(shapes), jax.tree.leaves(context), strict=True)
    arrays = {_name(path): fitted_on_host(x, wanted) for (path, wanted), x in pairs if wanted.size}
    return cls(tokens.astype(np.int32), drafter, arrays, images)

  @property
  def fed(self) -> Encoded:
    return Encoded(self.tokens, self.images)

  def restored(self, shapes: Context) -> Context:
    """On the device, padded to `shapes`."""

    def restore(path: Any, wanted: jax.ShapeDtypeStruct) -> jax.Array:
      if not wanted.size:
        return jax.device_put(np.zeros(wanted.shape, wanted.dtype))
      if _name(path) not in self.arrays:
        raise FnxError(f"a saved prefix lacks {_name(path)}; has its drafter changed?")
      return jax.device_put(fitted_on_host(self.arrays[_name(path)], wanted), may_alias=False)

    return jax.tree.map_with_path(restore, shapes)

  @property
  def nbytes(self) -> int:
    pixels = (each.image.pixels for each in self.images)
    return sum(array.nbytes for array in (self.tokens, *pixels, *self.arrays.values()))


def frontiers(length: int, reused: int, grid: int) -> list[int]:
  """Where prefill must stop to save its state, since a recurrent state cannot be cut back."""
  steps = (length - 1) // grid
  count = min(steps, _MOST_FRONTIERS)
  planned = (grid * (steps * i // count) for i in range(1, count + 1))
  worthwhile = [at for at in planned if at - reused >= grid and length - at > grid // 16]
  return [*worthwhile, length] if length > reused else []


def _name(path: Any) -> str:
  return jax.tree_util.keystr(path, simple=True, separator="-")


def fitted_on_host(array: Any, wanted: jax.ShapeDtypeStruct) -> np.ndarray:
  copy = np.zeros(wanted.shape, wanted.dtype)
  corner = tuple(slice(size) for size in map(min, array.shape, wanted.shape))
  copy[corner] = np.asarray(array)[corner]
  return copy
