"""LoRA adapters as the `peft` library stores them.

PEFT adapts a linear module or an embedding by its own name. The router and the stacks of experts
are bare parameters in transformers, so their factors carry the name of the module that holds them.
"""

import collections
import json
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import safetensors.numpy

from fnx.config import Config
from fnx.errors import FnxError
from fnx.storage import staging, tensor_files
from fnx.storage.lazy import Tensor
from fnx.storage.remote import Location
from fnx.validation.json_files import Fields, parse_object, typed
from fnx.weights import hub
from fnx.weights.formats.matrices import FLOATS, Matrix, flat_shape, take
from fnx.weights.tree import TRUNK, TreePath, is_matrix, param_shapes

Factors = dict[str, dict[str, np.ndarray]]  # by module: "down" and "up"

MOST_RANK = 4096
_CONFIG = "adapter_config.json"
_TENSORS = "adapter_model.safetensors"
_WRAPPER = "base_model.model."
_TRUNK = re.compile(r"^(model\.)?(language_model\.)?(model\.)?")
_FACTOR = re.compile(r"(.+?)(?:\.base_layer)*\.lora_(embedding_)?([AB])(?:\.weight)?")
_STACKS = ("gate_up_proj", "down_proj")  # in the order in which PEFT wraps them
# Each of these changes the arithmetic, or the model under the adapter.
_UNSUPPORTED = (
  "use_dora",
  "use_qalora",
  "use_bdlora",
  "lora_bias",
  "fan_in_fan_out",
  "layer_replication",
  "alora_invocation_tokens",
  "trainable_token_indices",
  "arrow_config",
)
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga", "astra")

_Alpha = Annotated[float, pydantic.Field(allow_inf_nan=False)]


class _Settings(Fields):
  peft_type: str
  lora_alpha: _Alpha = 8
  alpha_pattern: dict[Annotated[str, pydantic.Field(max_length=256)], _Alpha] | None = None
  use_rslora: bool = False
  init_lora_weights: bool | str = True


def modules(config: Config) -> dict[str, TreePath]:
  """The trunk's matrices, under names such as "layers.3.self_attn.q_proj"."""
  paths = [x for x, shape in param_shapes(config).items() if is_matrix(x, shape) and x[0] != "mtp"]
  # PEFT would change only the lookup of a tied embedding, and fnx has one matrix for both uses.
  return {_name_of(x): x for x in paths if x[0] != "embed_tokens" or not config.tie_word_embeddings}


def path_of(name: str) -> TreePath:
  path = tuple(re.sub(r"\blayers\.", "layers_", name).split("."))
  return path if "experts" in path else (*path, "weight")


def _name_of(path: TreePath) -> str:
  return re.sub(r"\blayers_", "layers.", ".".join(path)).removesuffix(".weight")


def _full_name(name: str) -> str:
  return name if name == "lm_head" else TRUNK + name


def _parameter_name(name: str) -> str | None:
  """For a matrix that is no module of its own in transformers."""
  return name if ".experts." in name else f"{name}.weight" if name.endswith("mlp.gate") else None


def read(
  folder: Location, config: Config
) -> tuple[Factors, dict[str, float], dict[TreePath, Matrix]]:
  """The factors, their scales, and the parameters that the adapter replaces whole."""
  settings = _settings(folder)
  opened = tensor_files.open_file(folder / _TENSORS)
  hub.download([opened.file])
  pairs: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
  whole: dict[str, Tensor] = {}
  for key, tensor in opened.tensors.items():
    name = _TRUNK.sub("", key.removeprefix(_WRAPPER))
    if tensor.dtype.name not in FLOATS:
      raise FnxError(f"the adapter's tensor {key} is {tensor.dtype.name}, not a float")
    if match := _FACTOR.fullmatch(name):
      pairs[name[: match.start(3)]][match[3]] = tensor
    else:
      whole[name.replace(".base_layer", "")] = tensor
  if skipped := [name for name in (*pairs, *whole) if name.startswith("visual.")]:
    logging.getLogger("fnx").warning(
      "fnx does not apply the adapter's changes to the vision tower."
    )
  factors = dict(_factors(stem, x, config) for stem, x in pairs.items() if stem not in skipped)
  if not factors:
    raise FnxError(f"{folder / _TENSORS} holds no LoRA factors for the text model")
  scales = {name: _scale(settings, name, pair["up"].shape[-1]) for name, pair in factors.items()}
  return factors, scales, _replaced({x: whole[x] for x in whole if x not in skipped}, config)


def _settings(folder: Location) -> _Settings:
  if not (folder / _CONFIG).is_file():
    fault = f"it has no {_CONFIG}" if folder.exists() else "it does not exist"
    raise FnxError(f"{folder} is not the folder of an adapter in PEFT's format: {fault}")
  stored = parse_object((folder / _CONFIG).read_bytes(), folder / _CONFIG)
  if "peft_type" not in stored:
    raise FnxError(f"{folder / _CONFIG} has no peft_type; fnx reads only PEFT's format")
  settings = typed(_Settings, stored, folder / _CONFIG)
  refused = [name for name in _UNSUPPORTED if stored.get(name)]
  if settings.peft_type != "LORA":
    refused.append(f"the kind {settings.peft_type}")
  if str(settings.init_lora_weights).lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
    refused.append(f"init_lora_weights={settings.init_lora_weights}")
  if refused:
    raise FnxError(f"fnx applies plain LoRA, and {folder / _CONFIG} has {refused[0]}")
  if not (folder / _TENSORS).is_file():
    raise FnxError(f"{folder / _TENSORS} is missing; fnx reads no pickled adapter")
  return settings


