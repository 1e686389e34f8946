"""Whether a checkpoint's norms hold w or 1 + w. Packs with the same headers differ in this."""

import statistics

import ml_dtypes
import numpy as np

from fnx.errors import FnxError
from fnx.weights.matrices import Matrix
from fnx.weights.tree import TreePath

TRUNK_CHOICES, DRAFT_CHOICES = ("raw", "folded"), ("raw", "folded", "mixed")
# The published trunk's norms average 0.2 raw and 1.2 folded; random ones average 0 and 1.
_HIGHEST_RAW, _LOWEST_FOLDED = 0.45, 0.8

Matrices = dict[TreePath, Matrix]


def decide(
  matrices: Matrices, trunk: str | None, draft: str | None, has_published_names: bool
) -> tuple[str, str]:
  """Fills in what the caller left open. "mixed" is a folded head with raw `pre_fc_norm`s."""
  groups = _groups(matrices)
  trunk = trunk or _judge(matrices, groups["trunk"], "the trunk's norms", "--norms=raw or folded")
  # The published head's means are unknown, and transformers defines that layout's as raw.
  if draft or not groups["draft"] or (has_published_names and trunk == "raw"):
    return trunk, draft or "raw"
  flag = "--draft_norms=raw, folded or mixed"
  if _judge(matrices, groups["draft"], "the draft head's norms", flag) == "raw":
    return trunk, "raw"
  inputs = _judge(matrices, groups["pre_fc"], "the draft head's pre_fc norms", flag)
  return trunk, "folded" if inputs == "folded" else "mixed"


def unfolded(matrices: Matrices, trunk: str, draft: str) -> Matrices:
  folded = {"trunk": trunk == "folded", "draft": draft != "raw", "pre_fc": draft == "folded"}
  paths = (path for group, paths in _groups(matrices).items() if folded[group] for path in paths)
  return matrices | {path: matrices[path].floats().map(lambda x: x - 1) for path in paths}


def rounded_as_by_mtplx(matrices: Matrices) -> Matrices:
  """MTPLX adds the 1 to its raw `pre_fc_norm`s in bfloat16 as it loads them."""

  def rounded(offsets: np.ndarray) -> np.ndarray:
    return (offsets + 1).astype(ml_dtypes.bfloat16).astype(np.float32) - 1

  return matrices | {p: matrices[p].floats().map(rounded) for p in _groups(matrices)["pre_fc"]}


def _groups(matrices: Matrices) -> dict[str, list[TreePath]]:
  groups: dict[str, list[TreePath]] = {"trunk": [], "draft": [], "pre_fc": []}
  for path in matrices:
    if "norm" in path[-2] and path[-2] != "norm":  # DeltaNet's scales by w alone
      in_head = "pre_fc" if path[-2].startswith("pre_fc") else "draft"
      groups[in_head if path[0] == "mtp" else "trunk"].append(path)
  return groups


def _judge(matrices: Matrices, paths: list[TreePath], what: str, flag: str) -> str:
  """The final mixer's norm is left out: the published one averages 2.75 even when raw."""
  probes = (matrices[path] for path in paths if "hyper_connection_mixer" not in path)
  mean = statistics.fmean(np.asarray(probe.read(0, 1), np.float32).mean() for probe in probes)
  if mean <= _HIGHEST_RAW or mean >= _LOWEST_FOLDED:
    return "raw" if mean <= _HIGHEST_RAW else "folded"
  raise FnxError(f"{what} average {mean:.2f}, so they may or may not have 1 added; give {flag}")
