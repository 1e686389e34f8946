"""An adapter's config. A key that fnx does not know may change the arithmetic, so it is refused."""

import math
import re
from typing import Annotated, Any, Literal

import pydantic

from fnx.errors import FnxError
from fnx.storage.remote import Location
from fnx.validation.json_files import Fields, parse_object, typed

CONFIG = "adapter_config.json"
# These are labels, or concern only training, or say what the tensors show too.
_HARMLESS = (
  *("base_model_name_or_path", "revision", "runtime_config", "unsloth_training_method"),
  *("lora_dropout", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "qalora_group_size"),
  *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
  *("megatron_config", "megatron_core"),
  *("r", "rank_pattern", "bias", "modules_to_save", "ensure_weight_tying"),
  *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
_INITS_THAT_KEEP_THE_BASE = "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"
_TASKS = None, "CAUSAL_LM", "FEATURE_EXTRACTION"
_FIRST_WITH_UPRIGHT_EXPERTS = 0, 19

_Alpha = Annotated[float, pydantic.Field(allow_inf_nan=False)]
_Order = Literal["rank_major", "grouped_by_expert"]


class _OfOneStack(Fields):
  lora_B_layout: _Order


class _OfStacks(Fields):
  lora_A_layout: Literal["grouped_by_expert"] = "grouped_by_expert"
  parameters: dict[str, _OfOneStack] = {}


class _Unsloths(Fields):
  lora_B_layout: _Order | None = None
  unsloth_fused_expert_lora: _OfStacks = _OfStacks()

  def order_of(self, stack: str) -> str | None:
    own = self.unsloth_fused_expert_lora.parameters.get(stack)
    return own.lora_B_layout if own else self.lora_B_layout


class _AutoMapping(_Unsloths):
  unsloth_fixed: bool = False


class Settings(_Unsloths):
  peft_type: str
  peft_version: str | None = None
  task_type: str | None = None
  inference_mode: bool | None = None
  auto_mapping: _AutoMapping = _AutoMapping()
  lora_alpha: _Alpha = 8
  alpha_pattern: dict[Annotated[str, pydantic.Field(max_length=256)], _Alpha] = {}
  use_rslora: bool = False
  init_lora_weights: bool | str = True
  target_parameters: Any = None

  def scale(self, name: str, rank: int) -> float:
    """`name` is the module's or the parameter's, in the class that the adapter was made for."""
    alphas = []
    for pattern, alpha in self.alpha_pattern.items():
      try:
        if re.match(rf"(.*\.)?({pattern})$", name):
          alphas.append(alpha)
      except re.error as error:
        raise FnxError(f"{CONFIG} has a broken alpha_pattern {pattern!r}: {error}") from error
    return [*alphas, self.lora_alpha][0] / (math.sqrt(rank) if self.use_rslora else rank)

  def groups_by_expert(self, stack: str) -> bool:
    """Whether an expert's columns of lora_B lie together, as Unsloth's did before it said so."""
    order = self.order_of(stack) or self.auto_mapping.order_of(stack)
    return order == "grouped_by_expert" if order else self.auto_mapping.unsloth_fixed

  @property
  def transposes_experts(self) -> bool:
    """Older PEFT took a stack's rows for its inputs. Before 0.18 it wrote no version."""
    if match := re.match(r"(\d+)\.(\d+)", self.peft_version or ""):
      return tuple(map(int, match.groups())) < _FIRST_WITH_UPRIGHT_EXPERTS
    return self.inference_mode is not None  # which PEFT always writes, and fnx does not


def read(folder: Location) -> Settings:
  if not (folder / CONFIG).is_file():
    fault = f"it has no {CONFIG}" if folder.exists() else "it does not exist"
    raise FnxError(f"{folder} is not the folder of an adapter in PEFT's format: {fault}")
  given = parse_object((folder / CONFIG).read_bytes(), folder / CONFIG)
  stored = {key: value for key, value in given.items() if value is not None}
  if "peft_type" not in stored:
    raise FnxError(f"{folder / CONFIG} has no peft_type; fnx reads only PEFT's format")
  settings = typed(Settings, stored, folder / CONFIG)
  refused = [f"the kind {settings.peft_type}"] * (settings.peft_type != "LORA")
  # PEFT writes every variant's key, with one of these values if it is off.
  in_use = (key for key, value in stored.items() if value is not False and value not in ([], {}))
  refused += [key for key in in_use if key not in (*Settings.model_fields, *_HARMLESS)]
  if str(settings.init_lora_weights).lower() not in _INITS_THAT_KEEP_THE_BASE:
    refused.append(f"init_lora_weights={settings.init_lora_weights}")
  if settings.task_type not in _TASKS:
    refused.append(f"task_type={settings.task_type}")
  if refused:
    raise FnxError(f"fnx applies plain LoRA, and {folder / CONFIG} has {refused[0]}")
  return settings