def _factors(
  stem: str, pair: Mapping[str, Tensor], config: Config
) -> tuple[str, dict[str, np.ndarray]]:
  """`stem` is the pair's name, up to its A or B."""
  match: Any = _FACTOR.fullmatch(f"{stem}A")
  module = match[1]
  if len(pair) < 2 or any(tensor.ndim != 2 or not tensor.shape[0] for tensor in pair.values()):
    raise FnxError(f"the adapter's {module} must have two matrices, lora_A and lora_B")
  down, up = (np.asarray(pair[letter], np.float32) for letter in "AB")
  if not (np.isfinite(down).all() and np.isfinite(up).all()):
    raise FnxError(f"the adapter's {module} holds NaN or infinity")
  if match[2]:  # an embedding's are stored for the transposed matrix
    down, up = up.T, down.T
  known = modules(config)
  names = [f"{module}.{x}" for x in _STACKS] if module.endswith(".experts") else [module]
  if names[0] not in known:
    why = ", whose embedding is tied" if module in ("embed_tokens", "lm_head") else ""
    raise FnxError(f"the adapter changes {module}, which has no place in this model{why}")
  for name in names:
    *stack, outputs, inputs = param_shapes(config)[known[name]]
    count = math.prod(stack)
    rank = max(len(down) // count, 1)
    if (down.shape, up.shape) == ((count * rank, inputs), (outputs, rank * count)):
      up = np.moveaxis(up.reshape(outputs, rank, count), 2, 0).reshape(*stack, outputs, rank)
      down = down.reshape(*stack, rank, inputs)
      return name, {"down": np.ascontiguousarray(down), "up": np.ascontiguousarray(up)}
  raise FnxError(
    f"the adapter's {module} has factors {list(up.shape)} and {list(down.shape)}, which do not"
    " fit this model"
  )


def _scale(settings: _Settings, name: str, rank: int) -> float:
  full_name = _full_name(_parameter_name(name) or name)
  alphas = []
  for pattern, alpha in (settings.alpha_pattern or {}).items():
    try:
      if re.match(rf"(.*\.)?({pattern})$", full_name):
        alphas.append(alpha)
    except re.error as error:
      raise FnxError(f"{_CONFIG} has a broken alpha_pattern {pattern!r}: {error}") from error
  return [*alphas, settings.lora_alpha][0] / (math.sqrt(rank) if settings.use_rslora else rank)


def _replaced(tensors: dict[str, Tensor], config: Config) -> dict[TreePath, Matrix]:
  matrices = {}
  for path, shape in param_shapes(config).items():
    if (name := re.sub(r"\blayers_", "layers.", ".".join(path))) in tensors:
      matrices[path] = Matrix.of(take(tensors, name, shape), *flat_shape(shape))
  if tensors:
    raise FnxError(f"the adapter's tensor {min(tensors)} has no place in this model")
  return matrices


def write(folder: Path, factors: Factors, scales: Mapping[str, float], base: str | None) -> None:
  if not (staging.is_unused(folder) or (folder / _CONFIG).exists()):
    raise FnxError(f"{folder} exists and is not an adapter to replace")
  tensors = {
    _WRAPPER + key: np.ascontiguousarray(tensor)
    for name, pair in factors.items()
    for key, tensor in _as_stored(name, pair["down"], pair["up"], factors).items()
  }
  settings = _stored_settings({x: pair["up"].shape[-1] for x, pair in factors.items()}, scales)
  settings["base_model_name_or_path"] = base
  content = safetensors.numpy.save(tensors, metadata={"format": "pt"})
  with staging.replacing(folder, (_CONFIG, _TENSORS).__contains__, len(content)) as staged:
    (staged / _TENSORS).write_bytes(content)
    (staged / _CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def _as_stored(name: str, down: np.ndarray, up: np.ndarray, all_: Factors) -> dict[str, np.ndarray]:
  module = _full_name(name)
  if name == "embed_tokens":
    return {f"{module}.lora_embedding_A": up.T, f"{module}.lora_embedding_B": down.T}
  if down.ndim == 3:
    inner, outer = _STACKS
    is_wrapped = name.endswith(inner) and name.removesuffix(inner) + outer in all_
    module = module.rpartition(".")[0] + ".base_layer" * is_wrapped
    down = down.reshape(-1, down.shape[2])
    up = np.moveaxis(up, 0, 2).reshape(up.shape[1], -1)
  return {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}


def _stored_settings(ranks: Mapping[str, int], scales: Mapping[str, float]) -> dict[str, Any]:
  targets = {name: _parameter_name(name) or name for name in ranks}
  alphas = {name: scales[name] * rank for name, rank in ranks.items()}

  def exceptions(values: Mapping[str, float]) -> dict[str, float]:
    usual = next(iter(values.values()))
    return {re.escape(_full_name(targets[x])): v for x, v in values.items() if v != usual}

  return {
    "peft_type": "LORA",
    "task_type": "CAUSAL_LM",
    "r": next(iter(ranks.values())),
    "lora_alpha": next(iter(alphas.values())),
    "rank_pattern": exceptions(ranks),
    "alpha_pattern": exceptions(alphas),
    "target_modules": [_full_name(x) for x in ranks if not _parameter_name(x)],
    "target_parameters": [_full_name(targets[x]) for x in ranks if _parameter_name(x)] or None,
  }
