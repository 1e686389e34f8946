"""Sequences of requests to a pool."""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import pydantic

from fnx.config import Config
from fnx.errors import FnxError, check_integer, check_version
from fnx.memory.pool import Pool
from fnx.storage.paths import read_input, user_path
from fnx.storage.staging import write_file
from fnx.validation.arguments import checked
from fnx.validation.json_files import Fields, Size, parse_object, typed

_VERSION_KEY = "fnx_memory_trace_version"
_VERSION = 1


class _Stored(Fields):
  events: list[Annotated[tuple[Literal["alloc", "release", "step"], Size], pydantic.Strict(False)]]


@dataclasses.dataclass
class Trace:
  """Allocations to replay on a `Pool`.

  Events ("alloc", bytes), ("release", n) for the nth alloc from 0, and ("step", tokens).
  """

  events: list[tuple[str, int]] = dataclasses.field(default_factory=list, init=False)
  _count: int = dataclasses.field(default=0, init=False, repr=False)
  _live: set[int] = dataclasses.field(default_factory=set, init=False, repr=False)

  def alloc(self, nbytes: int) -> int:
    """Returns the number that `release` takes."""
    check_integer("nbytes", nbytes, 1)
    self.events.append(("alloc", int(nbytes)))
    self._live.add(self._count)
    self._count += 1
    return self._count - 1

  def release(self, number: int) -> None:
    if number not in self._live:
      raise FnxError(f"allocation {number!r} is not live")
    self._live.remove(number)
    self.events.append(("release", int(number)))

  def step(self, tokens: int) -> None:
    """Marks the end of a step, with the length of the context by then."""
    check_integer("tokens", tokens, 0)
    self.events.append(("step", int(tokens)))

  def replay(self, pool: Pool) -> list[tuple[int, int]]:
    """Returns each step's tokens, and the bytes that the pool had reserved by its end."""
    blocks = []
    curve = []
    for kind, value in self.events:
      if kind == "alloc":
        blocks.append(pool.alloc(value))
      elif kind == "release":
        pool.release(blocks[value])
      else:
        curve.append((value, pool.reserved))
    return curve

  @checked
  def save(self, path: str | os.PathLike[str]) -> None:
    write_file(
      user_path(path), json.dumps({_VERSION_KEY: _VERSION, "events": self.events}).encode()
    )

  @classmethod
  @checked
  def load(cls, path: str | os.PathLike[str]) -> Self:
    stored = parse_object(read_input(path), path)
    trace = cls()
    if _VERSION_KEY not in stored:
      raise FnxError(f"{path} is not a memory trace")
    check_version(path, stored[_VERSION_KEY], _VERSION)
    actions = {"alloc": trace.alloc, "release": trace.release, "step": trace.step}
    for index, (kind, value) in enumerate(typed(_Stored, stored, path).events):
      try:
        actions[kind](value)
      except FnxError as error:
        raise FnxError(f"{path} is damaged at events.{index}: {error}") from error
    return trace


@checked
def prefill_trace(config: Config, turns: int | Sequence[int], micro_batch: int) -> Trace:
  """What a llama.cpp fork's sparse attention asks for, as turns of these lengths are prefilled."""
  check_integer("micro_batch", micro_batch, 1)
  trace = Trace()
  keys = 0
  for turn in turns if isinstance(turns, Sequence) else [turns]:
    check_integer("the length of a turn", turn, 1)
    for start in range(0, turn, micro_batch):
      queries = min(micro_batch, turn - start)
      keys += queries
      held = [trace.alloc(nbytes) for nbytes in _buffers(config, keys, queries)]
      for number in reversed(held):
        trace.release(number)
      trace.step(keys)
  return trace


def _buffers(config: Config, keys: int, queries: int) -> tuple[int, ...]:
  """Every attention layer asks for the same seven, so one layer's stand for all."""
  selected = config.indexer_budget + config.indexer_compress_ratio - 1
  groups = -(-queries // 4)
  packed = 2 * config.head_dim * config.num_key_value_heads * keys
  block_ids = 16 * groups * selected
  masks = 8 * groups * selected
  counts = 4 * groups
  sorted_rows = 4 * queries * selected
  flags = 4 * queries
  return packed, packed, block_ids, masks, counts, sorted_rows, flags
