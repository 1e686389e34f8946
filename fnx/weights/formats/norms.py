"""Whether a checkpoint's norms hold w or 1 + w. Packs with the same headers differ in this."""

import statistics
from collections.abc import Iterable

import ml_dtypes
import numpy as np

from fnx.errors import FnxError
from fnx.storage.remote import read_each
from fnx.weights.formats.matrices import Matrix
from fnx.weights.tree import TreePath

TRUNK_CHOICES = ("raw", "folded")
DRAFT_CHOICES = ("raw", "folded", "mixed")  # the last is a folded head with raw `pre_fc` norms
# The published trunk's norms average 0.2 raw and 1.2 folded; random ones average 0 and 1.
_HIGHEST_RAW = 0.45
_LOWEST_FOLDED = 0.8

Matrices = dict[TreePath, Matrix]


def paths_of_norms(matrices: Matrices) -> list[TreePath]:
  """DeltaNet's is not among them, because it scales by w alone."""
  return [path for path in matrices if "norm" in path[-2] and path[-2] != "norm"]


def is_pre_fc(path: TreePath) -> bool:
  return path[-2].startswith("pre_fc")


def means(matrices: Matrices, paths: list[TreePath]) -> dict[TreePath, float]:
  def mean(path: TreePath) -> float:
    with np.errstate(all="ignore"):  # the callers report what is not finite
      return float(np.asarray(matrices[path].read(0, 1), np.float32).mean())

  return dict(zip(paths, read_each(mean, paths, "reading norms"), strict=True))


def judge_trunk(matrices: Matrices) -> str:
  """The final mixer's norm is left out: the published one averages 2.75 even when raw."""
  probes = [path for path in paths_of_norms(matrices) if "hyper_connection_mixer" not in path]
  mean = statistics.fmean(means(matrices, probes).values())
  if mean <= _HIGHEST_RAW or mean >= _LOWEST_FOLDED:
    return "raw" if mean <= _HIGHEST_RAW else "folded"
  raise FnxError(
    f"the trunk's norms average {mean:.2f}, so they may or may not have 1 added;"
    " give --norms=raw or folded"
  )


def unfolded(matrices: Matrices, folded: Iterable[TreePath]) -> Matrices:
  return matrices | {path: matrices[path].floats().map(lambda x: x - 1) for path in folded}


def rounded_as_by_mtplx(matrices: Matrices) -> Matrices:
  """MTPLX adds the 1 to its raw `pre_fc_norm`s in bfloat16 as it loads them."""

  def rounded(offsets: np.ndarray) -> np.ndarray:
    return (offsets + 1).astype(ml_dtypes.bfloat16).astype(np.float32) - 1

  return matrices | {p: matrices[p].floats().map(rounded) for p in filter(is_pre_fc, matrices)}
