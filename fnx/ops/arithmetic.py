"""The version of fnx's arithmetic, and the hashes by which a machine shows that it has it."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).parents[1] / "bundled/bits.json"

Hashes = dict[str, str]


class Bits(NamedTuple):
  version: int
  ops: Hashes  # by op and format, from `kernels/cpu/probes.cc`
  model: Hashes  # of the bundled model's results, from `diagnostics/bits.py`


@functools.cache
def bundled() -> Bits:
  return Bits(**json.loads(FILE.read_text()))


def differing(found: Hashes, expected: Hashes) -> list[str]:
  return [name for name in {**expected, **found} if found.get(name) != expected.get(name)]


def describe(version: int | None) -> str:
  return "bits of its own" if version is None else f"arithmetic {version}"
