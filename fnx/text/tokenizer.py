"""Text to token ids and back, with the checkpoint's `tokenizer.json` as shipped."""

import functools
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import tokenizers

from fnx.errors import FnxError, check_integer, one_line
from fnx.text.chat import render_chat
from fnx.validation.arguments import checked


class Tokenizer:
  @checked
  def __init__(self, files: Mapping[str, bytes]) -> None:
    if "tokenizer.json" not in files:
      raise FnxError("there is no tokenizer.json among these files")
    self._files = files
    self._backend = parse_tokenizer(self._files["tokenizer.json"])

  @checked
  def encode(self, text: str) -> list[int]:
    """A plain prompt is the model's whole input, so it may spell out special tokens."""
    return _encode(self._backend, text)

  @checked
  def encode_literal(self, text: str) -> list[int]:
    """For a corpus: a special token that is spelt out stays text."""
    return _encode(self._literal, text)

  @checked
  def encode_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
    """Applies the chat template, passing it `options` such as `enable_thinking`.

    Only the template writes special tokens. One that is spelt out in a message stays text.
    """
    added = self._backend.get_added_tokens_decoder()
    special_ids = {token.content: id_ for id_, token in added.items() if token.special}
    longest_first = sorted(special_ids, key=len, reverse=True)
    special = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")
    wedge = uuid.uuid4().hex

    def disguise(value: Any) -> Any:
      if not isinstance(value, str):
        return value
      return special.sub(lambda found: found[0][0] + wedge + found[0][1:], value)

    ids = []
    for piece in special.split(render_chat(self._files, jax.tree.map(disguise, messages), options)):
      if piece in special_ids:
        ids.append(special_ids[piece])
      else:
        ids += _encode(self._literal, piece.replace(wedge, ""))
    return ids

  @checked
  def id_of(self, token: str) -> int | None:
    """None unless the vocabulary has exactly this token."""
    return self._backend.token_to_id(token.encode(errors="replace").decode())

  @checked
  def decode(self, tokens: Sequence[int]) -> str:
    """Leaves special tokens out."""
    return self._backend.decode(_ids(tokens))

  def streaming_decoder(self) -> Callable[[Sequence[int]], str]:
    """A function from further tokens to further text. It holds back a partial character."""
    stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
    return lambda tokens: "".join(stream.step(self._backend, token) or "" for token in _ids(tokens))

  @functools.cached_property
  def _literal(self) -> tokenizers.Tokenizer:
    backend = parse_tokenizer(self._files["tokenizer.json"])
    backend.encode_special_tokens = True
    return backend


def parse_tokenizer(data: bytes, name: str = "tokenizer.json") -> tokenizers.Tokenizer:
  try:
    backend = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
  except Exception as error:  # the library raises bare exceptions
    raise FnxError(f"{name} is damaged: {one_line(error)}") from error
  # Fine-tuning scripts leave these in the file, and they would alter a prompt without a word.
  backend.no_truncation()
  backend.no_padding()
  return backend


def _ids(tokens: Sequence[int]) -> list[int]:
  ids = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
  for token in ids:
    if type(token) is not int or not 0 <= token < 2**32:
      check_integer("a token id", token, 0, 2**32 - 1)
  return ids


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
  if invalid := re.search("[\ud800-\udfff]", text):
    raise FnxError(f"the prompt is not valid UTF-8 at character {invalid.start()}")
  return backend.encode(text, add_special_tokens=False).ids
