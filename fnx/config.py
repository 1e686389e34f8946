"""The model's shape, under the names of the published `config.json`."""

import dataclasses
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Annotated, Any, Self

import pydantic

from fnx.errors import FnxError, check_choice, check_integer, check_number
from fnx.system import decimals
from fnx.validation.arguments import checked, checked_fields
from fnx.validation.json_files import Fields, Flag, Size, typed

__all__ = ["Config", "Rope"]

LINEAR = "linear_attention"
SPARSE = "full_attention"
_SPARSE_ALIASES = ("indexed_attention", "qwen_sparse_attention")
# Keys that change the maths in ways that fnx lacks, with the one value that each may hold.
_FIXED = {"hidden_act": "silu", "attention_bias": False, "indexer_kv_heads": 1}
_MAY_BE_ZERO = ("eos_token_id", "seed", "mtp_num_hidden_layers")
# Far past any real model. Work on these is done in Python, so an absurd one would hang.
_MOST_LAYERS = 1024
_LARGEST_SIZE = 2**20
_MOST_HASH_HEADS = 2**12  # of all PLE layers together
_LARGEST = {
  "vocab_size": 2**24,
  "eos_token_id": 2**24,
  "max_position_embeddings": 2**31 - 1,
  "indexer_budget": 2**24,
  "ngram_vocab_size_base": 2**34,
  "heads_per_ngram": 256,
  "ngram_size": 32,
  "num_experts": 2**16,
  "split_ngram_parts": 2**16,
  "linear_num_value_heads": 2**16,
  "hc_count": 256,
  "indexer_n_heads": 256,
  "linear_conv_kernel_dim": 256,
  "ple_conv_kernel_size": 256,
  "indexer_compress_ratio": 2**12,
  "seed": 2**64,
  "make_ngram_vocab_size_divisible_by": 2**40,
}
_LARGEST_STRETCH = 2**12
_LARGEST_FLOAT = 1e30
_FROM_THE_TENSORS = ("mtp_num_hidden_layers", "mtp_num_experts")
_PLAIN_ROPE_KEYS = ("rope_type", "rope_theta", "partial_rotary_factor", "mrope_section")
_INERT_ROPE_KEYS = ("mrope_", "original_max_position_embeddings", "finetuned")


class _Level(Fields):
  """What is read of the top of a config or of its `text_config`, before a `Config` can check it."""

  tie_word_embeddings: Flag | None = None
  eos_token_id: int | list[int] | None = None
  layer_types: Annotated[Sequence[str], pydantic.Field(max_length=_MOST_LAYERS)] | None = None
  ple_layer_ids: Annotated[Sequence[int], pydantic.Field(max_length=_MOST_LAYERS)] | None = None
  max_position_embeddings: Size | None = None
  rope_parameters: dict[str, Any] | None = None
  rope_scaling: dict[str, Any] | None = None
  text_config: dict[str, Any] = {}


class _VllmYarn(Fields):
  apply_yarn_scaling: Flag = True
  attn_factor: Annotated[float, pydantic.Field(ge=0, le=_LARGEST_FLOAT)] = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope:
  """`rope_parameters`. The fields from `factor` on matter only under YaRN."""

  rope_type: str = "default"
  rope_theta: float = 10_000.0
  partial_rotary_factor: float = 1.0
  mrope_section: tuple[int, ...] = (11, 11, 10)  # pairs that turn with time, height and width
  factor: float = 1.0
  original_max_position_embeddings: int = 262_144
  beta_fast: float = 32.0
  beta_slow: float = 1.0
  truncate: bool = True
  attention_factor: float | None = None
  mscale: float | None = None
  mscale_all_dim: float | None = None

  def __post_init__(self) -> None:
    check_choice("rope_type", self.rope_type, ("default", "yarn"))
    check_choice("truncate", self.truncate, (True, False))
    check_number("rope_theta", self.rope_theta, 2, _LARGEST_FLOAT)
    check_number("partial_rotary_factor", self.partial_rotary_factor, 0, 1)
    check_number("the RoPE factor", self.factor, 1, _LARGEST_STRETCH)
    if not isinstance(self.mrope_section, list | tuple) or len(self.mrope_section) < 3:
      raise FnxError(f"mrope_section must list three counts, not {self.mrope_section!r:.80}")
    object.__setattr__(self, "mrope_section", tuple(self.mrope_section[:3]))
    for count in self.mrope_section:
      check_integer("an entry of mrope_section", count, 0, _LARGEST_SIZE)
    trained = self.original_max_position_embeddings
    check_integer("original_max_position_embeddings", trained, 1, 2**31 - 1)
    for name in ("beta_fast", "beta_slow"):
      check_number(name, getattr(self, name), 1e-9, _LARGEST_FLOAT)
    for name in ("attention_factor", "mscale", "mscale_all_dim"):
      if (value := getattr(self, name)) is not None:
        check_number(name, value, 0, _LARGEST_FLOAT)


