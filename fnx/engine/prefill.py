"""Feeding prompts a chunk at a time, with the table's rows kept one step ahead of them."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnx.engine.drafting import Drafting
from fnx.engine.programs import Programs, StepResult
from fnx.engine.request import Request
from fnx.engine.steps import Fed
from fnx.engine.vision import ImageFeed
from fnx.memory.size_classes import step_widths, width_for
from fnx.model.readings import NO_EXPERT
from fnx.model.step import NO_REPLY
from fnx.ple.hashing import with_blank_history
from fnx.speculative import Context


class Chunk(NamedTuple):
  start: int
  stop: int
  width: int  # of its step, with the padding


def chunks_of(start: int, stop: int, most: int, streams_experts: bool) -> Iterator[Chunk]:
  """Where experts are streamed, another step costs more than any padding."""
  widths = step_widths(most) if streams_experts else [width_for(stop - start, most)]
  for first in range(start, stop, widths[-1]):
    count = min(widths[-1], stop - first)
    yield Chunk(first, first + count, min(width for width in widths if width >= count))


@dataclasses.dataclass(frozen=True)
class Prefill:
  request: Request
  images: ImageFeed
  frontiers: Sequence[int] = ()  # where its state is saved. No chunk crosses one.
  reply_start: int = NO_REPLY
  replay: np.ndarray | None = None  # [T, layers, K]
  chunks: collections.deque[Chunk] = dataclasses.field(default_factory=collections.deque)  # to feed

  def hint(self, start: int, stop: int) -> None:
    table = self.request.source.table
    history = table.config.ngram_size - 1
    if table.options.prefetch != "off" and table.config.ple_layer_ids and stop > start:
      tokens = self.request.prompt.tokens[max(start - history, 0) : stop]
      self.request.source.hint(with_blank_history(table.config, tokens)[start - stop - history :])

  def advance_images(self) -> bool:
    """Runs one stage of the tower that the next chunk waits for, if there is any."""
    if stage := self.images.advance(self.chunks[0].start, self.chunks[0].stop):
      self.request.charge("prefill_s", stage)
    return bool(stage)

  def take(self) -> tuple[Fed, np.ndarray]:
    """The next chunk, and the tokens that follow its own. The gather for the one after begins."""
    start, stop, width = self.chunks.popleft()
    if self.request.source.table.options.prefetch == "across" or stop not in self.frontiers:
      self.hint(start, stop)  # on its own, so that this step need not wait for the next one's rows
      self.hint(start, self.chunks[0].stop if self.chunks else stop)
    tokens = self.request.prompt.tokens
    fed = Fed(
      tokens=_padded(tokens[start:stop], width),
      counts=np.array([stop - start], np.int32),
      images=self.images.take(start, stop, width),
      reply_start=np.array([self.reply_start], np.int32),
      replay=None if self.replay is None else _padded(self.replay[start:stop], width, NO_EXPERT),
    )
    return fed, _padded(tokens[start + 1 : stop + 1], width)


def feed(
  programs: Programs,
  drafting: Drafting,
  context: Context,
  rows: Sequence[Prefill],
  all_logits: bool,
) -> tuple[Context, StepResult]:
  """One step, for the first rows of the context. Each request records its own part."""
  taken = [row.take() for row in rows]
  if any(fed.images for fed, _ in taken):
    text = programs.tower.no_images(taken[0][1].shape[1])
    taken = [(fed._replace(images=fed.images or text), following) for fed, following in taken]
  spare = len(context.logits) - len(rows)
  fed, following = jax.tree.map(lambda *x: np.concatenate(x + x[:1] * spare), *taken)
  fed.counts[len(rows) :] = 0
  sources = programs.numbers([row.request.source for row in [*rows] + [rows[0]] * spare])
  context, step = programs.prefill(drafting, context, fed, sources, all_logits)
  found: Any = None
  if (settings := rows[0].request.settings).echo:
    found = jax.device_get(programs.logprobs(step.output.logits, following, settings.logprobs or 0))
  for i, row in enumerate(rows):
    row.request.charge("prefill_s", step)
    row.request.record_chunk(step, found, i, int(fed.counts[i]))
  return context, step


def _padded(values: np.ndarray, width: int, filling: int = 0) -> np.ndarray:
  row = np.full((1, width, *values.shape[1:]), filling, np.int32)
  row[0, : len(values)] = values
  return row
