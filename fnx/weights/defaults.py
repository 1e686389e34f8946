"""The sampling settings and stop tokens that a checkpoint asks for."""

import dataclasses
import reprlib
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import pydantic

from fnx.config import Config
from fnx.text.settings import named_tokens
from fnx.text.tokenizer import Tokenizer
from fnx.validation.json_files import Fields, Flag, TokenId, parse_object, read_json, typed
from fnx.weights.formats import unapplied

_GENERATION = "generation_config.json"
_CONFIG = "config.json"
_SETTINGS = (
  "temperature",
  "top_k",
  "top_p",
  "min_p",
  "presence_penalty",
  "repetition_penalty",
  "frequency_penalty",
  "thinking_budget",
)
_END_OF_TURN = "<|im_end|>"  # in the published chat template
# Keys that change no token, or that do so only together with one that is refused.
_INERT = (
  "bos_token_id",
  "pad_token_id",
  "transformers_version",
  "trust_remote_code",
  "chat_format",
  "use_cache",
  "cache_implementation",
  "cache_config",
  "compile_config",
  "disable_compile",
  "length_penalty",
  "early_stopping",
  "remove_invalid_values",
  "renormalize_logits",
  # A request always has its own length, and is one sequence.
  "max_length",
  "max_new_tokens",
  "max_tokens",
  "num_return_sequences",
)
_INERT_PREFIXES = ("_", "output_", "return_", "assistant_", "num_assistant_", "target_")
# These are off at this value, and all others when they are 0, false or empty.
_OFF = {
  "encoder_repetition_penalty": 1,
  "typical_p": 1,
  "guidance_scale": 1,
  "num_beams": 1,
  "num_beam_groups": 1,
}
_ONLY_WHEN_SAMPLING = "typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"


class _Stops(Fields):
  eos_token_id: TokenId | list[TokenId] | None = None
  stop_token_ids: TokenId | list[TokenId] | None = None


class _Generation(_Stops):
  """The ranges are checked once a request has had its say."""

  do_sample: Flag | None = None
  temperature: float | None = None
  top_k: int | None = None
  top_p: float | None = None
  min_p: float | None = None
  presence_penalty: float | None = None
  repetition_penalty: float | None = None
  frequency_penalty: float | None = None
  thinking_budget: int | None = None
  stop_strings: str | list[str] | None = None
  logit_bias: dict[Annotated[TokenId, pydantic.Strict(False)], float] | None = None
  sequence_bias: list[Annotated[tuple[list[TokenId], float], pydantic.Strict(False)]] | None = None


class _Published(_Stops):
  text_config: _Stops = _Stops()
  generation_config: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Defaults:
  sampling: dict[str, Any]  # keywords of `Batch.submit`
  stop_tokens: list[int]
  lacking: unapplied.Unapplied  # settings that would change the tokens in another engine

  def refuse_lacking(self, ignored: Collection[str], is_greedy: bool) -> None:
    unapplied.refuse(self.lacking, [*ignored, *(_ONLY_WHEN_SAMPLING if is_greedy else ())])


def read_defaults(
  config: Config, files: Mapping[str, bytes], tokenizer: Tokenizer | None
) -> Defaults:
  stored, name = _generation_settings(files)
  generation = typed(_Generation, stored, name)
  lacking = _unapplied(stored)
  if any(len(ids) != 1 for ids, _ in generation.sequence_bias or ()):
    lacking["sequence_bias"] = "sequence_bias for sequences of several tokens"
  stops = _stop_tokens(config, files, generation, tokenizer)
  return Defaults(
    _sampling(generation), stops, {key: f"{x} in {name}" for key, x in lacking.items()}
  )


def _generation_settings(files: Mapping[str, bytes]) -> tuple[dict[str, Any], str]:
  """Without a file of their own, transformers and mlx-vlm look for them in the config."""
  if _GENERATION in files:
    return parse_object(files[_GENERATION], _GENERATION), _GENERATION
  published = parse_object(files.get(_CONFIG, b"{}"), _CONFIG)
  known = ("do_sample", *_SETTINGS, *_OFF, "no_repeat_ngram_size")
  loose = {name: published[name] for name in known if name in published}
  return loose | (typed(_Published, published, _CONFIG).generation_config or {}), _CONFIG


def _sampling(generation: _Generation) -> dict[str, Any]:
  """Without generation settings, or with `do_sample` false, decoding is greedy."""
  defaults = generation.model_dump(include=set(_SETTINGS), exclude_none=True)
  if generation.do_sample:
    defaults.setdefault("temperature", 1.0)
  elif "do_sample" in generation.model_fields_set:
    defaults["temperature"] = 0.0
  if defaults.get("top_k") == -1:  # vLLM's way to say off
    defaults["top_k"] = 0
  if generation.stop_strings:
    defaults["stop"] = generation.stop_strings
  single = {ids[0]: bias for ids, bias in generation.sequence_bias or () if len(ids) == 1}
  if biases := single | (generation.logit_bias or {}):
    defaults["logit_bias"] = biases
  return defaults


def _unapplied(stored: Mapping[str, Any]) -> unapplied.Unapplied:
  return {
    name: f"{name} = {reprlib.repr(value)}"
    for name, value in stored.items()
    if name not in (*_Generation.model_fields, *_INERT) and not name.startswith(_INERT_PREFIXES)
    if value and value != _OFF.get(name)
  }


def _stop_tokens(
  config: Config, files: Mapping[str, bytes], generation: _Generation, tokenizer: Tokenizer | None
) -> list[int]:
  """From every file that names one. Engines read different ones, so packs fill in only some."""
  published = read_json(_Published, files.get(_CONFIG, b"{}"), _CONFIG)
  stops: list[int] = []
  for place in (generation, published, published.text_config):
    for ids in (place.eos_token_id, place.stop_token_ids):
      stops += [] if ids is None else ids if isinstance(ids, list) else [ids]
  if not stops and _CONFIG not in files:
    stops = [config.eos_token_id]
  if tokenizer:
    spellings = [_END_OF_TURN]
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
      named = named_tokens(files, name)
      spellings += [named[key] for key in ("eos_token", "eot_token") if key in named]
    stops += [id_ for id_ in map(tokenizer.id_of, spellings) if id_ is not None]
  # A cut-down model keeps its parent's files, whose ids it can never emit.
  return [id_ for id_ in dict.fromkeys(stops) if id_ < config.vocab_size]
