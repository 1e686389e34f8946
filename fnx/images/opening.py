"""Reading a picture as it would be shown: upright, in 8-bit RGB, on a white ground."""

import contextlib
import io
import mimetypes
import os
import re
import reprlib
import urllib.request
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fnx.errors import FnxError, one_line
from fnx.storage.paths import seekable, user_path

# A path or a data URL, a file's bytes, or pixels [height, width] or [height, width, channels].
Picture = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

MOST_PIXELS = 2**27
_ROWS_AT_ONCE = 256  # blending holds four copies of them
# Pillow hands some others, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")


def read_rgb(picture: Picture, label: str) -> Image.Image:
  """`label` names a picture that has no path, for errors."""
  with _checked(picture, label) as (image, label):
    return _as_rgb(ImageOps.exif_transpose(image), label)


def size_by_header(picture: Picture, label: str) -> tuple[int, int] | None:
  """Its sides, in either order. None for a pipe, which can be read only once."""
  if _is_a_path(picture) and not user_path(picture).is_file():  # type: ignore[arg-type]
    return None
  with _checked(picture, label) as (image, _):
    return image.size


@contextlib.contextmanager
def _checked(picture: Picture, label: str) -> Iterator[tuple[Image.Image, str]]:
  if not isinstance(picture, str | os.PathLike | bytes | Image.Image | np.ndarray):
    raise FnxError(f"{label} must be a file, a data URL or pixels, not {reprlib.repr(picture)}")
  label = os.fspath(picture) if _is_a_path(picture) else label  # type: ignore[arg-type]
  try:
    with _opened(picture, label) as image:
      _check_size(*image.size, label)
      # A phone's JPEG may carry a preview or a depth map, which is no part of the picture.
      # A caller's own image is at the frame that they chose.
      if getattr(image, "is_animated", False) and image.format != "MPO" and image is not picture:
        raise FnxError(f"{label} has several frames, but fnx reads only still images")
      yield image, label
  except FnxError:
    raise
  except Image.DecompressionBombError as error:
    raise FnxError(f"{label} has more than the limit of {MOST_PIXELS:,} pixels") from error
  except UnidentifiedImageError as error:
    _refuse_video(picture, label)
    raise FnxError(
      f"{label} is not an image in one of the formats {', '.join(_FORMATS)}"
    ) from error
  except Exception as error:  # Pillow's decoders raise many kinds
    raise FnxError(f"{label} cannot be read as an image: {one_line(error)}") from error


def _is_a_path(picture: Picture) -> bool:
  return isinstance(picture, os.PathLike) or (isinstance(picture, str) and not _is_url(picture))


def _is_url(text: str) -> bool:
  return bool(re.match(r"data:|[a-z][a-z0-9+.-]+://", text, re.IGNORECASE))


@contextlib.contextmanager
def _opened(picture: Picture, label: str) -> Iterator[Image.Image]:
  """Only a file's header has been read so far."""
  if isinstance(picture, Image.Image):
    yield picture
  elif isinstance(picture, np.ndarray):
    if picture.dtype not in (np.uint8, np.uint16):
      raise FnxError(f"{label} must hold pixels of uint8 or uint16, not {picture.dtype}")
    pixels = picture if picture.dtype == np.uint8 else (picture >> 8).astype(np.uint8)
    yield Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
  elif isinstance(picture, bytes):
    yield _open_file(io.BytesIO(picture))
  elif isinstance(picture, str) and _is_url(picture):
    if not picture.lower().startswith("data:"):
      raise FnxError(f"{label} is a URL, but fnx fetches none; give a file or a data URL")
    with urllib.request.DataHandler().data_open(urllib.request.Request(picture)) as content:
      yield _open_file(io.BytesIO(content.read()))
  else:
    with seekable(picture) as path, _open_file(path) as image:
      yield image


def _open_file(file: Any) -> Image.Image:
  with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
    return Image.open(file, formats=_FORMATS)


def _refuse_video(picture: Picture, label: str) -> None:
  if isinstance(picture, str | os.PathLike):
    kind, _ = mimetypes.guess_type(picture)
    if kind and kind.startswith("video/"):
      raise FnxError(f"{label} is a video, but fnx reads only still images")


def _check_size(width: int, height: int, label: str) -> None:
  if not 0 < width * height <= MOST_PIXELS:
    raise FnxError(f"{label} has {width} x {height} pixels; the limit is 1 to {MOST_PIXELS:,}")


def _as_rgb(image: Image.Image, label: str) -> Image.Image:
  if image.mode == "F":
    raise FnxError(f"{label} holds floats, whose range is unknown; save it with 8 or 16 bits")
  if image.mode.startswith("I"):
    image = _from_16_bit_grey(image)
  if not image.has_transparency_data:
    return image.convert("RGB")
  shown = Image.new("RGB", image.size)
  for top in range(0, image.height, _ROWS_AT_ONCE):
    strip = image.crop((0, top, image.width, min(top + _ROWS_AT_ONCE, image.height)))
    ground = Image.new("RGBA", strip.size, "white")
    shown.paste(Image.alpha_composite(ground, strip.convert("RGBA")).convert("RGB"), (0, top))
  return shown


def _from_16_bit_grey(image: Image.Image) -> Image.Image:
  """Pillow keeps the high byte of 16-bit colour, but would turn nearly all greys white."""
  levels = np.asarray(image)
  grey = (np.clip(levels, 0, 0xFFFF) >> 8).astype(np.uint8)
  if (clear := image.info.get("transparency")) is not None:
    grey[levels == clear] = 255
  return Image.fromarray(grey)