@checked_fields
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
  """The language model's sizes and settings.

  The text model. A field has a default only where transformers has the same one.
  """

  vocab_size: int
  hidden_size: int
  layer_types: tuple[str, ...]
  eos_token_id: int
  max_position_embeddings: int = 32_768
  rms_norm_eps: float = 1e-6
  tie_word_embeddings: bool = False

  hc_count: int = 4
  hc_lowrank: int = 320

  linear_num_key_heads: int = 16
  linear_num_value_heads: int = 32
  linear_key_head_dim: int = 128
  linear_value_head_dim: int = 128
  linear_conv_kernel_dim: int = 4
  output_gate_type: str = "silu"

  num_attention_heads: int = 16
  num_key_value_heads: int = 2
  head_dim: int = 256
  rope_parameters: Rope = Rope()
  indexer_n_heads: int
  indexer_head_dim: int
  indexer_budget: int
  indexer_compress_ratio: int

  num_experts: int = 512
  num_experts_per_tok: int = 10
  moe_intermediate_size: int = 512
  shared_expert_intermediate_size: int = 512
  norm_topk_prob: bool = True

  ple_layer_ids: tuple[int, ...] = ()  # counted from 1
  ple_embed_dim: int
  ple_conv_kernel_size: int = 4
  ngram_size: int = 3
  heads_per_ngram: int = 8
  ngram_vocab_size_base: int = 20_000_000
  make_ngram_vocab_size_divisible_by: int = 128
  split_ngram_parts: int = 512
  seed: int = 1234

  mtp_num_hidden_layers: int = 0
  mtp_num_experts: int | None = None  # fnx's own key: a head may be whole beside a pruned trunk
  mtp_hidden_norm: str = "joint"  # fnx's own key: engines disagree on this norm

  def __post_init__(self) -> None:
    for field in dataclasses.fields(self):
      value = getattr(self, field.name)
      if field.type is int:
        check_integer(
          field.name,
          value,
          0 if field.name in _MAY_BE_ZERO else 1,
          _LARGEST.get(field.name, _LARGEST_SIZE),
        )
      elif field.type is bool:
        check_choice(field.name, value, (True, False))
    check_integer("the number of layers", len(self.layer_types), 1, _MOST_LAYERS)
    for kind in self.layer_types:
      check_choice("a layer type", kind, (LINEAR, SPARSE))
    for layer in self.ple_layer_ids:
      check_integer("an entry of ple_layer_ids", layer, 1, len(self.layer_types))
    check_number("rms_norm_eps", self.rms_norm_eps, 0, _LARGEST_FLOAT)
    check_integer("eos_token_id", self.eos_token_id, 0, self.vocab_size - 1)
    check_integer("num_experts_per_tok", self.num_experts_per_tok, 1, self.num_experts)
    if self.mtp_num_experts is not None:
      least = self.num_experts_per_tok
      check_integer(
        "the draft head's experts", self.mtp_num_experts, least, _LARGEST["num_experts"]
      )
    check_choice("output_gate_type", self.output_gate_type, ("sigmoid", "silu"))
    check_choice("mtp_num_hidden_layers", self.mtp_num_hidden_layers, (0, 1))
    check_choice("mtp_hidden_norm", self.mtp_hidden_norm, ("joint", "stream"))
    self._check_multiple("linear_num_value_heads", "linear_num_key_heads")
    self._check_multiple("num_attention_heads", "num_key_value_heads")
    self._check_multiple("indexer_budget", "indexer_compress_ratio")
    if self.ple_layer_ids:
      check_integer("ngram_size", self.ngram_size, 2)
      heads = self.ngram_heads * len(self.ple_layer_ids)
      check_integer("the number of n-gram heads", heads, 1, _MOST_HASH_HEADS)
      self._check_multiple("ple_embed_dim", "ngram_heads")
    check_integer("the rotary width", self.rotary_dim, 0, min(self.head_dim, self.indexer_head_dim))

  def _check_multiple(self, whole: str, part: str) -> None:
    if getattr(self, whole) % getattr(self, part):
      raise FnxError(
        f"{whole} ({getattr(self, whole)}) must be a multiple of {part} ({getattr(self, part)})"
      )

  @property
  def of_the_draft_head(self) -> "Config":
    """It is one attention layer, with no PLE."""
    experts = self.mtp_num_experts or self.num_experts
    return dataclasses.replace(self, layer_types=(SPARSE,), ple_layer_ids=(), num_experts=experts)

  @property
  def ngram_heads(self) -> int:
    """Table rows that one token reads in one PLE layer."""
    return (self.ngram_size - 1) * self.heads_per_ngram

  @property
  def rotary_dim(self) -> int:
    return int(self.head_dim * self.rope_parameters.partial_rotary_factor)

  @property
  def context_limit(self) -> int:
    rope = self.rope_parameters
    stretched = rope.factor * rope.original_max_position_embeddings
    return max(self.max_position_embeddings, int(stretched) if rope.rope_type == "yarn" else 0)

  @classmethod
  @checked
  def from_dict(cls, published: Mapping[str, Any]) -> Self:
    """Reads a parsed `config.json`, of the whole model or of its text part alone."""
    model_type = published.get("model_type")
    if model_type not in ("qwen4_exp", "qwen4_exp_text"):
      raise FnxError(f"model_type is {model_type!r}, but fnx runs only 'qwen4_exp' (Flash-Next)")
    fields = _read_fields(published)
    for field in dataclasses.fields(cls):
      if field.default is dataclasses.MISSING and field.name not in fields:
        raise FnxError(f"the config lacks {field.name}")
    return cls(**fields)

  def to_dict(self) -> dict[str, Any]:
    """The published form, which `from_dict` and transformers both read."""
    text = dataclasses.asdict(self)
    rope = _without_nulls(text["rope_parameters"])
    if rope["rope_type"] == "default":
      rope = {key: rope[key] for key in _PLAIN_ROPE_KEYS}
    if (sections := rope.pop("mrope_section")) != Rope.mrope_section:
      rope["mrope_section"] = list(sections)
    text.update(
      _FIXED,
      model_type="qwen4_exp_text",
      num_hidden_layers=len(self.layer_types),
      layer_types=list(self.layer_types),
      ple_layer_ids=list(self.ple_layer_ids),
      rope_parameters=rope,
    )
    return {
      "architectures": ["Qwen4ExpForConditionalGeneration"],
      "model_type": "qwen4_exp",
      "tie_word_embeddings": self.tie_word_embeddings,
      "text_config": text,
    }


