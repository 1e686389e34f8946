"""Text to token ids and back, with the checkpoint's `tokenizer.json` as shipped."""

import functools
import logging
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tokenizers

from fnx.errors import FnxError, check_integer, one_line
from fnx.text import media
from fnx.text.chat import ChatTemplate, checked_messages, plain
from fnx.validation.arguments import checked

# It is driven into an added token that a user has spelt out, and taken out once that is safe.
_WEDGE = uuid.uuid4().hex


class Tokenizer:
  @checked
  def __init__(self, files: Mapping[str, bytes]) -> None:
    if "tokenizer.json" not in files:
      raise FnxError("there is no tokenizer.json among these files")
    self._files = files
    self._backend = parse_tokenizer(files["tokenizer.json"])
    self._added = self._backend.get_added_tokens_decoder()

  @checked
  def encode(self, text: str) -> list[int]:
    """A plain prompt is the model's whole input, so it may spell out special tokens."""
    return _encode(self._backend, text).ids

  @checked
  def encode_literal(self, text: str) -> list[int]:
    """For a corpus: a special token that is spelt out stays text."""
    return _encode(self._without_special, text).ids

  @checked
  def encode_chat(self, messages: Sequence[Any], **options: Any) -> list[int]:
    """Applies the chat template. `options` are those of transformers' `apply_chat_template`.

    Only the template writes special and added tokens. One that is spelt out in a message, a tool
    or an option stays text, unless `sanitize_control_tokens` is False. An image part becomes what
    the template writes for one, and its picture is not read.
    """
    source = options.pop("chat_template", None)
    is_guarded = options.pop("sanitize_control_tokens", True) in (True, None)
    guard = self._wedged if is_guarded else lambda value: value
    messages, pictures = media.without_pictures(messages)
    try:
      given = {name: guard(plain(value)) for name, value in options.items()}
      turns = guard(checked_messages(messages))
    except RecursionError as error:
      raise FnxError("the chat is nested too deeply") from error
    template = ChatTemplate(self._files, given | {"chat_template": source})
    for name in template.unread_options:
      logging.getLogger("fnx").warning("The chat template does not read %s.", name)
    text = template.render(turns)
    if pictures and text == template.render(media.without_image_parts(turns)):
      raise FnxError("the chat has an image, but this checkpoint's chat template leaves it out")
    return self._encode_wedged(text)

  @checked
  def id_of(self, token: str) -> int | None:
    """None unless the vocabulary has exactly this token."""
    return self._backend.token_to_id(token.encode(errors="replace").decode())

  @checked
  def decode(self, tokens: Sequence[int]) -> str:
    """Leaves special tokens out."""
    return self._backend.decode(_ids(tokens))

  @checked
  def token_bytes(self, token: int) -> bytes:
    """One token's own, special or not. They may be a part of a character."""
    (token,) = _ids([token])
    if token not in self._added and isinstance(
      self._backend.decoder, tokenizers.decoders.ByteLevel
    ):
      spelling = self._backend.id_to_token(token) or ""
      if set(spelling) <= _byte_values().keys():
        return bytes(map(_byte_values().__getitem__, spelling))
    return self._backend.decode([token], skip_special_tokens=False).encode()

  def streaming_decoder(self) -> Callable[[Sequence[int]], str]:
    """A function from further tokens to further text. It holds back a partial character."""
    stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
    return lambda tokens: "".join(stream.step(self._backend, token) or "" for token in _ids(tokens))

  @functools.cached_property
  def _without_special(self) -> tokenizers.Tokenizer:
    backend = parse_tokenizer(self._files["tokenizer.json"])
    backend.encode_special_tokens = True
    return backend

  @functools.cached_property
  def _without_added(self) -> tokenizers.Tokenizer:
    bare = tokenizers.Tokenizer(self._backend.model)
    for step in ("normalizer", "pre_tokenizer"):
      if (own := getattr(self._backend, step)) is not None:
        setattr(bare, step, own)
    return bare

  @functools.cached_property
  def _controls(self) -> dict[int, str]:
    """Some vocabularies add runs of spaces too, which are no more than text."""
    return {id_: x.content for id_, x in self._added.items() if x.content[1:].strip()}

  @functools.cached_property
  def _inside_a_control(self) -> re.Pattern[str]:
    """Matches the first character of one."""
    return re.compile("(?=" + ("|".join(map(re.escape, self._controls.values())) or "(?!)") + ").")

  def _wedged(self, value: Any, is_part: bool = False) -> Any:
    """A template joins a message's parts, so a token must not begin in one and end in the next."""
    if isinstance(value, dict):
      return {self._wedged(key): self._wedged(x, key == "text") for key, x in value.items()}
    if isinstance(value, list):
      return [self._wedged(item, True) for item in value]
    if not isinstance(value, str):
      return value
    beginnings = (x[:end] for x in self._controls.values() for end in range(1, len(x)))
    ends_inside = is_part and value.endswith(tuple(beginnings))
    return self._inside_a_control.sub(rf"\g<0>{_WEDGE}", value) + _WEDGE * ends_inside

  def _encode_wedged(self, text: str) -> list[int]:
    """Between the template's own tokens, a stretch that holds a wedge is encoded as mere text."""
    whole = _encode(self._backend, text)
    if _WEDGE not in text:
      return whole.ids
    ids: list[int] = []
    stretch: list[int] = []
    start = 0
    for id_, (begin, end) in [*zip(whole.ids, whole.offsets, strict=True), (None, (len(text), 0))]:
      if id_ is not None and id_ not in self._controls:
        stretch.append(id_)
        continue
      if _WEDGE in text[start:begin]:
        stretch = _encode(self._without_added, text[start:begin].replace(_WEDGE, "")).ids
      ids += stretch if id_ is None else [*stretch, id_]
      stretch = []
      start = end
    return ids


def parse_tokenizer(data: bytes, name: str = "tokenizer.json") -> tokenizers.Tokenizer:
  try:
    backend = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
  except Exception as error:  # the library raises bare exceptions
    raise FnxError(f"{name} is damaged: {one_line(error)}") from error
  # Fine-tuning scripts leave these in the file, and they would alter a prompt without a word.
  backend.no_truncation()
  backend.no_padding()
  return backend


@functools.cache
def _byte_values() -> dict[str, int]:
  """A byte-level vocabulary spells printable bytes as they are, and the rest from U+0100 on."""
  alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
  printable = [ord(letter) for letter in alphabet if ord(letter) < 256]
  others = sorted(set(range(256)).difference(printable))
  return dict(zip(alphabet, printable + others, strict=True))


def _ids(tokens: Sequence[int]) -> list[int]:
  ids = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
  for token in ids:
    if type(token) is not int or not 0 <= token < 2**32:
      check_integer("a token id", token, 0, 2**32 - 1)
  return ids


def _encode(backend: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
  if invalid := re.search("[\ud800-\udfff]", text):
    raise FnxError(f"the prompt is not valid UTF-8 at character {invalid.start()}")
  return backend.encode_batch([text], add_special_tokens=False)[0]  # a batch releases the GIL
