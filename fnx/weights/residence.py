"""Whether the routed experts are loaded ("resident") or stay with the host ("mapped").

The CPU reads mapped experts in their files. A card reads a pinned copy, and caches some of them.
"""

import collections
import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import jax
import ml_dtypes
import numpy as np
from flax import traverse_util

from fnx.errors import FnxError, check_choice
from fnx.model import Params
from fnx.ops.backend import requested
from fnx.ops.composites import Concatenated
from fnx.ops.mapped import ExpertFiles, Mapped, StoredStack
from fnx.system import machine, nvidia
from fnx.weights.formats.matrices import Matrix
from fnx.weights.tree import TreePath, is_matrix

CHOICES = ("auto", "resident", "mapped")
GPU_SHARE = 0.95  # of a card. JAX takes 0.75, which the 4-bit model exceeds on 80 GB.
# For when no plan says what a run needs besides its weights.
_MOST_RESIDENT = 0.8  # of a machine's memory
_SPARE_ON_A_CARD = 4 * 2**30


def choose(weights: str, fits: bool, devices: int) -> str:
  """Settles "auto", given whether the run `fits` with its experts resident."""
  check_choice("weights", weights, CHOICES)
  if weights == "mapped" and devices > 1:
    raise FnxError("mapped weights need one device, and no mesh")
  if weights == "auto":
    return "mapped" if devices == 1 and not fits else "resident"
  return weights


def leaves_room(weights_bytes: int) -> bool:
  if jax.default_backend() == "gpu":
    return weights_bytes + _SPARE_ON_A_CARD <= device_size()
  return weights_bytes <= _MOST_RESIDENT * device_size()


def is_on_a_card(backend: str) -> bool:
  """Unlike resolving the back end, this builds nothing."""
  return requested(backend).startswith("cuda") or jax.default_backend() == "gpu"


def claim_most_of_a_gpu() -> None:
  """For fnx's own processes, before JAX starts. A share that the user has set stands."""
  if nvidia.has_unified_memory():  # which the host needs too, for the table's pages among others
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
  elif "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to be given both names
    os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(GPU_SHARE))


def device_size() -> int:
  """What JAX may take of a GPU, or else the machine's memory or its container's limit."""
  stats: Any = jax.local_devices()[0].memory_stats() or {}
  if "bytes_limit" in stats:
    return stats["bytes_limit"]
  return machine.memory_bytes()


def host_size(taken_by_the_card: int) -> int:
  return machine.memory_bytes() - taken_by_the_card * nvidia.has_unified_memory()


def is_mappable(path: TreePath) -> bool:
  return path[-2] == "experts"


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
  """What is held in one format: a parameter, or one of the projections that it joins."""

  path: TreePath
  matrix: Matrix
  shape: tuple[int, ...]

  def held_dtype(self, dtype: np.dtype, weights: str) -> np.dtype:
    """Beside mapped experts, bfloat16 matrices are not widened: in float32 they take 20 GB."""
    empty = self.matrix.empty
    is_bfloat16 = isinstance(empty, np.ndarray) and empty.dtype == ml_dtypes.bfloat16
    stays_narrow = weights == "mapped" and is_bfloat16 and is_matrix(self.path, self.shape)
    return empty.dtype if stays_narrow else dtype


def pieces(
  matrices: Mapping[TreePath, Matrix], shapes: Mapping[TreePath, tuple[int, ...]]
) -> list[Piece]:
  found = []
  for path, shape in shapes.items():
    whole = matrices[path]
    for part in whole.parts:
      found.append(Piece(path, part, (*shape[:-2], shape[-2] * part.rows // whole.rows, shape[-1])))
    if not whole.parts:
      found.append(Piece(path, whole, shape))
  return found


def tree_of(held: Mapping[Piece, Any]) -> Params:
  by_path = collections.defaultdict(list)
  for piece, value in held.items():
    by_path[piece.path].append(value)
  flat = {path: Concatenated(tuple(x)) if x[1:] else x[0] for path, x in by_path.items()}
  return traverse_util.unflatten_dict(flat)


def map_experts(pieces: list[Piece], dtype: np.dtype, cache_bytes: int = 0) -> dict[Piece, Mapped]:
  experts = [piece for piece in pieces if is_mappable(piece.path)]
  stacks = [StoredStack(piece.shape, piece.matrix.read, piece.matrix.extents) for piece in experts]
  converted = sum(not stack.experts for stack in stacks)
  if converted and jax.default_backend() == "cpu":
    logging.getLogger("fnx").warning(
      "%d of %d stacks of experts are stored in a form that is converted at each use, which is"
      " slow. `fnx convert` can write one that is read in place.",
      converted,
      len(stacks),
    )
  files = ExpertFiles(stacks, cache_bytes)
  return {piece: Mapped(files, index, dtype) for index, piece in enumerate(experts)}
