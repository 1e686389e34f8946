"""Pictures, and a tiny model that sees them and chats."""

import base64
import dataclasses
import functools
import io

import numpy as np
import tokenizers
from PIL import Image

import fnx
from fnx.weights import VisionConfig, random_weights
from tests.chats import chat_files
from tests.support import tiny

END, START, VIDEO, PAD = range(263, 267)
MARKED = [START, PAD, END]
# A token is 4 x 4 pixels.
TOWER = VisionConfig(
  depth=2,
  hidden_size=24,
  intermediate_size=19,
  num_heads=2,
  patch_size=2,
  num_position_embeddings=25,
  out_hidden_size=26,
)


def noise(height, width, seed=0):
  return np.random.default_rng([seed, height]).integers(
    256, size=(height, width, 3), dtype=np.uint8
  )


def saved(image, kind="PNG", **options):
  file = io.BytesIO()
  (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
  return file.getvalue()


def data_url(pixels):
  return "data:image/png;base64," + base64.b64encode(saved(pixels)).decode()


@functools.cache
def seeing_weights():
  config = tiny(vocab_size=268, eos_token_id=258, max_position_embeddings=999)
  weights = random_weights(config, dtype="float32", vision=TOWER)
  files = dict(chat_files())
  tokenizer = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
  names = "vision_end", "vision_start", "video_pad", "image_pad"
  tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
  files["tokenizer.json"] = tokenizer.to_str().encode()
  files["chat_template.jinja"] = files["chat_template.jinja"].replace(
    b"{{ part.text }}",
    b"{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}",
  )
  return dataclasses.replace(weights, files=files | weights.files)


@functools.cache
def seeing_engine():
  return fnx.Engine(seeing_weights(), prefix_budget=2**30, prefix_grid=16)
