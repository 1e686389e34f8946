"""Whether the routed experts are loaded ("resident") or stay in their files ("mapped")."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from fnx.errors import FnxError, check_choice
from fnx.ops.mapped import ExpertFiles, Mapped, StoredStack
from fnx.weights.matrices import Matrix
from fnx.weights.tree import TreePath, is_matrix

CHOICES = ("auto", "resident", "mapped")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def choose(weights: str, fits: bool, devices: int) -> str:
  """Settles "auto", given whether the run `fits` with its experts resident."""
  check_choice("weights", weights, CHOICES)
  can_map = jax.default_backend() == "cpu" and devices == 1
  if weights == "mapped" and not can_map:
    raise FnxError("mapped weights need the CPU, and no mesh")
  if weights == "auto":
    return "mapped" if can_map and not fits else "resident"
  return weights


def device_size() -> int:
  """What JAX may take of a GPU, or else the machine's memory or its container's limit."""
  stats: Any = jax.local_devices()[0].memory_stats() or {}
  if "bytes_limit" in stats:
    return stats["bytes_limit"]
  limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
  physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
  return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def is_mappable(path: TreePath) -> bool:
  return path[-2] == "experts"


def stays_narrow(path: TreePath, matrix: Matrix, shape: tuple[int, ...], dtype: np.dtype) -> bool:
  """Beside mapped experts, bfloat16 matrices are not widened: in float32 they would take 20 GB."""
  is_bfloat16 = isinstance(matrix.empty, np.ndarray) and matrix.empty.dtype == ml_dtypes.bfloat16
  return dtype == np.float32 and is_bfloat16 and is_matrix(path, shape)


def map_experts(
  matrices: Mapping[TreePath, Matrix], shapes: Mapping[TreePath, tuple[int, ...]], dtype: np.dtype
) -> dict[TreePath, Mapped]:
  paths = list(filter(is_mappable, shapes))
  stacks = [StoredStack(shapes[p], matrices[p].read, matrices[p].extents) for p in paths]
  if converted := sum(not stack.experts for stack in stacks):
    logging.getLogger("fnx").warning(
      "%d of %d stacks of experts are stored in a form that is converted at each use, which is"
      " slow. `fnx convert` can write one that is read in place.",
      converted,
      len(stacks),
    )
  files = ExpertFiles(stacks)
  return {path: Mapped(files, index, dtype) for index, path in enumerate(paths)}
