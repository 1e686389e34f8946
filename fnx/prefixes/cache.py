"""Saved prefixes in memory, and where to take them."""

import bisect
import collections
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from fnx.errors import FnxError
from fnx.images.prompts import Encoded, ImageKeys, Placed
from fnx.speculative import Context

NO_DRAFTER = "none"
_MOST_FRONTIERS = 4
_BLOCK = 256  # tokens


class _Key(NamedTuple):
  blocks: bytes  # a digest of the salt and of the whole blocks
  rest: bytes  # the tokens after those
  images: ImageKeys
  drafter: str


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


class PrefixCache:
  """Holds up to `budget` bytes, and drops the least recently used. A budget of 0 turns it off."""

  def __init__(self, budget: int, grid: int) -> None:
    self.budget = budget
    self.grid = grid
    self._entries: collections.OrderedDict[_Key, Prefix] = collections.OrderedDict()
    # After each run of whole blocks, how many entries end at each length and with which drafter.
    self._ends: dict[bytes, collections.Counter[tuple[int, str]]] = {}
    self.nbytes = 0

  def __repr__(self) -> str:
    return f"PrefixCache({len(self)} entries, {self.nbytes:,} of {self.budget:,} bytes)"

  def __len__(self) -> int:
    return len(self._entries)

  def __iter__(self) -> Iterator[Prefix]:
    """The least recently used first."""
    return iter(list(self._entries.values()))

  def clear(self) -> None:
    self._entries.clear()
    self._ends.clear()
    self.nbytes = 0

  def frontiers(self, length: int, reused: int = 0) -> list[int]:
    """Where prefill must stop to save its state, since a recurrent state cannot be cut back."""
    steps = (length - 1) // self.grid
    count = min(steps, _MOST_FRONTIERS)
    planned = (self.grid * (steps * i // count) for i in range(1, count + 1))
    worthwhile = [
      at for at in planned if at - reused >= self.grid and length - at > self.grid // 16
    ]
    return [*worthwhile, length] if length > reused else []

  def longest(
    self, tokens: np.ndarray | Encoded, drafter: str = NO_DRAFTER, salt: str = ""
  ) -> Prefix | None:
    """The longest entry that `tokens` begin with and that holds this drafter's memory.

    Two images of one size have the same ids, so the pixels must match too.
    """
    prompt = tokens if isinstance(tokens, Encoded) else Encoded(tokens)
    ids = prompt.tokens.astype(np.int32)
    images = prompt.image_keys
    for count, blocks in reversed(list(enumerate(_digests_of_blocks(ids, salt)))):
      for length, owner in sorted(self._ends.get(blocks, ()), reverse=True):
        if length <= len(ids) and drafter in (owner, NO_DRAFTER):
          begun = images[: bisect.bisect(images, (length,))]
          key = _Key(blocks, ids[count * _BLOCK : length].tobytes(), begun, owner)
          if key in self._entries:
            self._entries.move_to_end(key)
            return self._entries[key]
    return None

  def add(self, entry: Prefix) -> None:
    if entry.nbytes > self.budget:
      return
    ids = entry.tokens.astype(np.int32)
    *_, blocks = _digests_of_blocks(ids, entry.salt)
    rest = ids[len(ids) - len(ids) % _BLOCK :]
    key = _Key(blocks, rest.tobytes(), entry.fed.image_keys, entry.drafter)
    if key in self._entries:
      self._drop(key)
    self._entries[key] = entry
    self._ends.setdefault(blocks, collections.Counter())[len(ids), entry.drafter] += 1
    self.nbytes += entry.nbytes
    while self.nbytes > self.budget:
      self._drop(next(iter(self._entries)))

  def _drop(self, key: _Key) -> None:
    entry = self._entries.pop(key)
    self.nbytes -= entry.nbytes
    self._ends[key.blocks] -= collections.Counter([(len(entry.tokens), entry.drafter)])
    if not self._ends[key.blocks]:
      del self._ends[key.blocks]


def _digests_of_blocks(ids: np.ndarray, salt: str) -> Iterator[bytes]:
  """Of the first 0, 1, 2, ... whole blocks."""
  running = hashlib.sha256(hashlib.sha256(ascii(salt).encode()).digest())
  yield running.digest()
  for stop in range(_BLOCK, len(ids) + 1, _BLOCK):
    running.update(ids[stop - _BLOCK : stop].tobytes())
    yield running.digest()


def _name(path: Any) -> str:
  return jax.tree_util.keystr(path, simple=True, separator="-")


def fitted_on_host(array: Any, wanted: jax.ShapeDtypeStruct) -> np.ndarray:
  copy = np.zeros(wanted.shape, wanted.dtype)
  corner = tuple(slice(size) for size in map(min, array.shape, wanted.shape))
  copy[corner] = np.asarray(array)[corner]
  return copy
