"""The version of fnx's arithmetic, and the hashes by which a machine shows that it has it."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FILE = Path(__file__).parents[1] / "bundled/bits.json"

Hashes = dict[str, str]


class Bits(NamedTuple):
  version: int
  ops: Hashes  # by op and format, from `kernels/cpu/probes.cc`
  calls: Hashes  # the same through a back end, from `probes.py`
  model: Hashes  # of the bundled model's results, from `diagnostics/bits.py`


@functools.cache
def bundled() -> Bits:
  return Bits(**json.loads(FILE.read_text()))


def digest(values: Any) -> str:
  """The first 16 digits of the SHA-256 of an array's little-endian bytes."""
  array = np.asarray(values)
  ordered = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
  return hashlib.sha256(ordered.data).hexdigest()[:16]


def differing(found: Hashes, expected: Hashes) -> list[str]:
  return [name for name in {**expected, **found} if found.get(name) != expected.get(name)]


def describe(version: int | None) -> str:
  return "bits of its own" if version is None else f"arithmetic {version}"
