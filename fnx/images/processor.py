"""Resizing and normalising a picture, as the checkpoint's processor config says."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pydantic
from PIL import Image

from fnx.errors import FnxError
from fnx.images.opening import MOST_PIXELS, Picture, read_rgb
from fnx.storage import digests
from fnx.validation.json_files import Fields, Flag, parse_object, typed
from fnx.vision_config import VisionConfig

_OF_ALL_MEDIA = "processor_config.json"
FILE = "preprocessor_config.json"
_MOST_ELONGATED = 200

_Area = Annotated[int, pydantic.Field(ge=1)]
_Number = Annotated[float, pydantic.Field(allow_inf_nan=False)]
_Positive = Annotated[_Number, pydantic.Field(gt=0)]
_Three = pydantic.Field(min_length=3, max_length=3)


class _Areas(Fields):
  shortest_edge: _Area | None = None
  longest_edge: _Area | None = None
  min_pixels: _Area | None = None
  max_pixels: _Area | None = None


class _Settings(Fields):
  """The defaults are Qwen3-VL's. Those of transformers' class belong to an older model.

  That class ignores `do_center_crop` and `do_pad` too.
  """

  size: _Areas = _Areas()
  min_pixels: _Area | None = None
  max_pixels: _Area | None = None
  do_resize: Flag = True
  resample: Annotated[int, pydantic.Field(ge=0, le=5)] = int(Image.Resampling.BICUBIC)
  do_rescale: Flag = True
  rescale_factor: _Positive = 1 / 255
  do_normalize: Flag = True
  image_mean: _Number | Annotated[list[_Number], _Three] = 0.5
  image_std: _Positive | Annotated[list[_Positive], _Three] = 0.5

  @property
  def least_area(self) -> int:
    return self.min_pixels or self.size.shortest_edge or self.size.min_pixels or 256**2

  @property
  def most_area(self) -> int:
    return self.max_pixels or self.size.longest_edge or self.size.max_pixels or 4096**2


@dataclasses.dataclass(frozen=True, eq=False)
class Resized:
  """A picture whose sides are whole numbers of tokens."""

  pixels: np.ndarray  # [height, width, 3] of uint8
  token_side: int

  @property
  def grid(self) -> tuple[int, int]:
    """Its rows and columns of tokens."""
    return self.pixels.shape[0] // self.token_side, self.pixels.shape[1] // self.token_side

  @property
  def tokens(self) -> int:
    return math.prod(self.grid)

  @functools.cached_property
  def digest(self) -> str:
    return digests.of_array(self.pixels)


class Processor:
  def __init__(self, files: Mapping[str, bytes], config: VisionConfig) -> None:
    stored, name = _stored_settings(files)
    self._settings = typed(_Settings, stored, name)
    self._side = config.token_side
    for key, value in (
      ("patch_size", config.patch_size),
      ("temporal_patch_size", config.temporal_patch_size),
      ("merge_size", config.spatial_merge_size),
    ):
      if stored.get(key, value) != value:
        raise FnxError(f"{name} has {key} {stored[key]!r:.40}, but the tower has {value}")
    if self._settings.least_area > min(self._settings.most_area, MOST_PIXELS):
      raise FnxError(f"{name} asks for more pixels at least than an image may have at most")

  def tokens(self, size: tuple[int, int]) -> int:
    """Of a picture with these sides."""
    return math.prod(self._fitted(*size) if self._settings.do_resize else size) // self._side**2

  def resized(self, picture: Picture, label: str = "the image") -> Resized:
    image = read_rgb(picture, label)
    if max(image.size) > _MOST_ELONGATED * min(image.size):
      raise FnxError(
        f"{label} has {image.width} x {image.height} pixels, but one side may be at most"
        f" {_MOST_ELONGATED} times the other"
      )
    if self._settings.do_resize:
      image = image.resize(self._fitted(*image.size), self._settings.resample)
    elif image.width % self._side or image.height % self._side:
      raise FnxError(f"do_resize is off, so the sides of {label} must be multiples of {self._side}")
    return Resized(np.asarray(image), self._side)

  def as_usual(self) -> tuple[list[float], list[float], int, int]:
    """Each channel's mean and deviation, and the limits of the area, if those are all it sets."""
    settings = self._settings
    for name in ("do_resize", "resample", "do_rescale", "rescale_factor", "do_normalize"):
      if getattr(settings, name) != getattr(_Settings(), name):
        raise FnxError(f"GGUF has no key for the image processor's {name}")
    pair = settings.image_mean, settings.image_std
    means, deviations = (np.broadcast_to(x, 3).astype(float).tolist() for x in pair)
    return means, deviations, settings.least_area, settings.most_area

  def normalised(self, image: Resized) -> np.ndarray:
    """Float32 [height, width, 3]."""
    return self.levels[image.pixels, np.arange(3)]

  @functools.cached_property
  def levels(self) -> np.ndarray:
    """What each byte [256] stands for in each channel [3], rounded as in transformers."""
    settings = self._settings
    scale = settings.rescale_factor if settings.do_rescale else 1
    levels = np.tile(np.arange(256)[:, None] * scale, 3).astype(np.float32)
    if not settings.do_normalize:
      return levels
    mean, deviation = (np.array(x, np.float32) for x in (settings.image_mean, settings.image_std))
    return (levels - mean) / deviation

  def _fitted(self, *sides: int) -> tuple[int, int]:
    """The nearest whole numbers of tokens, unless their area is outside the limits."""
    step = self._side
    counts = [round(side / step) for side in sides]
    area = math.prod(counts) * step**2
    if area > self._settings.most_area:
      shrink = math.sqrt(math.prod(sides) / self._settings.most_area)
      counts = [max(math.floor(side / shrink / step), 1) for side in sides]
    elif area < self._settings.least_area:
      growth = math.sqrt(self._settings.least_area / math.prod(sides))
      counts = [math.ceil(side * growth / step) for side in sides]
    return counts[0] * step, counts[1] * step


def _stored_settings(files: Mapping[str, bytes]) -> tuple[dict[str, Any], str]:
  """In the order in which transformers looks for them."""
  name = _OF_ALL_MEDIA
  stored = parse_object(files.get(name, b"{}"), name).get("image_processor")
  if stored is None:
    name = FILE
    stored = parse_object(files.get(name, b"{}"), name)
  return {key: x for key, x in typed(dict, stored, name).items() if x is not None}, name
