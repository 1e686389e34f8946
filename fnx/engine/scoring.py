"""Running given tokens through the model, for their logits or their log-probabilities."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fnx.config import Config
from fnx.engine.chunks import Chunks, padded
from fnx.engine.programs import Programs, StepResult
from fnx.engine.results import routing_of
from fnx.engine.vision import stacked
from fnx.errors import FnxError, check_integer
from fnx.images.prompts import Encoded
from fnx.memory.size_classes import capacity_for, power_of_two, width_for
from fnx.model import Params
from fnx.model.readings import NO_EXPERT
from fnx.model.step import check_replay
from fnx.programs.progress import token_bar
from fnx.speculative import Decoder
from fnx.speculative.logprobs import TopLogprobs
from fnx.system import interrupts

_TOKENS_PER_STEP = 256  # of all its rows. Their logits take 250 MB at the published size.
_CACHED_TOKENS = 2**15  # the rows of a step hold no more, unless there is only one


@dataclasses.dataclass(frozen=True)
class Scores:
  """A prompt's log-probabilities.

  `logprobs[i]` is that of `tokens[i + 1]`, given those before it. The first token has none.
  """

  tokens: list[int]
  logprobs: list[float]
  top_logprobs: list[TopLogprobs]
  backend: str = dataclasses.field(default="", compare=False)  # these are as in a `Generation`
  arithmetic: int | None = dataclasses.field(default=None, compare=False)
  experts: np.ndarray | None = dataclasses.field(default=None, compare=False)
  table_rows: np.ndarray | None = dataclasses.field(default=None, compare=False)
  request_id: int = dataclasses.field(default=0, compare=False)

  def __repr__(self) -> str:
    return f"Scores({len(self.tokens)} tokens, log-probability {sum(self.logprobs):.4f})"


@dataclasses.dataclass(frozen=True)
class Given:
  """A sequence to run, and what else is known of it."""

  prompt: Encoded
  request_id: int
  reply_start: int
  replay: np.ndarray | None  # [T, layers, K]

  @classmethod
  def of(
    cls, programs: Programs, prompt: Encoded, reply_start: int | None, replay: Any = None
  ) -> "Given":
    if reply_start is not None:
      check_integer("reply_start", reply_start, 0, len(prompt))
    if replay is not None:
      replay = _checked_replay(programs.model.config, np.asarray(replay), len(prompt) - 1)
    start = len(prompt) if reply_start is None else reply_start
    return cls(prompt, programs.new_request_id(), start, replay)

  def cut(self, length: int) -> "Given":
    return dataclasses.replace(self, prompt=self.prompt.cut(length))


def logits(programs: Programs, given: Given, chunk: int) -> np.ndarray:
  length = len(given.prompt)
  out = np.empty((length, programs.model.config.vocab_size), np.float32)
  with token_bar("scoring", length) as bar:
    for start, (count,), step in _steps(
      programs, programs.params, [given], width_for(length, chunk)
    ):
      out[start : start + count] = np.asarray(step.output.logits)[0, :count]
      bar.update(count)
  return out


def logprobs(
  programs: Programs, sequences: Sequence[Given], top: int, width: int, routing: bool
) -> list[Scores]:
  """Sequences of like lengths share their steps."""
  backend = programs.backend
  params = programs.params
  lengths = [len(each.prompt) for each in sequences]
  scores = [
    Scores(
      x.prompt.tokens.tolist(), [], [], backend.name, backend.arithmetic, None, None, x.request_id
    )
    for x in sequences
  ]
  experts: list[list[np.ndarray]] = [[] for _ in sequences]
  order = sorted(range(len(sequences)), key=lengths.__getitem__)
  width = min(width, power_of_two(len(sequences)), _TOKENS_PER_STEP)
  with token_bar("scoring", sum(lengths) - len(lengths)) as bar:
    while order:
      longest = lengths[order[-1]]
      rows = min(width, max(_CACHED_TOKENS // capacity_for(longest), 1))
      group = [order.pop() for _ in range(min(rows, len(order)))]
      fed = [sequences[i].cut(lengths[i] - 1) for i in group]
      fed += [fed[0].cut(0)] * (rows - len(group))
      chunk = width_for(longest, _TOKENS_PER_STEP // rows)
      for start, counts, step in _steps(programs, params, fed, chunk):
        targets = np.zeros((rows, chunk), np.int32)
        for row, i in enumerate(group):
          targets[row, : counts[row]] = scores[i].tokens[start + 1 : start + 1 + counts[row]]
        with programs.turn:
          found = jax.device_get(programs.logprobs(step.output.logits, targets, top))
        for row, i in enumerate(group):
          chosen, likeliest = found.listed(row, counts[row], top)
          scores[i].logprobs.extend(chosen)
          scores[i].top_logprobs.extend(likeliest)
          if routing:
            experts[i].append(np.asarray(step.output.experts)[row, : counts[row]])
        bar.update(sum(counts))
  if not routing:
    return scores
  pairs = zip(scores, experts, strict=True)
  return [dataclasses.replace(x, **routing_of(programs.table, x.tokens, own)) for x, own in pairs]


def _steps(
  programs: Programs, params: Params, sequences: Sequence[Given], chunk: int
) -> Iterator[tuple[int, list[int], StepResult]]:
  """Each step's first position, each row's count of tokens in it, and its result."""
  prompts = [each.prompt for each in sequences]
  longest = max(map(len, prompts))
  with programs.turn:
    sources = [programs.new_source() for _ in sequences]
    state = programs.start(
      Decoder(programs.model), params, capacity_for(longest), len(sources)
    ).state
  rows = [Chunks(x.tokens, source, chunk) for x, source in zip(prompts, sources, strict=True)]
  feeds = list(map(programs.new_feed, prompts))
  reply_starts = np.array([each.reply_start for each in sequences], np.int32)
  for start in range(0, longest, chunk):
    with programs.turn:
      taken = [
        feed.take(start, row.stop(start), chunk) for feed, row in zip(feeds, rows, strict=True)
      ]
    with programs.turn, interrupts.held():
      pairs = [padded(row.take(start), chunk) for row in rows]
      tokens, counts = map(np.concatenate, zip(*pairs, strict=True))
      known = stacked(taken), reply_starts, _replayed(sequences, start, chunk)
      state, step = programs.score(params, state, tokens, counts, sources, *known)
    for row, (given, source) in enumerate(zip(sequences, sources, strict=True)):
      if not (is_finite := np.asarray(step.output.finite)[row, : counts[row]]).all():
        raise step.failure(start + int(np.argmin(is_finite)), source)
      if programs.readers and counts[row]:
        fed = given.prompt.cut(start + counts[row])
        found = step.readings_of(row), given.request_id, source.table
        for call in programs.readers.calls(*found, fed, start):
          call()
    yield start, counts.tolist(), step


def _replayed(sequences: Sequence[Given], start: int, chunk: int) -> np.ndarray | None:
  """[B, chunk, layers, K]."""
  if sequences[0].replay is None:
    return None
  experts = np.full((len(sequences), chunk, *sequences[0].replay.shape[1:]), NO_EXPERT, np.int32)
  for row, given in zip(experts, sequences, strict=True):
    own = np.asarray(given.replay)[start : start + chunk]
    row[: len(own)] = own
  return experts


def _checked_replay(config: Config, experts: np.ndarray, tokens: int) -> np.ndarray:
  check_replay(config, (tokens,), experts)
  is_known = (experts >= 0) & (experts < config.num_experts)
  if not (is_known.all(-1) | (experts == NO_EXPERT).all(-1)).all():
    raise FnxError(
      f"replay must hold ids from 0 to {config.num_experts - 1}, or {NO_EXPERT} for all of a"
      " token's experts in a layer that is left to the router"
    )
  return experts
