"""Feeding prompts a chunk at a time, with the table's rows kept one step ahead of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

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


@dataclasses.dataclass(frozen=True)
class Prefill:
  """Of a request's prompt up to `length`."""

  request: Request
  images: ImageFeed
  length: int
  most: int  # tokens in a chunk
  frontiers: Sequence[int] = ()  # no chunk crosses one
  cached: int | None = None  # where they begin. Without it, every step has the width `most`.
  streams_experts: bool = False  # so that another step costs more than any padding
  reply_start: int = NO_REPLY
  replay: np.ndarray | None = None  # [T, layers, K]

  @property
  def position(self) -> int:
    return self.request.cached_tokens + self.request.prefilled_tokens

  def width(self, start: int) -> int:
    """Of the step at `start`. A short stretch between two frontiers gets a narrow one."""
    if self.cached is None:
      return self.most
    if self.streams_experts:
      left = self._next_frontier(start) - start
      return next((width for width in step_widths(self.most) if width >= left), self.most)
    first = max([self.cached, *(at for at in self.frontiers if at <= start)])
    return width_for(self._next_frontier(start) - first, self.most)

  def stop(self, start: int) -> int:
    return min(start + self.width(start), self._next_frontier(start))

  def _next_frontier(self, start: int) -> int:
    return min([self.length, *(at for at in self.frontiers if at > start)])

  def hint(self, start: int, stop: int) -> None:
    table = self.request.source.table
    history = table.config.ngram_size - 1
    if table.options.prefetch != "off" and table.config.ple_layer_ids and stop > start:
      tokens = self.request.prompt.tokens[max(start - history, 0) : stop]
      self.request.source.hint(with_blank_history(table.config, tokens)[start - stop - history :])

  def advance_images(self) -> StepResult | None:
    """Runs one stage of the tower that the next chunk waits for, if there is any."""
    return self.images.advance(self.position, self.stop(self.position))

  def take(self) -> tuple[Fed, np.ndarray]:
    """The next chunk, and the tokens that follow its own. The gather for the one after begins."""
    start = self.position
    stop = self.stop(start)
    width = self.width(start)
    if self.request.source.table.options.prefetch == "across" or stop not in self.frontiers:
      self.hint(start, stop)  # on its own, so that this step need not wait for the next one's rows
      self.hint(start, self.stop(stop))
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
