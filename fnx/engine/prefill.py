"""Feeding one prompt a piece at a time, from the longest saved prefix."""

import dataclasses

import jax
import numpy as np

from fnx.engine import rows
from fnx.engine.prefix_cache import Prefix, PrefixCache
from fnx.engine.programs import Programs, padded, width_for
from fnx.engine.progress import token_bar
from fnx.engine.seats import capacity_of
from fnx.engine.ticket import Job, failure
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


class Prefill:
  def __init__(self, setup: Setup, job: Job) -> None:
    self._setup, self.job = setup, job
    prompt = job.request.prompt
    if saved := setup.prefixes.longest(prompt, setup.drafter_name):
      job.cached_tokens = len(saved.tokens)
      self.context = jax.device_put(rows.fit(setup.decoder, saved.arrays, capacity_of(job)))
    else:
      self.context = setup.programs.start(setup.decoder, capacity_of(job))
    planned = setup.prefixes.frontiers(len(prompt), job.cached_tokens)
    self._frontiers = planned if setup.prefixes.budget else planned[-1:]
    self._width = width_for(len(prompt), setup.chunk)

  @property
  def finished(self) -> bool:
    return not self._frontiers

  def step(self) -> None:
    """Feeds one piece, which ends no later than the next frontier."""
    setup, job, prompt = self._setup, self.job, self.job.request.prompt
    start = job.cached_tokens + job.prefilled_tokens
    stop = min(start + self._width, self._frontiers[0])
    piece = padded(prompt[start:stop], self._width)
    ran = setup.programs.prefill(setup.decoder, setup.params, self.context, *piece)
    if not job.prefilled_tokens:  # only now, so that compiling does not count as a wait
      self._bar = token_bar("prefill", len(prompt) - start)
    self.context = ran.outputs
    job.charge("prefill_s", ran)
    job.prefilled_tokens += stop - start
    self._bar.update(stop - start)
    if not np.isfinite(self.context.logits).all():
      job.error = failure(stop - 1, ran.errors.get(0))
    elif stop == self._frontiers[0]:
      setup.remember(prompt[: self._frontiers.pop(0)], self.context)
    if job.done or self.finished:
      self._bar.close()
