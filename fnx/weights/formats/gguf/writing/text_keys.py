"""The tokenizer, the chat template and the sampling settings as GGUF's metadata."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import gguf
import tokenizers

from fnx.config import Config
from fnx.errors import FnxError
from fnx.text.settings import chat_templates
from fnx.text.tokenizer import Tokenizer, parse_tokenizer
from fnx.weights.defaults import read_defaults
from fnx.weights.formats.gguf import small_files

_TOKENIZER = "tokenizer.json"
_ENDS = "eos", "eot", "eom"
# The known ways to cut text all differ on this, and so would most others.
_SAMPLE = (
  "  It's  WE'LL cafe\u0301 q\u0323\u0307x 12345 a_b(c).d\t\r\n\n \ufb01\u4e2d\u6587!?\n  end "
)
_OF_ANOTHER_BPE = (
  "dropout",
  "byte_fallback",
  "ignore_merges",
  "continuing_subword_prefix",
  "end_of_word_suffix",
)


def add_text_keys(
  writer: gguf.GGUFWriter, config: Config, files: Mapping[str, bytes], ignored: Collection[str]
) -> None:
  tokenizer = Tokenizer(files) if _TOKENIZER in files else None
  defaults = read_defaults(config, files, tokenizer)
  defaults.refuse_lacking(ignored, is_greedy=not defaults.sampling.get("temperature"))
  if tokenizer:
    _add_vocabulary(writer, config, parse_tokenizer(files[_TOKENIZER]))
  else:
    writer.add_tokenizer_model("none")
  _add_ends(writer, config, defaults.stop_tokens)
  _add_sampling(writer, defaults.sampling)
  if templates := chat_templates(files):
    named = [{"name": name, "template": text} for name, text in templates.items()]
    writer.add_chat_template(named if templates.keys() != {"default"} else templates["default"])


def _add_vocabulary(writer: gguf.GGUFWriter, config: Config, tokenizer: Any) -> None:
  stored = json.loads(tokenizer.to_str())
  model = stored["model"]
  splitters = [
    x for x in small_files.SPLITTERS if _cuts(small_files.without_vocabulary(x)) == _cuts(tokenizer)
  ]
  strips = any(
    x[key] for x in stored["added_tokens"] for key in ("lstrip", "rstrip", "single_word")
  )
  if not splitters or strips or model["type"] != "BPE" or any(map(model.get, _OF_ANOTHER_BPE)):
    raise FnxError(
      f"GGUF can name only byte-level BPE that cuts text as {' or '.join(small_files.SPLITTERS)}"
      f" does; without its {_TOKENIZER}, this model can be written to take token ids"
    )
  listed = {id_: (token, gguf.TokenType.NORMAL) for token, id_ in model["vocab"].items()}
  for added in stored["added_tokens"]:
    kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    listed[added["id"]] = added["content"], kind
  if max(listed) >= config.vocab_size:
    raise FnxError(f"{_TOKENIZER} has the id {max(listed)}, but the model only {config.vocab_size}")
  entries = [listed.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(config.vocab_size)]
  writer.add_tokenizer_model("gpt2")
  writer.add_tokenizer_pre(splitters[0])
  writer.add_token_list([token for token, _ in entries])
  writer.add_token_types([int(kind) for _, kind in entries])
  writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
  writer.add_bos_token_id(config.eos_token_id)
  writer.add_add_bos_token(False)


def _cuts(tokenizer: tokenizers.Tokenizer) -> list[str]:
  text = tokenizer.normalizer.normalize_str(_SAMPLE) if tokenizer.normalizer else _SAMPLE
  splitter = tokenizer.pre_tokenizer
  return [piece for piece, _ in splitter.pre_tokenize_str(text)] if splitter else [text]


def _add_ends(writer: gguf.GGUFWriter, config: Config, stops: list[int]) -> None:
  if config.ple_layer_ids and len(stops) > len(_ENDS):  # the table's own key holds that one
    stops = [token for token in stops if token != config.eos_token_id]
  if len(stops) > len(_ENDS):
    raise FnxError(f"GGUF has keys for {len(_ENDS)} stop tokens, but this model has {stops}")
  for name, token in zip(_ENDS, stops, strict=False):
    writer.add_uint32(f"tokenizer.ggml.{name}_token_id", token)


def _add_sampling(writer: gguf.GGUFWriter, sampling: Mapping[str, Any]) -> None:
  """llama.cpp passes over those that it does not know."""
  theirs = {own: key for key, own in small_files.SAMPLING_KEYS.items()}
  for name, value in sampling.items():
    if not isinstance(value, int | float):
      raise FnxError(f"GGUF has no key for this model's default {name}")
    add: Any = writer.add_int32 if isinstance(value, int) else writer.add_float32
    add(f"general.sampling.{theirs.get(name, name)}", value)
  if "repetition_penalty" in sampling:
    writer.add_int32("general.sampling.penalty_last_n", -1)
