"""The files that would lie beside the published checkpoint, rebuilt from GGUF's metadata."""

import functools
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import gguf
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from fnx.config import Config
from fnx.errors import FnxError, one_line
from fnx.weights.formats.gguf.metadata import Metadata

_TOKENIZER = "tokenizer.json"
SAMPLING_KEYS = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
# Each has an effect only through another key.
_SAMPLING_DETAILS = ("mirostat_tau", "mirostat_eta", "xtc_threshold")
_UNUSED = int(gguf.TokenType.UNUSED)
_CONTROL = int(gguf.TokenType.CONTROL)
_ADDED = (_CONTROL, int(gguf.TokenType.USER_DEFINED))
_AS_SPELT = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
# How the published tokenizer.json cuts text, by the name that GGUF has for it.
_LETTERS = {"qwen35": r"\p{L}\p{M}", "qwen2": r"\p{L}"}
SPLITTERS = *_LETTERS, "gpt-2"  # the last is that of a model that fnx has trained
_SPLIT = (
  r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|\p{N}| ?[^\sLETTER\p{N}]+[\r\n]*"
  r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class SmallFiles(Mapping[str, bytes]):
  """By name. The tokenizer takes half a second to write, so that waits until it is asked for."""

  def __init__(self, metadata: Metadata, config: Config) -> None:
    self._metadata = metadata
    self._texts = {"generation_config.json": json.dumps(_generation_config(metadata, config))}
    if "tokenizer.chat_template" in metadata:
      self._texts["chat_template.jinja"] = str(metadata["tokenizer.chat_template"])
    self._names = list(self._texts)
    kind = metadata.get("tokenizer.ggml.model", "none"), str(metadata.get("tokenizer.ggml.pre"))
    if kind[0] == "gpt2" and kind[1] in SPLITTERS:
      self._names.append(_TOKENIZER)
    elif kind[0] != "none":
      logging.getLogger("fnx").warning("The tokenizer %s is unknown: prompts must be ids.", kind)

  def __getitem__(self, name: str) -> bytes:
    if name == _TOKENIZER and name in self:
      return self._tokenizer
    return self._texts[name].encode()

  def __contains__(self, name: object) -> bool:
    return name in self._names

  def __iter__(self) -> Iterator[str]:
    return iter(self._names)

  def __len__(self) -> int:
    return len(self._names)

  @functools.cached_property
  def _tokenizer(self) -> bytes:
    try:
      written = _tokenizer_json(self._metadata).encode()
    except (KeyError, TypeError, ValueError) as error:
      raise FnxError(f"the GGUF file's tokenizer is damaged: {one_line(error)}") from error
    self._metadata = {}  # its half a million strings are not needed again
    return written


def _generation_config(metadata: Metadata, config: Config) -> dict[str, Any]:
  """It holds every sampling key, so that the engine can warn of those that it does not apply."""
  ends = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
  if config.ple_layer_ids:  # without a table, the file does not give the config's id
    ends.append(config.eos_token_id)
  settings = {
    SAMPLING_KEYS.get(name, name): value
    for key, value in metadata.items()
    if (name := key.removeprefix("general.sampling.")) != key and name not in _SAMPLING_DETAILS
  }
  if settings.get("repetition_penalty", 1) == 1 or settings.get("penalty_last_n") == -1:
    settings.pop("penalty_last_n", None)  # -1 is the whole context, which is what fnx penalises
  return {"eos_token_id": sorted({end for end in ends if isinstance(end, int)}), **settings}


def without_vocabulary(splitter: str) -> Tokenizer:
  empty = Tokenizer(models.BPE())
  empty.decoder = decoders.ByteLevel()
  is_own = splitter in _LETTERS
  as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not is_own)
  empty.pre_tokenizer = as_bytes
  if is_own:
    split = pre_tokenizers.Split(Regex(_SPLIT.replace("LETTER", _LETTERS[splitter])), "isolated")
    empty.normalizer = normalizers.NFC()
    empty.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
  return empty


def _tokenizer_json(metadata: Metadata) -> str:
  """The library writes all but the vocabulary, which it would take a second to build and print."""
  tokens, types, merges, name = (
    metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "merges", "pre")
  )
  vocabulary = {}
  added = []
  for id_, (token, kind) in enumerate(zip(tokens, types, strict=True)):
    if kind != _UNUSED:
      vocabulary[token] = id_
    if kind in _ADDED:
      added.append({"id": id_, "content": token, "special": kind == _CONTROL, **_AS_SPELT})
  whole = json.loads(without_vocabulary(name).to_str())
  whole["added_tokens"] = added
  whole["model"].update(vocab=vocabulary, merges=merges)
  return json.dumps(whole, ensure_ascii=False, separators=(",", ":"))
