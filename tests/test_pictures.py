"""From a file as people have it to the pixels and the pads that the model takes."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import fnx
from fnx.engine.encoding import Encoder
from fnx.images.opening import read_rgb
from fnx.images.processor import Processor, Resized
from fnx.images.prompts import with_images
from fnx.weights import VisionConfig
from tests.pictures import MARKED, data_url, noise, saved, seeing_weights

PIXELS = noise(6, 10)
GREY = PIXELS[..., 0]
SQUARES = np.kron(noise(2, 3), np.ones((16, 16, 1), np.uint8))  # which JPEG keeps well


def rgb(picture):
  return np.asarray(read_rgb(picture, "it"))


def processor(name="preprocessor_config.json", **settings):
  return Processor({name: json.dumps(settings).encode()}, VisionConfig())


def png(width, height, depth, colour, rows=b""):
  """Pillow writes neither 16-bit colour nor a header that promises more than the file holds."""
  header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
  chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
  return b"\x89PNG\r\n\x1a\n" + b"".join(
    struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    for chunk in chunks
  )


def test_every_way_to_give_a_picture_gives_its_pixels(tmp_path):
  path = tmp_path / "ein Bild é #1.jpg"  # a PNG, whatever its name says
  path.write_bytes(saved(PIXELS))
  wide = PIXELS.astype(np.uint16) * 257
  files = saved(PIXELS, "BMP"), saved(PIXELS, "TIFF"), saved(PIXELS, "WEBP", lossless=True)
  for picture in (path, str(path), data_url(PIXELS), Image.open(path), PIXELS, wide, *files):
    np.testing.assert_array_equal(rgb(picture), PIXELS)


@pytest.mark.parametrize(
  ("orientation", "upright"),
  [(2, np.fliplr), (3, lambda x: np.rot90(x, 2)), (6, lambda x: np.rot90(x, -1)), (8, np.rot90)],
)
def test_a_jpeg_is_turned_as_its_exif_says(orientation, upright):
  exif = Image.Exif()
  exif[0x0112] = orientation
  expected = upright(rgb(saved(SQUARES, "JPEG")))
  np.testing.assert_array_equal(rgb(saved(SQUARES, "JPEG", exif=exif)), expected)


def test_what_is_transparent_is_white():
  alpha = np.repeat([0, 128, 255], 2)[:, None, None] * np.ones((1, 10, 1))
  found = rgb(saved(np.dstack([PIXELS, alpha]).astype(np.uint8)))
  assert (found[:2] == 255).all() and (found[4:] == PIXELS[4:]).all()
  np.testing.assert_allclose(found[2:4], (PIXELS[2:4] + 255.0) / 2, atol=1)
  grey = rgb(saved(np.dstack([GREY, alpha]).astype(np.uint8)))
  np.testing.assert_array_equal(grey[..., 1], found[..., 0])


def test_a_palette_is_looked_up():
  colours = noise(1, 4)[0]
  image = Image.fromarray(GREY % 4)
  image.putpalette(colours.tobytes())
  np.testing.assert_array_equal(rgb(saved(image)), colours[GREY % 4])
  colours[2] = 255
  np.testing.assert_array_equal(rgb(saved(image, transparency=2)), colours[GREY % 4])


def test_grey_of_8_and_16_bits_and_16_bit_colour_keep_their_levels():
  deep = GREY.astype(np.uint16) * 257
  for file in (saved(GREY), saved(deep), saved(deep, "TIFF"), saved(deep, "PPM")):
    np.testing.assert_array_equal(rgb(file), np.dstack([GREY] * 3))
  rows = b"".join(b"\0" + np.repeat(row, 2, axis=1).tobytes() for row in PIXELS)
  np.testing.assert_array_equal(rgb(png(10, 6, 16, 2, rows)), PIXELS)


def test_a_cmyk_jpeg_keeps_its_colours():
  file = saved(Image.fromarray(SQUARES).convert("CMYK"), "JPEG", quality=100)
  np.testing.assert_allclose(rgb(file), SQUARES.astype(int), atol=2)


def test_an_animation_is_refused_unless_the_caller_has_chosen_a_frame():
  file = saved(PIXELS, save_all=True, append_images=[Image.fromarray(~PIXELS)])
  with pytest.raises(fnx.FnxError, match="several frames"):
    rgb(file)
  with Image.open(io.BytesIO(file)) as frames:
    frames.seek(1)
    np.testing.assert_array_equal(rgb(frames), ~PIXELS)


def test_a_tall_picture_is_blended_as_a_whole_one_would_be():
  layered = Image.fromarray(np.dstack([noise(600, 5), noise(600, 5)[..., 0].T.reshape(600, 5)]))
  whole = Image.alpha_composite(Image.new("RGBA", layered.size, "white"), layered)
  np.testing.assert_array_equal(rgb(saved(layered)), whole.convert("RGB"))


@pytest.mark.parametrize(
  ("pictures", "cause"),
  [
    ([png(30, 30, 8, 2)], "900 pixels up to image 1"),
    ([png(16, 16, 8, 2)] * 4, "1,024 pixels up to image 4"),
    ([png(16, 16, 8, 2), b"no picture"], "image 2 is not an image"),
    ([png(900, 900, 8, 2)], "tokens up to image 1, past"),
  ],
)
def test_what_the_headers_rule_out_is_refused_before_any_picture_is_decoded(pictures, cause):
  """These files hold no pixels, so decoding would give another error."""
  encoder = Encoder(seeing_weights()).within(tokens=150, pixels=800)
  with pytest.raises(fnx.FnxError, match=cause):
    encoder.encode(MARKED * len(pictures), images=pictures)


@pytest.mark.parametrize(
  ("picture", "cause"),
  [
    (b"", "not an image"),
    (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
    (saved(noise(99, 99))[:9000], "truncated"),
    (png(12_000, 12_000, 8, 2), "12000 x 12000 pixels; the limit"),
    (png(99_000, 99_000, 8, 2), "more than the limit"),
    (saved(noise(2, 401)), "at most 200 times"),
    ("absent.png", "absent.png"),
    ("http://127.0.0.1/a.png", "fetches none"),
    ("data:image/png;base64,a", "cannot be read"),
    ("data:video/mp4;base64,AAAA", "is a video"),
    (np.zeros((4, 4, 3)), "uint8 or uint16"),
    (np.zeros((0, 4, 3), np.uint8), "4 x 0 pixels"),
    (7, "must be a file"),
  ],
  ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_refused_by_its_cause(picture, cause):
  with pytest.raises(fnx.FnxError, match=cause):
    processor().resized(picture)


@pytest.mark.parametrize(
  ("size", "settings", "expected"),
  [
    ((300, 500), {}, (288, 512)),
    ((336, 368), {}, (320, 384)),  # halves go to the even number
    ((10, 30), {}, (160, 448)),
    ((300, 500), {"size": {"shortest_edge": 1024, "longest_edge": 40_000}}, (128, 256)),
    ((300, 500), {"min_pixels": 1024, "max_pixels": 40_000}, (128, 256)),
    ((9, 1700), {"min_pixels": 1024, "max_pixels": 4096}, (32, 448)),
    ((32, 64), {"do_resize": False}, (32, 64)),
  ],
)
def test_sides_become_whole_tokens_within_the_areas(size, settings, expected):
  assert processor(**settings).resized(noise(*size)).pixels.shape == (*expected, 3)


def test_either_file_gives_the_mean_and_the_deviation():
  settings = {"image_mean": [0.1, 0.2, 0.3], "image_std": 2}
  image = Resized(PIXELS, 2)
  expected = (PIXELS / 255 - settings["image_mean"]) / 2
  for each in (processor(**settings), processor("processor_config.json", image_processor=settings)):
    np.testing.assert_allclose(each.normalised(image), expected, atol=1e-7)
  np.testing.assert_allclose(processor().normalised(image), PIXELS / 127.5 - 1, atol=1e-7)


def test_a_setting_that_cannot_be_applied_is_named():
  for name, value in {"patch_size": 14, "image_std": 0, "image_mean": [1], "resample": 9}.items():
    with pytest.raises(fnx.FnxError, match=name):
      processor(**{name: value})


def test_each_pad_is_repeated_for_its_own_image_and_only_once():
  images = [Resized(noise(2, 3), 1), Resized(noise(2, 1), 1)]
  prompt = with_images(np.array([1, 9, 9, 2]), 9, images)
  assert prompt.tokens.tolist() == [1, *[9] * 8, 2]
  assert [(each.start, each.stop) for each in prompt.images] == [(1, 7), (7, 9)]
  assert with_images(prompt.tokens, 9, images).image_keys == prompt.image_keys
  for tokens in ([9], [9, 9, 9], [9, 1, *[9] * 7]):
    with pytest.raises(fnx.FnxError, match="but 2 images were given"):
      with_images(np.array(tokens), 9, images)
