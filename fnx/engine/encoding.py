"""From a prompt as a caller gives it to token ids and images."""

import copy
import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeGuard

import numpy as np

from fnx.errors import FnxError
from fnx.images.opening import Picture, size_by_header
from fnx.images.prompts import Encoded, Pictures, Prompt, miscounted, with_images
from fnx.text import media
from fnx.text.tokenizer import Tokenizer
from fnx.validation.arguments import as_array
from fnx.vision_config import VisionTokens
from fnx.weights import Checkpoint, Weights
from fnx.weights.tower import StoredTower, TowerSource, vision_tokens


class Encoder:
  """It needs only the config and the small files, so a prompt can be checked before loading."""

  def __init__(self, weights: Weights | Checkpoint) -> None:
    self._vision = TowerSource.of(weights)
    self._config = weights.config
    self._files = weights.files
    self._ignored = weights.ignored
    self._has_warned_of_pads = False
    self._most_tokens = weights.config.context_limit
    self._most_pixels = math.inf

  def within(self, tokens: int, pixels: int) -> Self:
    """One with lower limits for a prompt, and for all its pictures together."""
    stricter = copy.copy(self)
    stricter._most_tokens = min(tokens, self._most_tokens)
    stricter._most_pixels = pixels
    return stricter

  @functools.cached_property
  def tokenizer(self) -> Tokenizer | None:
    return Tokenizer(self._files) if "tokenizer.json" in self._files else None

  @functools.cached_property
  def tower(self) -> StoredTower:
    return StoredTower(self._vision)

  @functools.cached_property
  def marks(self) -> VisionTokens:
    return vision_tokens(self._files)

  def encode(
    self,
    prompt: Prompt,
    *,
    chat: bool = False,
    template_options: Mapping[str, Any] | None = None,
    images: Pictures = None,
  ) -> Encoded:
    pictures = [] if images is None else list(images)
    if isinstance(prompt, Encoded):
      if pictures or chat or template_options:
        raise FnxError("this prompt is encoded already, so nothing can be added to it")
      return prompt
    if isinstance(prompt, str) and not prompt:
      raise FnxError("the prompt is empty")
    if chat and isinstance(prompt, str):
      parts = [*[media.IMAGE_PART] * len(pictures), {"type": "text", "text": prompt}]
      prompt = [{"role": "user", "content": parts if pictures else prompt}]
    if _is_a_chat(prompt):
      return self._encode_chat(prompt, template_options or {}, pictures)
    if chat:
      raise FnxError("chat needs a text prompt, not token ids")
    if template_options:
      raise FnxError("template_options need a chat: a list of messages, or text with chat")
    if isinstance(prompt, str):
      tokenizer = self._needed_tokenizer("the prompt must be token ids")
      prompt = tokenizer.encode_within(self._most_tokens, prompt)
    return self._with_pictures(self._checked(prompt), pictures)

  def _encode_chat(
    self, messages: Sequence[Any], options: Mapping[str, Any], given: list[Picture]
  ) -> Encoded:
    """The `given` pictures go, in order, to the image parts that have none of their own."""
    messages, pictures = media.without_pictures(messages)
    if (lacking := sum(each is None for each in pictures)) != len(given):
      raise FnxError(
        f"the chat has {lacking} image parts without a picture, but images lists {len(given)}"
      )
    spare = iter(given)
    pictures = [next(spare) if each is None else each for each in pictures]
    if pictures:
      _ = self.tower  # its absence is the cause to name, whatever the template does
    tokenizer = self._needed_tokenizer("the prompt must be token ids")
    named = {str(name): x for name, x in options.items()}
    ids = tokenizer.encode_chat_within(self._most_tokens, messages, named)
    return dataclasses.replace(self._with_pictures(self._checked(ids), pictures), is_chat=True)

  def _with_pictures(self, tokens: np.ndarray, pictures: list[Picture]) -> Encoded:
    pad = self.marks.image_token_id
    is_pad = tokens == pad
    is_video = tokens == self.marks.video_token_id
    # Among other ids, a lone pad may be chance. After the start of an image it is meant.
    is_meant = np.append(False, tokens[:-1] == self.marks.vision_start_token_id) | bool(pictures)
    if (is_video & is_meant).any():
      raise FnxError("the prompt has a video pad, but fnx reads only text and still images")
    if not pictures:
      if (is_pad & is_meant).any():
        raise miscounted(int(is_pad.sum()), 0, pad)
      if (is_pad | is_video).any() and not self._has_warned_of_pads:
        self._has_warned_of_pads = True
        logging.getLogger("fnx").warning("A prompt has pads but no image, so they run as text.")
      return Encoded(tokens)

    processor = self.tower.processor
    if is_pad.sum() < len(pictures):
      raise miscounted(int(is_pad.sum()), len(pictures), pad)
    images = []
    length = int((~is_pad).sum())
    self._check_headers(pictures, length)
    for number, picture in enumerate(pictures, 1):
      images.append(processor.resized(picture, f"image {number}"))
      length += images[-1].tokens
      self._check_length(length, f" up to image {number}")
    return with_images(tokens, pad, images)

  def _check_headers(self, pictures: list[Picture], length: int) -> None:
    """Decoding is the dear part, so whatever can be refused without it is."""
    pixels = 0
    for number, picture in enumerate(pictures, 1):
      if size := size_by_header(picture, f"image {number}"):
        length += self.tower.processor.tokens(size)
        self._check_length(length, f" up to image {number}")
        if (pixels := pixels + math.prod(size)) > self._most_pixels:
          raise FnxError(
            f"the prompt has {pixels:,} pixels up to image {number}, past the limit of"
            f" {self._most_pixels:,}"
          )

  def _needed_tokenizer(self, consequence: str) -> Tokenizer:
    if not self.tokenizer:
      raise FnxError(f"this checkpoint has no tokenizer.json, so {consequence}")
    return self.tokenizer

  def _check_length(self, length: int, where: str = "") -> None:
    if length > (limit := self._most_tokens):
      raise FnxError(f"the prompt has {length} tokens{where}, past the context limit of {limit}")

  def _checked(self, tokens: Any) -> np.ndarray:
    config = self._config
    ids = as_array("the prompt", tokens)
    if not ids.size:
      raise FnxError("the prompt is empty")
    if ids.shape not in ((ids.size,), (1, ids.size)):
      raise FnxError(f"the prompt must be one sequence of token ids, not shape {list(ids.shape)}")
    if ids.dtype.kind not in "iu":
      raise FnxError(f"token ids must be integers, not {ids.dtype}")
    self._check_length(ids.size)
    ids = ids.ravel()
    if len(outside := np.flatnonzero((ids < 0) | (ids >= config.vocab_size))):
      raise FnxError(
        f"token id {ids[outside[0]]} at position {outside[0]} is out of range:"
        f" the vocabulary has ids 0 to {config.vocab_size - 1}"
      )
    return np.array(ids, np.int32)


def _is_a_chat(prompt: Prompt) -> TypeGuard[Sequence[Any]]:
  first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
  return isinstance(first, Mapping) or hasattr(first, "role")
