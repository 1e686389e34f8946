"""The sampling settings and stop tokens that a checkpoint asks for."""

from typing import Any

from fnx.errors import parse_json_object
from fnx.weights import Checkpoint, Weights

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "presence_penalty")


def sampling_defaults(weights: Weights | Checkpoint) -> dict[str, Any]:
  """From `generation_config.json`. Without one, or with `do_sample` false, decoding is greedy."""
  stored = _json(weights, "generation_config.json")
  defaults = {name: stored[name] for name in _SETTINGS if stored.get(name) is not None}
  if stored.get("do_sample"):
    defaults.setdefault("temperature", 1.0)
  elif "do_sample" in stored:
    defaults["temperature"] = 0.0
  if defaults.get("top_k") == -1:  # vLLM's way to say off
    defaults["top_k"] = 0
  return defaults


def default_stop_tokens(weights: Weights | Checkpoint) -> list[int]:
  """From `generation_config.json`, or else from the config."""
  stops = _json(weights, "generation_config.json").get("eos_token_id")
  if stops is None:
    published = _json(weights, "config.json") or weights.config.to_dict()
    stops = published.get("text_config", published).get("eos_token_id")
  listed = [] if stops is None else stops if isinstance(stops, list) else [stops]
  # A cut-down model keeps its parent's file, whose ids it can never emit.
  return [id_ for id_ in listed if not (isinstance(id_, int) and id_ >= weights.config.vocab_size)]


def _json(weights: Weights | Checkpoint, name: str) -> dict[str, Any]:
  return parse_json_object(weights.files.get(name, b"{}"), name)
