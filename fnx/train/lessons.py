"""The texts that `--only=rows` teaches, each of which stands by itself."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fnx.config import Config
from fnx.errors import FnxError, check_integer
from fnx.storage.paths import read_text, user_path
from fnx.text.tokenizer import Tokenizer
from fnx.train import corpus
from fnx.train.recipe import Recipe
from fnx.validation.arguments import as_array
from fnx.validation.json_files import parse_json, parse_object

LEAD = 8  # tokens of other text that may come before a lesson
_BEGINS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"(prompt|answer|text)"')  # a pipe has no suffix


class Lessons(NamedTuple):
  tokens: np.ndarray  # [N, T + 1], padded at the end
  is_taught: np.ndarray  # [N, T], of all but the first token

  def some(self, chosen: Any) -> "Lessons":
    return Lessons(self.tokens[chosen], self.is_taught[chosen])

  def width_for(self, window: int) -> int:
    """The tokens in each row of a step."""
    return max(window, LEAD + self.is_taught.shape[1])

  def padded(self, width: int) -> "Lessons":
    return Lessons(*(np.pad(x, [(0, 0), (0, width - self.is_taught.shape[1])]) for x in self))

  def half_led_in(self, leads: np.ndarray, step: int) -> "Lessons":
    """Every second one follows its lead, or it would be learnt only for a text's start."""
    is_led = (np.arange(len(leads))[:, None] + step) % 2 == 0
    tokens, is_taught = (np.where(is_led, np.roll(x, LEAD, axis=1), x) for x in self)
    tokens[:, :LEAD] = np.where(is_led, leads, tokens[:, :LEAD])
    return Lessons(tokens, is_taught)

  @property
  def lengths(self) -> np.ndarray:
    """[N], of the tokens that the model runs."""
    return self.is_taught.shape[1] - self.is_taught[:, ::-1].argmax(1)


def read(
  data: Any, config: Config, files: Mapping[str, bytes], recipe: Recipe, skip: Path
) -> Lessons:
  """`data` is a file or a folder, or a list of texts, of dicts like JSON's lines, or of ids."""
  tokenizer = Tokenizer(files) if "tokenizer.json" in files else None
  pairs = []
  for place, item in _items(data, recipe, skip):
    try:
      pairs.append(_encoded(item, config, tokenizer))
    except FnxError as error:
      raise FnxError(f"{place}: {error}") from error
  if not pairs:
    raise FnxError("there is no text to teach")
  tokens = np.zeros((len(pairs), max(len(ids) for ids, _ in pairs)), np.int32)
  is_taught = np.zeros(tokens.shape, bool)
  for row, (ids, start) in enumerate(pairs):
    tokens[row, : len(ids)] = ids
    is_taught[row, start : len(ids)] = True
  return Lessons(tokens, is_taught[:, 1:])


def _items(data: Any, recipe: Recipe, skip: Path) -> Iterator[tuple[str, Any]]:
  if not isinstance(data, str | os.PathLike):
    is_one_row = len(data) and isinstance(data[0], int | np.integer)
    yield from ((f"text {i}", item) for i, item in enumerate([data] if is_one_row else data, 1))
    return
  for path in corpus.list_files(user_path(data), recipe, skip):
    text = read_text(str(path))
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _BEGINS_AS_JSON.match(text)
    if is_json and text.lstrip().startswith("["):
      items = parse_json(text, path)
      yield from ((f"{path}, item {i}", item) for i, item in enumerate(items, 1))
      continue
    for number, line in enumerate(text.split("\n"), 1):
      if line.strip():
        place = f"{path}, line {number}"
        yield place, parse_object(line, place) if is_json else line


def _encoded(item: Any, config: Config, tokenizer: Tokenizer | None) -> tuple[np.ndarray, int]:
  """Its ids, and the index of the first that is taught."""
  if isinstance(item, Mapping) and item.keys() == {"text"}:
    item = item["text"]
  if not isinstance(item, Mapping):
    tokens = _ids(item, tokenizer)
    start = 1
  elif item.keys() == {"prompt", "answer"}:
    prompt, answer = (_ids(item[name], tokenizer) for name in ("prompt", "answer"))
    if not (len(prompt) and len(answer)):
      raise FnxError("neither the prompt nor the answer may be empty")
    tokens = np.concatenate([prompt, answer])
    start = len(prompt)
  else:
    raise FnxError(f"it must have a prompt and an answer, or a text, and has {sorted(item)}")
  check_integer("its number of tokens", len(tokens), 2, config.context_limit - LEAD)
  if tokens.dtype.kind not in "iu" or ((tokens < 0) | (tokens >= config.vocab_size)).any():
    raise FnxError(f"token ids must be integers from 0 to {config.vocab_size - 1}")
  return tokens, start


def _ids(given: Any, tokenizer: Tokenizer | None) -> np.ndarray:
  is_chat = isinstance(given, list) and any(isinstance(item, Mapping) for item in given)
  if not (is_chat or isinstance(given, str)):
    if (ids := as_array("a text", given)).ndim != 1:
      raise FnxError("a text must be a string, a chat's messages or token ids")
    return ids
  if not tokenizer:
    raise FnxError("this checkpoint has no tokenizer.json, so texts must be token ids")
  return np.array(tokenizer.encode_chat(given) if is_chat else tokenizer.encode_literal(given), int)
