"""A prompt as the model sees it: token ids, with a run of pads for each image."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fnx.errors import FnxError
from fnx.images.opening import Picture
from fnx.images.processor import Resized

ImageKeys = tuple[tuple[int, str], ...]  # where each image starts, and its digest


class Placed(NamedTuple):
  start: int  # the index of its first token
  image: Resized

  @property
  def stop(self) -> int:
    return self.start + self.image.tokens


@dataclasses.dataclass(frozen=True, eq=False)
class Encoded:
  """The last image may run on past the tokens, as that of a prefix does."""

  tokens: np.ndarray
  images: tuple[Placed, ...] = ()
  is_chat: bool = False

  def __len__(self) -> int:
    return len(self.tokens)

  def cut(self, length: int) -> Self:
    images = tuple(each for each in self.images if each.start < length)
    return type(self)(self.tokens[:length], images)

  def followed_by(self, tokens: Sequence[int] | np.ndarray) -> Self:
    return type(self)(np.concatenate([self.tokens, tokens]).astype(np.int32), self.images)

  @property
  def image_keys(self) -> ImageKeys:
    return tuple((each.start, each.image.digest) for each in self.images)


def with_images(tokens: np.ndarray, pad: int, images: Sequence[Resized]) -> Encoded:
  """Repeats each image's one pad. Ids whose pads are all repeated already stay as they are."""
  counts = np.array([image.tokens for image in images])
  pads = np.flatnonzero(tokens == pad)
  if len(pads) == len(images):
    repeats = np.ones(len(tokens), int)
    repeats[pads] = counts
    tokens = np.repeat(tokens, repeats)
    repeated = np.flatnonzero(tokens == pad)
  else:
    repeated = pads
  lasts = np.cumsum(counts) - 1
  firsts = lasts + 1 - counts
  if len(repeated) != counts.sum() or (repeated[lasts] - repeated[firsts] != counts - 1).any():
    raise miscounted(len(pads), len(images), pad)
  return Encoded(tokens, tuple(map(Placed, repeated[firsts].tolist(), images)))


def miscounted(pads: int, images: int, pad: int) -> FnxError:
  return FnxError(
    f"the prompt has {pads} image pad{'s' * (pads != 1)} (token {pad}), but {images}"
    f" image{' was' if images == 1 else 's were'} given; write one pad for each, or use a chat"
  )


Prompt = str | Sequence[Any] | np.ndarray | Encoded  # text, token ids, or a chat's messages
Pictures = Sequence[Picture] | None
