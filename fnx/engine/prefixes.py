"""Prefix checkpoints on disk, and telling whether they are what this process would compute.

`prefixes.json` has each entry's tokens, and the digests. The states lie in an Orbax folder.
"""

import dataclasses
import itertools
import json
import logging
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

from fnx.engine.prefix_cache import Prefix
from fnx.errors import FnxError
from fnx.ops import find_backend
from fnx.ops.mapped import Mapped
from fnx.ple import Table
from fnx.ple.hashing import with_blank_history
from fnx.storage import digests, staging
from fnx.storage.quantised import Quantised, UnpackedOnDemand
from fnx.validation.json_files import Fields, TokenId, read_versioned
from fnx.weights import Weights
from fnx.weights.formats import orbax_tree
from fnx.weights.tree import param_tensors

_INDEX = "prefixes.json"
_ARRAYS = "entries"
_VERSION = 2
_ROWS_PER_GATHER = 1024
_VALUES_PER_PIECE = 2**24


class _Entry(Fields):
  drafter: str
  numerics: str
  table_rows: str
  tokens: list[TokenId] = []  # version 1 has them among the arrays
  digest: str = ""  # of the drafter and the tokens


class _Index(orbax_tree.Manifest):
  version: int
  weights: str
  entries: list[_Entry]


def holds_prefixes(folder: Path) -> bool:
  """False for a folder that is absent or empty. One that holds something else is refused."""

  def look() -> bool:
    now = staging.current(folder)
    if not ((now / _INDEX).is_file() or staging.is_unused(now)):
      raise FnxError(f"{folder} exists and is not a prefix cache")
    return (now / _INDEX).is_file()

  return staging.read_whole(folder, _INDEX, look)


def write(folder: Path, weights: Weights, numerics: str, prefixes: Iterable[Prefix]) -> None:
  holds_prefixes(folder)
  prefixes = list(prefixes)
  entries = [
    _Entry(
      drafter=prefix.drafter,
      numerics=numerics,
      table_rows=_rows_digest(weights.table, prefix.tokens),
      tokens=prefix.tokens.tolist(),
      digest=_entry_digest(prefix),
    ).model_dump()
    for prefix in prefixes
  ]
  index = {"version": _VERSION, "weights": weights_digest(weights), "entries": entries}
  tree = {f"entry{i}": dict(prefix.arrays) for i, prefix in enumerate(prefixes)}
  size = sum(prefix.nbytes for prefix in prefixes)
  with staging.replacing(folder, (_INDEX, _ARRAYS).__contains__, size) as staged:
    if tree:
      index |= orbax_tree.write_tree(staged, _ARRAYS, tree).model_dump()
    (staged / _INDEX).write_text(json.dumps(index) + "\n")


def read(folder: Path, weights: Weights, numerics: str) -> list[Prefix]:
  """An entry that must be rebuilt, being damaged or of other numerics, comes without arrays."""
  if not holds_prefixes(folder):
    raise FnxError(f"{folder} holds no prefix cache")
  index, prefixes, damage = staging.read_whole(
    folder, _INDEX, lambda: _read(staging.current(folder), numerics)
  )
  known = itertools.chain([weights_digest(weights)], _earlier_digests(weights))
  is_of_these_weights = index.weights in known and all(
    prefix.tokens.max() < weights.config.vocab_size
    and entry.table_rows == _rows_digest(weights.table, prefix.tokens)
    for entry, prefix in zip(index.entries, prefixes, strict=True)
  )
  if not is_of_these_weights:
    raise FnxError(f"the prefix cache in {folder} was made with other weights or another dtype")
  if damage:
    logging.getLogger("fnx").warning("Rebuilding prefixes from their tokens: %s.", damage[0])
  return prefixes


def _read(folder: Path, numerics: str) -> tuple[_Index, list[Prefix], list[FnxError]]:
  index = read_versioned(_Index, (folder / _INDEX).read_bytes(), folder / _INDEX, _VERSION)
  if index.version == 1:
    return index, _of_version_1(folder, index), []
  prefixes = [Prefix(np.array(x.tokens, np.int32), x.drafter, {}) for x in index.entries]
  damage = []
  try:
    stored = orbax_tree.open_arrays(folder, _ARRAYS, index) if index.digests else {}
  except FnxError as error:
    stored = {}
    damage.append(error)
  for i, (entry, prefix) in enumerate(zip(index.entries, prefixes, strict=True)):
    if not entry.tokens or entry.digest != _entry_digest(prefix):
      raise FnxError(f"{folder / _INDEX} is damaged at entries.{i}; remove the folder")
    own = {keys[-1]: array for keys, array in stored.items() if keys[0] == f"entry{i}"}
    try:
      if entry.numerics == numerics:
        prefixes[i] = dataclasses.replace(prefix, arrays={x: own[x].read() for x in own})
    except FnxError as error:
      damage.append(error)
  return index, prefixes, damage


def _of_version_1(folder: Path, index: _Index) -> list[Prefix]:
  """Its arrays have no digests, so only the tokens are used."""
  stored = orbax_tree.open_arrays(folder, _ARRAYS, index) if index.entries else {}
  prefixes = []
  for i, entry in enumerate(index.entries):
    if not (tokens := stored.get((f"entry{i}", "tokens"))):
      raise FnxError(f"{folder / _INDEX} is damaged at entries.{i}; remove the folder")
    prefixes.append(Prefix(tokens.read(), entry.drafter, {}))
  return prefixes


def _entry_digest(prefix: Prefix) -> str:
  return digests.of_parts([json.dumps([prefix.drafter, prefix.tokens.tolist()]).encode()])


def weights_digest(weights: Weights) -> str:
  """Every parameter's bits, mapped or not. `_rows_digest` covers what matters of the table."""
  return _of_tensors(param_tensors(weights.params), unpacks_blocks=False)


def _earlier_digests(weights: Weights) -> Iterator[str]:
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
  return digests.of_parts(np.ascontiguousarray(leaf).view(np.uint8).data for leaf in leaves)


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


def _rows_digest(table: Table, tokens: np.ndarray) -> str:
  """The table rows that `tokens` read."""
  span = table.config.ngram_size - 1
  started = with_blank_history(table.config, tokens)
  starts = range(0, len(tokens), _ROWS_PER_GATHER)
  return digests.of_parts(
    table.gather(started[i : i + span + _ROWS_PER_GATHER]).tobytes() for i in starts
  )


def numerics_digest(weights: Weights, backend: str, changes: str) -> str:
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
    changes,
    find_backend(backend).build,
    jax.__version__,
    jaxlib.__version__,
    os.environ.get("XLA_FLAGS"),
    platform_,
  )
  return digests.of_parts([repr(facts).encode(), *(path.read_bytes() for path in sorted(sources))])
