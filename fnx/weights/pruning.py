"""Leaving out some of a checkpoint's routed experts. The others are not even decoded."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnx.config import Config
from fnx.errors import FnxError
from fnx.weights.formats.matrices import Matrix, interleaved, stacked
from fnx.weights.tree import TreePath

_BY_EXPERT = ("gate", "weight"), ("experts", "gate_up_proj"), ("experts", "down_proj")


def pruned(
  config: Config, matrices: Mapping[TreePath, Matrix], experts: Any
) -> tuple[Config, dict[TreePath, Matrix]]:
  """With only the experts [layers, N] of the trunk, in that order. The draft head keeps its own."""
  kept = _checked(config, experts)
  changed = dict(matrices)
  for layer, ids in enumerate(kept.tolist()):
    for ending in _BY_EXPERT:
      path = f"layers_{layer}", "mlp", *ending
      changed[path] = _of_experts(matrices[path], ids, config.num_experts)
  of_head = config.of_the_draft_head.num_experts if config.mtp_num_hidden_layers else None
  return dataclasses.replace(config, num_experts=kept.shape[1], mtp_num_experts=of_head), changed


def _of_experts(matrix: Matrix, ids: list[int], count: int) -> Matrix:
  each = matrix.rows // count
  if matrix.parts:
    return interleaved(
      [_of_experts(x, ids, count) for x in matrix.parts], each // len(matrix.parts)
    )
  return stacked([matrix.cut(expert * each, each) for expert in ids])


def _checked(config: Config, experts: Any) -> np.ndarray:
  layers = len(config.layer_types)
  least = config.num_experts_per_tok
  misshapen = f"experts must hold ids [{layers}, N]: as many for each layer, and at least {least}"
  try:
    kept = np.asarray(experts)
  except ValueError as error:
    raise FnxError(misshapen) from error
  if kept.dtype.kind not in "iu" or kept.shape[:-1] != (layers,) or kept.shape[1] < least:
    raise FnxError(misshapen)
  if kept.min() < 0 or kept.max() >= config.num_experts or not np.diff(np.sort(kept)).all():
    raise FnxError(f"a layer's experts must be distinct ids from 0 to {config.num_experts - 1}")
  return kept