def _read_fields(published: Mapping[str, Any]) -> dict[str, Any]:
  outer = typed(_Level, dict(published), "the config")
  text = _without_nulls(published.get("text_config", published))
  inner = typed(_Level, text, "the config")
  for key, only in _FIXED.items():
    check_choice(key, text.get(key, only), (only,))
  text["tie_word_embeddings"] = bool(outer.tie_word_embeddings or inner.tie_word_embeddings)
  if "hidden_size" in text:
    text.setdefault("ple_embed_dim", text["hidden_size"])
  if isinstance(inner.eos_token_id, list) and inner.eos_token_id:
    text["eos_token_id"] = inner.eos_token_id[0]
  text["ple_layer_ids"] = tuple(sorted(set(text.get("ple_layer_ids", ()))))
  if not text["ple_layer_ids"]:
    text.setdefault("eos_token_id", 0)  # only the hash reads it
  text["layer_types"] = _read_layer_types(text)
  text["rope_parameters"] = _read_rope(published, text)
  return _fields_of(Config, text)


def _read_layer_types(text: Mapping[str, Any]) -> tuple[str, ...]:
  count = text.get("num_hidden_layers")
  interval = text.get("full_attention_interval", 4)
  if "layer_types" not in text:
    check_integer("num_hidden_layers", count, 1, _MOST_LAYERS)
    check_integer("full_attention_interval", interval, 1)
    return tuple(LINEAR if (i + 1) % interval else SPARSE for i in range(text["num_hidden_layers"]))
  kinds = tuple(SPARSE if kind in _SPARSE_ALIASES else kind for kind in text["layer_types"])
  if count not in (None, len(kinds)):
    raise FnxError(f"num_hidden_layers is {count!r}, but layer_types lists {len(kinds)}")
  return kinds


def with_yarn(config: Config, factor: float) -> Config:
  """Stretches the context that the model was trained on, in place of any stretch that it has."""
  check_number("yarn", factor, 1, _LARGEST_STRETCH)
  rope = config.rope_parameters
  if factor == (rope.factor if rope.rope_type == "yarn" else 1):
    return config
  if rope.rope_type != "yarn":
    rope = Rope(
      rope_type="yarn",
      rope_theta=rope.rope_theta,
      partial_rotary_factor=rope.partial_rotary_factor,
      mrope_section=rope.mrope_section,
      original_max_position_embeddings=config.max_position_embeddings,
    )
  # A stored attention factor was chosen for the stored stretch.
  rope = dataclasses.replace(rope, factor=float(factor), attention_factor=None)
  return dataclasses.replace(config, rope_parameters=rope)


