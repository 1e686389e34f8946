"""Writing an adapter that PEFT's own loaders open."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fnx.errors import FnxError
from fnx.storage import staging
from fnx.weights.formats.peft.experts import STACKS
from fnx.weights.formats.peft.names import TENSORS, WRAPPER, Factors, full_name, parameter_name
from fnx.weights.formats.peft.settings import CONFIG

_BASE_CLASS = {
  "base_model_class": "Qwen4ExpForConditionalGeneration",
  "parent_library": "transformers.models.qwen4_exp.modeling_qwen4_exp",
}


def write(folder: Path, factors: Factors, scales: Mapping[str, float], base: str | None) -> None:
  if not (staging.is_unused(folder) or (folder / CONFIG).exists()):
    raise FnxError(f"{folder} exists and is not an adapter to replace")
  tensors = {
    WRAPPER + key: np.ascontiguousarray(tensor)
    for name, pair in factors.items()
    for key, tensor in _as_stored(name, pair["down"], pair["up"], factors).items()
  }
  settings = _stored_settings({x: pair["up"].shape[-1] for x, pair in factors.items()}, scales)
  settings["base_model_name_or_path"] = base
  content = safetensors.numpy.save(tensors, metadata={"format": "pt"})
  with staging.replacing(folder, (CONFIG, TENSORS).__contains__, len(content)) as staged:
    (staged / TENSORS).write_bytes(content)
    (staged / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def _as_stored(name: str, down: np.ndarray, up: np.ndarray, all_: Factors) -> dict[str, np.ndarray]:
  module = full_name(name)
  if name == "embed_tokens":
    return {f"{module}.lora_embedding_A": up.T, f"{module}.lora_embedding_B": down.T}
  if down.ndim == 3:
    inner, outer = STACKS
    is_wrapped = name.endswith(inner) and name.removesuffix(inner) + outer in all_
    module = module.rpartition(".")[0] + ".base_layer" * is_wrapped
    down = down.reshape(-1, down.shape[2])
    up = np.moveaxis(up, 0, 2).reshape(up.shape[1], -1)
  return {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}


def _stored_settings(ranks: Mapping[str, int], scales: Mapping[str, float]) -> dict[str, Any]:
  targets = {name: parameter_name(name) or name for name in ranks}
  alphas = {name: scales[name] * rank for name, rank in ranks.items()}

  def exceptions(values: Mapping[str, float]) -> dict[str, float]:
    usual = next(iter(values.values()))
    return {re.escape(full_name(targets[x])): v for x, v in values.items() if v != usual}

  return {
    "peft_type": "LORA",
    # CAUSAL_LM would have PEFT build the class without a tower, whose modules have other names.
    "task_type": None,
    "auto_mapping": _BASE_CLASS,
    "r": next(iter(ranks.values())),
    "lora_alpha": next(iter(alphas.values())),
    "rank_pattern": exceptions(ranks),
    "alpha_pattern": exceptions(alphas),
    "target_modules": [full_name(x) for x in ranks if not parameter_name(x)],
    "target_parameters": [full_name(targets[x]) for x in ranks if parameter_name(x)] or None,
  }
