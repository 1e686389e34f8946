"""Saved prefixes on disk, and telling whether they are what this process would compute.

`prefixes.json` has each entry's tokens, and the digests. The states lie in an Orbax folder.
Version 3 adds the entries' images, as PNG files, so that those entries can be rebuilt too.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import platform
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import jax
import jaxlib
import numpy as np
import pydantic
from PIL import Image

from fnx.errors import FnxError
from fnx.images.opening import read_rgb
from fnx.images.processor import Resized
from fnx.images.prompts import Placed
from fnx.ops import Backend
from fnx.ple import Table
from fnx.ple.hashing import with_blank_history
from fnx.prefixes.prefix import Prefix
from fnx.storage import digests, staging
from fnx.validation.json_files import Fields, Size, TokenId, read_versioned
from fnx.weights import Weights
from fnx.weights.digests import known_digests, weights_digest
from fnx.weights.formats import orbax_tree

_INDEX = "prefixes.json"
_ARRAYS = "entries"
_IMAGES = "images"
_TEXT_ONLY = 2
_VERSION = 3
_ARITHMETIC = "kernels", "ops", "model", "speculative", "translation"
_ROWS_PER_GATHER = 1024

# The digest of what can change an entry's bits, given whether it has images.
Numerics = Callable[[bool], str]


class _Image(Fields):
  start: Size
  digest: Annotated[str, pydantic.Field(pattern="^[0-9a-f]{64}$")]  # of its resized pixels
  token_side: Annotated[int, pydantic.Field(ge=1)]


class _Entry(Fields):
  drafter: str
  numerics: str
  table_rows: str
  tokens: list[TokenId] = []  # version 1 has them among the arrays
  images: list[_Image] = []
  digest: str = ""  # of the drafter, the tokens and the images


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


def write(folder: Path, weights: Weights, numerics: Numerics, prefixes: Iterable[Prefix]) -> None:
  holds_prefixes(folder)
  prefixes = [prefix for prefix in prefixes if not prefix.salt]  # the others are private
  entries = [
    _Entry(
      drafter=prefix.drafter,
      numerics=numerics(bool(prefix.images)),
      table_rows=_rows_digest(weights.table, prefix.tokens),
      tokens=prefix.tokens.tolist(),
      images=_listed_images(prefix),
      digest=_entry_digest(prefix.drafter, prefix.tokens.tolist(), _listed_images(prefix)),
    ).model_dump(exclude_defaults=True)
    for prefix in prefixes
  ]
  images = {each.image.digest: each.image for prefix in prefixes for each in prefix.images}
  version = _VERSION if images else _TEXT_ONLY  # the lowest that will do, for older releases
  index = {"version": version, "weights": weights_digest(weights), "entries": entries}
  tree = {f"entry{i}": dict(prefix.arrays) for i, prefix in enumerate(prefixes)}
  size = sum(prefix.nbytes for prefix in prefixes)
  with staging.replacing(folder, (_INDEX, _ARRAYS, _IMAGES).__contains__, size) as staged:
    for digest, image in images.items():
      (staged / _IMAGES).mkdir(exist_ok=True)
      Image.fromarray(image.pixels).save(staged / _IMAGES / f"{digest}.png", compress_level=1)
    if tree:
      index |= orbax_tree.write_tree(staged, _ARRAYS, tree).model_dump()
    (staged / _INDEX).write_text(json.dumps(index) + "\n")


def read(folder: Path, weights: Weights, numerics: Numerics) -> list[Prefix]:
  """An entry that must be rebuilt, being damaged or of other numerics, comes without arrays."""
  if not holds_prefixes(folder):
    raise FnxError(f"{folder} holds no prefix cache")
  index, prefixes, damage = staging.read_whole(
    folder, _INDEX, lambda: _read(staging.current(folder), numerics)
  )
  is_of_these_weights = index.weights in known_digests(weights) and all(
    prefix.tokens.max() < weights.config.vocab_size
    and entry.table_rows == _rows_digest(weights.table, prefix.tokens)
    for entry, prefix in zip(index.entries, prefixes, strict=True)
  )
  if not is_of_these_weights:
    raise FnxError(f"the prefix cache in {folder} was made with other weights or another dtype")
  if damage:
    logging.getLogger("fnx").warning("Rebuilding prefixes from their tokens: %s.", damage[0])
  return prefixes


def _read(folder: Path, numerics: Numerics) -> tuple[_Index, list[Prefix], list[FnxError]]:
  index = read_versioned(_Index, (folder / _INDEX).read_bytes(), folder / _INDEX, _VERSION)
  if index.version == 1:
    return index, _of_version_1(folder, index), []
  prefixes = []
  read_image = functools.cache(functools.partial(_read_image, folder))
  damage = []
  try:
    stored = orbax_tree.open_arrays(folder, _ARRAYS, index) if index.digests else {}
  except FnxError as error:
    stored = {}
    damage.append(error)
  for i, entry in enumerate(index.entries):
    if not entry.tokens or entry.digest != _entry_digest(entry.drafter, entry.tokens, entry.images):
      raise FnxError(f"{folder / _INDEX} is damaged at entries.{i}; remove the folder")
    images = tuple(Placed(x.start, read_image(x.digest, x.token_side)) for x in entry.images)
    prefixes.append(prefix := Prefix(np.array(entry.tokens, np.int32), entry.drafter, {}, images))
    is_current = entry.numerics == numerics(bool(images))
    own = {keys[-1]: array for keys, array in stored.items() if keys[0] == f"entry{i}"}
    try:
      if is_current:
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


def _listed_images(prefix: Prefix) -> list[_Image]:
  return [_Image(start=at, digest=x.digest, token_side=x.token_side) for at, x in prefix.images]


def _read_image(folder: Path, digest: str, token_side: int) -> Resized:
  path = folder / _IMAGES / f"{digest}.png"
  with contextlib.suppress(FnxError):
    if (image := Resized(np.asarray(read_rgb(path, path.name)), token_side)).digest == digest:
      return image
  raise FnxError(f"{path} is damaged or missing; remove the folder")


def _entry_digest(drafter: str, tokens: list[int], images: list[_Image]) -> str:
  fields = [drafter, tokens, *(image.model_dump() for image in images)]
  return digests.of_parts([json.dumps(fields).encode()])


def _rows_digest(table: Table, tokens: np.ndarray) -> str:
  """The table rows that `tokens` read."""
  span = table.config.ngram_size - 1
  started = with_blank_history(table.config, tokens)
  starts = range(0, len(tokens), _ROWS_PER_GATHER)
  return digests.of_parts(
    table.gather(started[i : i + span + _ROWS_PER_GATHER]).tobytes() for i in starts
  )


def numerics_digest(weights: Weights, backend: Backend, changes: str) -> str:
  """Whatever else can change a bit: the config, fnx's code, and for some back ends the machine."""
  package = Path(__file__).parents[1]
  sources = [path for part in _ARITHMETIC for path in (package / part).rglob("*.py")]
  kind = backend.arithmetic or (backend.name, _machine(weights))
  facts = weights.config, kind, backend.build, changes
  return digests.of_parts([repr(facts).encode(), *(path.read_bytes() for path in sorted(sources))])


def _machine(weights: Weights) -> tuple[Any, ...]:
  device = jax.devices()[0]
  return (
    jax.__version__,
    jaxlib.__version__,
    os.environ.get("XLA_FLAGS"),
    platform.machine(),
    np.show_config("dicts")["SIMD Extensions"],
    device.platform,
    device.device_kind,
    jax.device_count(),
    weights.mesh and weights.mesh.size,
  )
