"""A prefix cache on disk: `prefixes.json`, and the arrays in an Orbax folder."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path

from fnx.engine import fingerprints
from fnx.engine.prefix_cache import Prefix
from fnx.errors import FnxError, check_version, parse_json_object
from fnx.storage import staging
from fnx.weights import Weights
from fnx.weights.formats.orbax_tree import read_tree, write_tree

_INDEX = "prefixes.json"
_ARRAYS = "entries"
_VERSION = 1


def holds_prefixes(folder: Path) -> bool:
  """False for a folder that is absent or empty. One that holds something else is refused."""
  folder = staging.current(folder)
  if (folder / _INDEX).is_file():
    return True
  if folder.exists() and (folder.is_file() or any(folder.iterdir())):
    raise FnxError(f"{folder} exists and is not a prefix cache")
  return False


def write(folder: Path, weights: Weights, backend: str, prefixes: Iterable[Prefix]) -> None:
  holds_prefixes(folder)
  numerics = fingerprints.of_numerics(weights, backend)
  entries = []
  tree = {}
  for i, prefix in enumerate(prefixes):
    rows = fingerprints.of_rows(weights.table, prefix.tokens)
    entries.append({"drafter": prefix.drafter, "numerics": numerics, "table_rows": rows})
    tree[f"entry{i}"] = {"tokens": prefix.tokens, "arrays": dict(prefix.arrays)}
  index = {"version": _VERSION, "weights": fingerprints.of_weights(weights), "entries": entries}
  with staging.replacing(folder, (_INDEX, _ARRAYS).__contains__) as staged:
    index["sizes"] = write_tree(staged, _ARRAYS, tree) if tree else {}
    (staged / _INDEX).write_text(json.dumps(index, indent=2) + "\n")


def read(folder: Path, weights: Weights, backend: str) -> list[tuple[Prefix, bool]]:
  """Each entry, and whether its arrays have the bits that this process would compute."""
  if not holds_prefixes(folder):
    raise FnxError(f"{folder} holds no prefix cache")
  folder = staging.current(folder)
  index = parse_json_object((folder / _INDEX).read_bytes(), str(folder / _INDEX))
  check_version(folder, index.get("version"), _VERSION)
  foreign = FnxError(f"the prefix cache in {folder} was made with other weights or another dtype")
  digests = itertools.chain(
    [fingerprints.of_weights(weights)], fingerprints.earlier_digests(weights)
  )
  if not any(digest == index.get("weights") for digest in digests):
    raise foreign

  numerics = fingerprints.of_numerics(weights, backend)
  found = []
  try:
    tree = read_tree(folder, _ARRAYS, index["sizes"]) if index["entries"] else {}
    for i, entry in enumerate(index["entries"]):
      prefix = Prefix(drafter=entry["drafter"], **tree[f"entry{i}"])
      if entry["table_rows"] != fingerprints.of_rows(weights.table, prefix.tokens):
        raise foreign
      found.append((prefix, entry["numerics"] == numerics))
  except (KeyError, TypeError) as error:
    raise FnxError(f"{folder / _INDEX} is damaged at {error}") from error
  return found
