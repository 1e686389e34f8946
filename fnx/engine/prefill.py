"""Feeding one prompt a piece at a time, from the longest saved prefix."""

import dataclasses

import jax
import numpy as np

from fnx.engine import rows
from fnx.engine.pieces import Pieces
from fnx.engine.prefix_cache import Prefix, PrefixCache
from fnx.engine.programs import Programs
from fnx.engine.progress import token_bar
from fnx.engine.seats import capacity_of
from fnx.engine.ticket import Job, failure
from fnx.memory.size_classes import width_for
from fnx.model import Params
from fnx.speculative import Context, Decoder


@dataclasses.dataclass(frozen=True)
class Setup:
  """What all the requests of a batch share."""

  programs: Programs
  params: Params
  decoder: Decoder
  drafter_name: str
  prefixes: PrefixCache
  chunk: int

  def remember(self, tokens: np.ndarray, context: Context, row: int = 0) -> None:
    if self.prefixes.budget:
      cut = rows.fit(self.decoder, rows.named(rows.take(context, row)), len(tokens))
      self.prefixes.add(Prefix(tokens.astype(np.int32), self.drafter_name, rows.named(cut)))

  def frontiers(self, length: int, cached: int) -> list[int]:
    planned = self.prefixes.frontiers(length, cached)
    return planned if self.prefixes.budget else planned[-1:]

  def announce(self, job: Job) -> None:
    """Starts the gather for a waiting request's first piece."""
    if not job.announced:
      job.announced = True
      prompt = job.request.prompt
      saved = self.prefixes.longest(prompt, self.drafter_name)
      start = len(saved.tokens) if saved else 0
      if frontiers := self.frontiers(len(prompt), start):
        pieces = Pieces(prompt, job.rows, width_for(len(prompt) - start, self.chunk), frontiers)
        pieces.hint(start, pieces.stop(start))


class Prefill:
  def __init__(self, setup: Setup, job: Job) -> None:
    self._setup = setup
    self.job = job
    prompt = job.request.prompt
    self.capacity = capacity_of(job)
    if saved := setup.prefixes.longest(prompt, setup.drafter_name):
      job.cached_tokens = len(saved.tokens)
      self.context = jax.device_put(rows.fit(setup.decoder, saved.arrays, self.capacity))
    else:
      self.context = setup.programs.start(setup.decoder, self.capacity)
    frontiers = setup.frontiers(len(prompt), job.cached_tokens)
    self._pieces = Pieces(
      prompt, job.rows, width_for(len(prompt) - job.cached_tokens, setup.chunk), frontiers
    )

  @property
  def finished(self) -> bool:
    return self.job.cached_tokens + self.job.prefilled_tokens == len(self.job.request.prompt)

  def step(self) -> None:
    """Feeds one piece."""
    setup = self._setup
    job = self.job
    prompt = self.job.request.prompt
    start = job.cached_tokens + job.prefilled_tokens
    stop, piece = self._pieces.take(start)
    ran = setup.programs.prefill(setup.decoder, setup.params, self.context, *piece, rows=job.rows)
    if not job.prefilled_tokens:  # only now, so that compiling does not count as a wait
      self._bar = token_bar("prefill", len(prompt) - start)
    self.context = ran.outputs
    job.charge("prefill_s", ran)
    job.prefilled_tokens += stop - start
    self._bar.update(stop - start)
    if not np.isfinite(self.context.logits).all():
      job.error = failure(stop - 1, ran)
    elif stop in self._pieces.frontiers:
      setup.remember(prompt[:stop], self.context)
    if job.done or self.finished:
      self._bar.close()
