"""Text to token ids and back, with the checkpoint's `tokenizer.json` as shipped."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tokenizers

from fnx.errors import FnxError, check_integer, one_line
from fnx.text import media
from fnx.text.chat import ChatTemplate
from fnx.text.messages import ROLES, checked_messages, plain
from fnx.text.wedges import WEDGE, Wedges, map_strings
from fnx.validation.arguments import checked

# Text is refused unread past this many characters for each token of the limit. Prose has about 4,
# but a template may leave out earlier thinking.
_MOST_CHARACTERS_A_TOKEN = 32
_ALWAYS_READ = 2**20
_PIECE = 2**15  # characters that are counted at once
_TOKENS_A_CUT = 8  # more than cutting a text adds to it
_NO_TEXT = "\ud800"  # a text that holds it is refused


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
    return self.encode_chat_within(None, messages, options)

  def encode_within(self, limit: int, text: str) -> list[int]:
    """Refuses a text that is far past `limit` tokens, for no more than the cost of that many."""
    _check_characters(len(text), limit)
    self._check_tokens(text, limit)
    return self.encode(text)

  def encode_chat_within(
    self, limit: int | None, messages: Sequence[Any], options: Mapping[str, Any]
  ) -> list[int]:
    options = dict(options)
    source = options.pop("chat_template", None)
    is_guarded = options.pop("sanitize_control_tokens", True) in (True, None)
    messages, pictures = media.without_pictures(messages)
    try:
      options = plain(options)
      template = ChatTemplate(self._files, options | {"chat_template": source})
      turns = checked_messages(messages, template.words)
      if limit:
        _check_characters(_characters([turns, options]), limit)
      text = self._guarded(template, turns) if is_guarded else template.render(turns)
    except RecursionError as error:
      raise FnxError("the chat is nested too deeply") from error
    if limit:
      self._check_tokens(text, limit)
    template.refuse_what_it_drops(turns, bool(pictures))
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
  def _wedges(self) -> Wedges:
    return Wedges(self._controls.values())

  def _guarded(self, template: ChatTemplate, turns: list[dict[str, Any]]) -> str:
    """Wedges at the edges could sway a template, so they are used only where they are needed."""
    wedges = self._wedges
    doubtful = set()

    def note(text: str) -> str:
      if text not in template.words and text not in ROLES and wedges.at_the_edges(text) != text:
        doubtful.add(text)
      return wedges.inside(text)

    def everywhere(text: str) -> str:
      return wedges.inside(wedges.at_the_edges(text) if text in doubtful else text)

    text = template.render(turns, functools.partial(map_strings, note))
    if not doubtful:
      return text
    safe = template.render(turns, functools.partial(map_strings, everywhere))
    return safe if wedges.count(safe) < wedges.count(text) else text

  def _check_tokens(self, text: str, limit: int) -> None:
    if len(text) <= max(limit, _PIECE):
      return
    count = text.count(WEDGE)  # each parts a token in two at least
    text = text.replace(WEDGE, "")
    for start in range(0, len(text), _PIECE):
      if count > limit:
        raise FnxError(f"the prompt has over {count} tokens, past the context limit of {limit}")
      count += len(_encode(self._backend, text[start : start + _PIECE], start)) - _TOKENS_A_CUT

  def _encode_wedged(self, text: str) -> list[int]:
    """Between the template's own tokens, a stretch that holds a wedge is encoded as mere text."""
    pieces = text.split(WEDGE)
    whole = _encode(self._backend, "0".join(pieces))  # one character is as good a wedge here
    if len(pieces) == 1:
      return whole.ids
    text = _NO_TEXT.join(pieces)
    ids: list[int] = []
    stretch: list[int] = []
    start = 0
    for id_, (begin, end) in [*zip(whole.ids, whole.offsets, strict=True), (None, (len(text), 0))]:
      if id_ is not None and id_ not in self._controls:
        stretch.append(id_)
        continue
      if _NO_TEXT in text[start:begin]:
        stretch = _encode(self._without_added, text[start:begin].replace(_NO_TEXT, "")).ids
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


def _characters(value: Any) -> int:
  if isinstance(value, dict):
    value = [*value, *value.values()]
  if isinstance(value, list):
    return sum(map(_characters, value))
  return len(value) if isinstance(value, str) else 0


def _check_characters(count: int, limit: int) -> None:
  if count > max(_MOST_CHARACTERS_A_TOKEN * limit, _ALWAYS_READ):
    raise FnxError(f"the prompt has {count} characters, far past the context limit of {limit}")


def _encode(backend: tokenizers.Tokenizer, text: str, start: int = 0) -> tokenizers.Encoding:
  if invalid := re.search("[\ud800-\udfff]", text):
    raise FnxError(f"the prompt is not valid UTF-8 at character {start + invalid.start()}")
  return backend.encode_batch([text], add_special_tokens=False)[0]  # a batch releases the GIL
