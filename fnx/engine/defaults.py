"""The sampling settings and stop tokens that a checkpoint asks for."""

from typing import Any

from fnx.errors import check_integer, parse_json_object
from fnx.text.tokenizer import Tokenizer
from fnx.weights import Checkpoint, Weights

_GENERATION = "generation_config.json"
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "presence_penalty")
_STOP_KEYS = ("eos_token_id", "stop_token_ids")
_END_OF_TURN = "<|im_end|>"  # in the published chat template
# Keys that change no token, or that do so only together with one that is warned of.
_INERT = (
  "do_sample",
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
)
_INERT_PREFIXES = ("_", "output_", "return_", "assistant_", "num_assistant_", "target_")
# These are off at this value, and all others when they are 0, false or empty.
_OFF = {
  "repetition_penalty": 1,
  "encoder_repetition_penalty": 1,
  "typical_p": 1,
  "guidance_scale": 1,
  "num_beams": 1,
  "num_beam_groups": 1,
  "num_return_sequences": 1,
  "max_length": 20,  # transformers' default, which older releases write out
}


def sampling_defaults(weights: Weights | Checkpoint) -> dict[str, Any]:
  """Without generation settings, or with `do_sample` false, decoding is greedy."""
  stored = _generation_settings(weights)
  defaults = {name: stored[name] for name in _SETTINGS if stored.get(name) is not None}
  if stored.get("do_sample"):
    defaults.setdefault("temperature", 1.0)
  elif "do_sample" in stored:
    defaults["temperature"] = 0.0
  if defaults.get("top_k") == -1:  # vLLM's way to say off
    defaults["top_k"] = 0
  return defaults


def unapplied_settings(weights: Weights | Checkpoint) -> list[str]:
  """The generation settings that would change the tokens in another engine, and do not here."""
  return [
    f"{name} = {value!r}"
    for name, value in _generation_settings(weights).items()
    if name not in (*_SETTINGS, *_STOP_KEYS, *_INERT) and not name.startswith(_INERT_PREFIXES)
    if value and value != _OFF.get(name)
  ]


def default_stop_tokens(
  weights: Weights | Checkpoint, tokenizer: Tokenizer | None = None
) -> list[int]:
  """From every file that names one. Engines read different ones, so packs fill in only some."""
  published = _json(weights, "config.json")
  stops: list[Any] = []
  for place in (_generation_settings(weights), published, published.get("text_config", {})):
    for ids in map(place.get, _STOP_KEYS):
      stops += [] if ids is None else ids if isinstance(ids, list) else [ids]
  if not stops and not published:
    stops = [weights.config.eos_token_id]
  if "tokenizer.json" in weights.files:
    stops += _ends_of_turn(weights, tokenizer or Tokenizer(weights.files))
  for id_ in stops:
    check_integer("a stop token", id_, 0)
  # A cut-down model keeps its parent's files, whose ids it can never emit.
  return [id_ for id_ in dict.fromkeys(stops) if id_ < weights.config.vocab_size]


def _ends_of_turn(weights: Weights | Checkpoint, tokenizer: Tokenizer) -> list[int]:
  spellings: list[Any] = [_END_OF_TURN]
  for name in ("tokenizer_config.json", "special_tokens_map.json"):
    for token in map(_json(weights, name).get, ("eos_token", "eot_token")):
      spellings.append(token.get("content") if isinstance(token, dict) else token)
  ids = (tokenizer.id_of(spelling) for spelling in spellings if isinstance(spelling, str))
  return [id_ for id_ in ids if id_ is not None]


def _generation_settings(weights: Weights | Checkpoint) -> dict[str, Any]:
  """Without a file of their own, transformers and mlx-vlm look for them in the config."""
  if _GENERATION in weights.files:
    return _json(weights, _GENERATION)
  published = _json(weights, "config.json")
  known = ("do_sample", *_SETTINGS, *_OFF, "no_repeat_ngram_size", "frequency_penalty")
  nested = published.get("generation_config")
  loose = {name: published[name] for name in known if name in published}
  return loose | (nested if isinstance(nested, dict) else {})


def _json(weights: Weights | Checkpoint, name: str) -> dict[str, Any]:
  return parse_json_object(weights.files.get(name, b"{}"), name)