def with_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
  """By a field's name, or for one of `Rope`'s by `rope_parameters.NAME`."""
  rope = {f"rope_parameters.{field.name}": field.name for field in dataclasses.fields(Rope)}
  own = {field.name for field in dataclasses.fields(Config)} - set(_FROM_THE_TENSORS)
  for key in overrides:
    if key not in own and key not in rope:
      guesses = "".join(
        f"; did you mean {x}?" for x in get_close_matches(str(key), [*own, *rope], 1)
      )
      raise FnxError(f"the config has no setting {key} that can be changed{guesses}")
  changes: dict[str, Any] = {
    key: tuple(x) if isinstance(x, list) else x for key, x in overrides.items() if key in own
  }
  if of_rope := {rope[key]: value for key, value in overrides.items() if key in rope}:
    changed = changes["rope_parameters"] = dataclasses.replace(config.rope_parameters, **of_rope)
    if changed.rope_type != "yarn" and (unused := of_rope.keys() - _PLAIN_ROPE_KEYS):
      raise FnxError(f"rope_parameters.{min(unused)} has an effect only under YaRN")
  return dataclasses.replace(config, **changes)


def unread_rope_settings(published: Mapping[str, Any]) -> dict[str, str]:
  """Those that `Config.from_dict` leaves out although they are not neutral, in words by key."""
  rope, outer = _rope_settings(published)
  read = set(_PLAIN_ROPE_KEYS)
  if rope["rope_type"] == "yarn":
    read = {field.name for field in dataclasses.fields(Rope)} | {"apply_yarn_scaling"}
    read |= set() if "attention_factor" in rope else {"attn_factor"}
  unread = {
    key: f"RoPE's {key} = {value!r}"
    for key, value in rope.items()
    if key not in read and not key.startswith(_INERT_ROPE_KEYS) and value != 1
  }
  overruled = [key for key, value in outer.items() if rope.get(key) != value]
  return unread | {key: f"RoPE's {key} = {outer[key]!r} outside text_config" for key in overruled}


def _read_rope(published: Mapping[str, Any], text: Mapping[str, Any]) -> Rope:
  rope, _ = _rope_settings(published)
  for key in ("rope_theta", "partial_rotary_factor"):
    if key in text:
      rope.setdefault(key, text[key])
  if rope["rope_type"] != "yarn":
    return Rope(**_fields_of(Rope, rope))

  limit = text.get("max_position_embeddings", Config.max_position_embeddings)
  key = "original_max_position_embeddings"
  rope[key] = text.get(key, rope.get(key, limit))  # in transformers' order
  check_integer(key, rope[key], 1)
  check_number("the RoPE factor", rope.setdefault("factor", limit / rope[key]), 1)
  # vLLM's two keys adjust the usual amplitude, which `attention_factor` replaces.
  vllm = typed(_VllmYarn, rope, "the config")
  if vllm.attn_factor != 1 or not vllm.apply_yarn_scaling:
    usual = 1 + 0.1 * decimals.log(rope["factor"]) if vllm.apply_yarn_scaling else 1.0
    rope.setdefault("attention_factor", usual * vllm.attn_factor)
  return Rope(**_fields_of(Rope, rope))


def _rope_settings(published: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
  """Those in force, and any scaling outside `text_config`. It counts if there is none inside."""
  inner = _rope_at(published.get("text_config", published))
  outer = _rope_at(published)
  if outer["rope_type"] == "default":
    return inner, {key: outer[key] for key in ("factor",) if outer.get(key, 1) != 1}
  return (inner | outer if inner["rope_type"] == "default" else inner), outer


def _rope_at(level: Mapping[str, Any]) -> dict[str, Any]:
  # Older configs, mlx-vlm, and model cards that switch YaRN on use `rope_scaling` or `type`.
  rope: dict[str, Any] = {"rope_type": "default"}
  for key in ("rope_parameters", "rope_scaling"):
    given = level.get(key) or {}
    by_layer = (given[kind] for kind in (SPARSE, *_SPARSE_ALIASES) if given.get(kind))
    given = _without_nulls(typed(dict, next(by_layer, given), f"the config's {key}"))
    for kind in (given.pop("type", "default"), given.pop("rope_type", "default")):
      if kind not in ("default", "mrope"):  # the plain form has three axes too
        rope["rope_type"] = kind
    rope.update(given)
  return rope


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
  return {key: value for key, value in values.items() if value is not None}


def _fields_of(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
  return {f.name: values[f.name] for f in dataclasses.fields(kind) if f.name in values}
