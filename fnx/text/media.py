"""The parts of a chat's messages that are not text."""

from collections.abc import Mapping
from typing import Any

from fnx.errors import FnxError

IMAGE_PART = {"type": "image"}  # all that a template sees of an image
_IMAGES = ("image", "image_url", "input_image")
_OTHER_MEDIA = ("video", "video_url", "audio", "audio_url", "input_audio", "file")
# Under which transformers, vLLM and OpenAI's API give the picture.
_SOURCES = ("image", "image_url", "url", "path", "base64")


def without_pictures(messages: Any) -> tuple[Any, list[Any]]:
  """The messages with bare image parts, and each such part's picture, or None if it has none."""
  pictures: list[Any] = []

  def bare(part: Any, number: int) -> Any:
    if not (isinstance(part, Mapping) and _is_an_image(part, number)):
      return part
    pictures.append(_picture(part, number))
    return IMAGE_PART

  def stripped(message: Any, number: int) -> Any:
    message = message.model_dump() if hasattr(message, "model_dump") else message
    if not (isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)):
      return message
    return {**message, "content": [bare(part, number) for part in message["content"]]}

  if isinstance(messages, list | tuple):
    messages = [stripped(message, number) for number, message in enumerate(messages)]
  return messages, pictures


def without_image_parts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
  return [
    message | {"content": [part for part in message["content"] if part != IMAGE_PART]}
    if isinstance(message.get("content"), list)
    else message
    for message in messages
  ]


def _is_an_image(part: Mapping[str, Any], number: int) -> bool:
  names = [name for name, value in part.items() if value is not None] + [part.get("type")]
  if others := [name for name in _OTHER_MEDIA if name in names]:
    raise FnxError(
      f"message {number} has a part of the kind {others[0]}, but fnx reads only text and images"
    )
  is_image = any(name in names for name in _IMAGES)
  if is_image and part.get("type") not in (None, *_IMAGES):
    raise FnxError(f"message {number} has an image in a part of the kind {part['type']!r:.40}")
  return is_image


def _picture(part: Mapping[str, Any], number: int) -> Any:
  fields = dict(part)
  if isinstance(fields.get("image_url"), Mapping):
    fields |= fields.pop("image_url")
  fields = {name: value for name, value in fields.items() if value is not None and name != "type"}
  if fields.get("detail") in ("auto", "high"):  # the processor's own size is the highest
    del fields["detail"]
  if unread := [name for name in fields if name not in _SOURCES]:
    raise FnxError(f"message {number} has an image with {unread[0]}, which fnx does not apply")
  if len(fields) > 1:
    raise FnxError(f"message {number} has an image with both {' and '.join(fields)}")
  if "base64" in fields:
    return f"data:;base64,{fields['base64']}"
  return next(iter(fields.values()), None)
