"""The matrices that an adapter can change, under fnx's names for them and under transformers'."""

import re

import numpy as np

from fnx.config import Config
from fnx.weights.tree import TRUNK, TreePath, is_matrix, param_shapes

Factors = dict[str, dict[str, np.ndarray]]  # by module: "down" and "up"

TENSORS = "adapter_model.safetensors"
WRAPPER = "base_model.model."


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


def full_name(name: str) -> str:
  return name if name == "lm_head" else TRUNK + name


def parameter_name(name: str) -> str | None:
  """For a matrix that is no module of its own in transformers."""
  return name if ".experts." in name else f"{name}.weight" if name.endswith("mlp.gate") else None
