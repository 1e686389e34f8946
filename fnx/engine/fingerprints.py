"""Digests that say whether a stored state is the one that this process would compute."""

import hashlib
import math
import os
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from tqdm import tqdm

from fnx.ops import find_backend
from fnx.ops.mapped import Mapped
from fnx.ple import Table
from fnx.ple.hashing import with_blank_history
from fnx.storage.quantised import Quantised, UnpackedOnDemand
from fnx.weights import Weights
from fnx.weights.tree import param_tensors

_ROWS_PER_GATHER = 1024
_VALUES_PER_PIECE = 2**24


def of_weights(weights: Weights) -> str:
  """Every parameter's bits, mapped or not. `of_rows` covers the part of the table that matters."""
  return _of_tensors(param_tensors(weights.params), unpacks_blocks=False)


def earlier_digests(weights: Weights) -> Iterator[str]:
  """Those that earlier releases gave the same checkpoint.

  They held GGUF's blocks unpacked, and did not look for a draft head in every place.
  """
  tensors = param_tensors(weights.params)
  if any(isinstance(tensor, UnpackedOnDemand | Mapped) for tensor in tensors.values()):
    yield _of_tensors(tensors, unpacks_blocks=True)
  trunk = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
  if len(trunk) < len(tensors):
    yield _of_tensors(trunk, unpacks_blocks=True)


def _of_tensors(named: dict[str, Any], unpacks_blocks: bool) -> str:
  tensors = sorted(named.items())
  bar = tqdm(tensors, "hashing weights", unit="tensor", delay=5, leave=False)
  leaves = (leaf for _, tensor in bar for leaf in _leaves(tensor, unpacks_blocks))
  return _digest(np.ascontiguousarray(leaf).view(np.uint8).data for leaf in leaves)


def _leaves(tensor: Any, unpacks_blocks: bool) -> Iterator[np.ndarray]:
  """The tensor's arrays one after another, each in pieces. Only scales and biases are held back."""
  step = max(1, _VALUES_PER_PIECE // math.prod(tensor.shape[1:]))
  held = []
  for start in range(0, len(tensor), step):
    piece = tensor[start : start + step]
    if unpacks_blocks and isinstance(piece, Quantised):
      piece = piece.unpacked()
    first, *others = jax.tree.leaves(piece)
    held.append(others)
    yield first
  for pieces in zip(*held, strict=True):
    yield from pieces


def of_rows(table: Table, tokens: np.ndarray) -> str:
  """The table rows that `tokens` read."""
  span = table.config.ngram_size - 1
  started = with_blank_history(table.config, tokens)
  starts = range(0, len(tokens), _ROWS_PER_GATHER)
  return _digest(table.gather(started[i : i + span + _ROWS_PER_GATHER]).tobytes() for i in starts)


def of_numerics(weights: Weights, backend: str) -> str:
  """Whatever else can change a bit: the config, fnx's kernels, the compiler and the processor."""
  package = Path(__file__).parents[1]
  sources = [
    path for part in ("ops", "model", "speculative") for path in (package / part).rglob("*.py")
  ]
  instructions = np.show_config("dicts")["SIMD Extensions"]
  device = jax.devices()[0]
  platform_ = (
    platform.machine(),
    instructions,
    device.platform,
    device.device_kind,
    jax.device_count(),
    weights.mesh and weights.mesh.size,
  )
  facts = (
    weights.config,
    backend,
    find_backend(backend).build,
    jax.__version__,
    jaxlib.__version__,
    os.environ.get("XLA_FLAGS"),
    platform_,
  )
  return _digest([repr(facts).encode(), *(path.read_bytes() for path in sorted(sources))])


def _digest(parts: Iterable[bytes | memoryview]) -> str:
  digest = hashlib.sha256()
  for part in parts:
    digest.update(part)
  return digest.hexdigest()
