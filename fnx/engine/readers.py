"""Giving each `Read` the activations of the tokens that a request has kept."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fnx.engine.vision import Tower
from fnx.errors import FnxError
from fnx.images.prompts import Encoded
from fnx.model import FlashNext, Read
from fnx.model.parts import matches, with_optional_last
from fnx.ple import Table
from fnx.weights.tree import TOWER, TRUNK, table_prefixes

_ROW_IDS = "row_ids"
_OF_A_PROMPT = "tokens", "image_indices"


class Reading(NamedTuple):
  read: Read
  name: str
  positions: np.ndarray
  values: np.ndarray
  row: int = 0  # of the step


class Readers:
  """One engine's. Its `model` only collects, since a step does not know yet what will be kept."""

  def __init__(self, model: FlashNext, tower: Tower) -> None:
    self._config = model.config
    self._tower = tower
    self._reads = model.parts.reads
    self._of_the_host = {x: read for x, read in self._reads.items() if _is_known_to_the_host(x)}
    self._row_names = [x.removeprefix(TRUNK) + _ROW_IDS for x in table_prefixes(model.config)]
    for pattern in self._of_the_host:
      names = tower.activation_names if pattern.startswith(TOWER) else self._row_names
      if not any(matches(pattern, name) for name in (*names, *_OF_A_PROMPT)):
        raise FnxError(f"no activation is named {pattern}; see docs/porting.md")
    self.collected: list[Reading] = []
    of_steps = (x for x in self._reads if x not in self._of_the_host)
    collecting = {pattern: self._collector(self._reads[pattern]) for pattern in of_steps}
    self.model = model.clone(parts=model.parts.with_reads(collecting))

  def __bool__(self) -> bool:
    return bool(self._reads)

  def calls(
    self, collected: list[Reading], request_id: int, table: Table, fed: Encoded, start: int
  ) -> Iterator[Callable[[], None]]:
    """For a row's step, after which its state holds `fed`. The tokens from `start` on are new."""
    readings = [*self._from_the_host(table, fed, start), *(self._kept(x, fed) for x in collected)]
    for read, name, positions, values, _ in readings:
      if len(positions):
        function = with_optional_last(read.function, 4)
        yield functools.partial(function, name, positions, values, request_id)

  def _collector(self, read: Read) -> Read:
    def collect(name: str, positions: np.ndarray, values: np.ndarray, row: int) -> None:
      self.collected.append(Reading(read, name, positions, values, row))

    return Read(collect)

  def _kept(self, reading: Reading, fed: Encoded) -> Reading:
    is_kept = reading.positions < len(fed) - reading.name.startswith("mtp.")
    values = reading.values[is_kept]
    if reading.name.endswith(".indexer.scores"):  # the others only fill the cache
      values = values[:, : -(-len(fed) // self._config.indexer_compress_ratio)]
    return reading._replace(positions=reading.positions[is_kept], values=values)

  def _from_the_host(self, table: Table, fed: Encoded, start: int) -> Iterator[Reading]:
    if not self._of_the_host:
      return
    positions = np.arange(start, len(fed), dtype=np.int32)
    found = [("tokens", positions, fed.tokens[start:])]
    first = max(start - self._config.ngram_size, 0)
    row_ids = table.row_ids(fed.tokens[first:])[start - first :]
    found += [(name, positions, row_ids[:, i]) for i, name in enumerate(self._row_names)]
    for placed in fed.images:
      inside = positions[(positions >= placed.start) & (positions < placed.stop)]
      found.append(("image_indices", inside, inside))
      if placed.start >= start and any(x.startswith(TOWER) for x in self._of_the_host):
        tokens = np.arange(placed.start, placed.stop, dtype=np.int32)
        for name, rows in self._tower.activations(placed.image).items():
          found.append((name, tokens.repeat(len(rows) // len(tokens)), rows))
    for name, own, values in found:
      reads = (read for x, read in self._of_the_host.items() if matches(x, name))
      yield from (Reading(read, name, own.copy(), values.copy()) for read in reads)


def _is_known_to_the_host(pattern: str) -> bool:
  return pattern in _OF_A_PROMPT or pattern.startswith(TOWER) or pattern.endswith(f".{_ROW_IDS}")
