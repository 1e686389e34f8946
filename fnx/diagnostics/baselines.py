"""One model's side of a comparison, on disk.

`positions.bin` has a record for each position, with the fields of `Layout.dtype`, so it takes
4 bytes for each id of the vocabulary. `baseline.json` has the layout, the timings and the digest.
Version 2 adds what computed it.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

from fnx.diagnostics import harness
from fnx.diagnostics.observations import Layout, Observed
from fnx.diagnostics.speeds import Timings
from fnx.errors import FnxError
from fnx.memory.size_classes import SCORE_CHUNK
from fnx.storage import digests, staging
from fnx.storage.files import OpenFile
from fnx.validation.json_files import Fields, TokenId, read_versioned

_INDEX = "baseline.json"
_POSITIONS = "positions.bin"
_VERSION = 2

_Count = Annotated[int, pydantic.Field(ge=1, le=2**24)]
_Small = Annotated[int, pydantic.Field(ge=1, le=2**12)]


class _Pass(Fields):
  prefill_s: float
  decode_s: float
  prefill_tok_s: float
  decode_tok_s: float
  tokens_per_round: float
  reply: list[TokenId]


class Sizes(Fields):
  """In bytes."""

  weights: int  # the draft head's and the parts' too
  table: int
  state: int  # of one sequence that fills the context


class Origin(Fields):
  """What computed one side of a comparison. A baseline of version 1 does not say."""

  backend: str | None = None
  arithmetic: int | None = None
  in_xla: list[str] = []
  has_parts: bool = False
  sizes: Sizes | None = None


class _Index(Fields):
  version: int
  origin: Origin = Origin()
  context: _Count
  blocks: list[str]
  layers: _Small
  experts: _Count
  routed: _Small
  vocabulary: _Count
  prompt: list[TokenId]
  passes: list[_Pass]
  digest: digests.FileDigest


def is_baseline(folder: Path) -> bool:
  return (staging.current(folder) / _INDEX).is_file()


def check_target(folder: Path) -> None:
  if not (staging.is_unused(folder) or is_baseline(folder)):
    raise FnxError(f"{folder} exists, and is neither an empty folder nor a baseline")


def write(
  folder: Path,
  steps: Iterable[Observed],
  origin: Origin,
  context: int,
  timings: Timings | None,
  nbytes: int,
) -> None:
  """`steps` is not empty. `nbytes` is as much of their size as is known beforehand."""
  check_target(folder)
  with staging.replacing(folder, {_INDEX, _POSITIONS}.__contains__, nbytes) as staged:
    with (staged / _POSITIONS).open("wb") as file:
      for step in steps:
        file.write(step.rows.data)
    timed = zip(timings.trial.passes, timings.replies, strict=True) if timings else ()
    index = _Index(
      version=_VERSION,
      origin=origin,
      context=context,
      **step.layout._replace(blocks=list(step.layout.blocks))._asdict(),  # type: ignore[arg-type]
      prompt=timings.prompt if timings else [],
      passes=[_Pass(**measured, reply=reply) for measured, reply in timed],
      digest=digests.of_file(OpenFile(staged / _POSITIONS)),
    )
    (staged / _INDEX).write_text(index.model_dump_json())


def read_index(folder: Path) -> _Index:
  if not is_baseline(folder):
    raise FnxError(f"{folder} is not a saved baseline: it has no {_INDEX}")
  data = (staging.current(folder) / _INDEX).read_bytes()
  return read_versioned(_Index, data, folder / _INDEX, _VERSION)


class Baseline:
  def __init__(self, folder: Path) -> None:
    def open_both() -> tuple[_Index, OpenFile]:
      return read_index(folder), OpenFile(staging.current(folder) / _POSITIONS)

    index, self._file = staging.read_whole(folder, _INDEX, open_both)
    digests.check_file(self._file, index.digest)
    self.origin = index.origin
    self.context = index.context
    sizes = index.layers, index.experts, index.routed, index.vocabulary
    self.layout = Layout(tuple(index.blocks), *sizes)
    self.positions, rest = divmod(self._file.size, self.layout.dtype.itemsize)
    if rest or not self.positions:
      raise FnxError(f"{folder} is damaged: {_POSITIONS} does not fit {_INDEX}")
    self.timings = _timings(index)

  def steps(self) -> Iterator[Observed]:
    size = self.layout.dtype.itemsize
    for start in range(0, self.positions, SCORE_CHUNK):
      count = min(SCORE_CHUNK, self.positions - start)
      rows = np.frombuffer(self._file.read(start * size, count * size), self.layout.dtype)
      offsets = rows["place"]["offset"]
      if offsets.max() >= self.context:
        raise FnxError(f"the baseline is damaged: it has a window longer than {self.context}")
      for first, stop in itertools.pairwise(sorted({0, *np.flatnonzero(offsets == 0), count})):
        yield Observed(self.layout, rows[first:stop])


def _timings(index: _Index) -> Timings | None:
  trial = harness.Trial([each.model_dump(exclude={"reply"}) for each in index.passes])
  replies = [each.reply for each in index.passes]
  if len(replies) % 2:
    raise FnxError("the baseline is damaged: its passes do not come in pairs")
  return Timings(index.prompt, trial, replies) if replies else None
