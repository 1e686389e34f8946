"""Running given tokens through the model, for their logits or their log-probabilities."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from fnx.engine.chunks import Chunks, padded
from fnx.engine.programs import Programs, StepResult
from fnx.engine.vision import stacked
from fnx.images.prompts import Encoded
from fnx.memory.size_classes import capacity_for, power_of_two, width_for
from fnx.model import Params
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
  backend: str = dataclasses.field(default="", compare=False)  # as in a `Generation`
  arithmetic: int | None = dataclasses.field(default=None, compare=False)

  def __repr__(self) -> str:
    return f"Scores({len(self.tokens)} tokens, log-probability {sum(self.logprobs):.4f})"


def logits(programs: Programs, params: Params, prompt: Encoded, chunk: int) -> np.ndarray:
  out = np.empty((len(prompt), programs.model.config.vocab_size), np.float32)
  with token_bar("scoring", len(prompt)) as bar:
    for start, (count,), step in _steps(programs, params, [prompt], width_for(len(prompt), chunk)):
      out[start : start + count] = np.asarray(step.output.logits)[0, :count]
      bar.update(count)
  return out


def logprobs(
  programs: Programs, params: Params, sequences: Sequence[Encoded], top: int, width: int
) -> list[Scores]:
  """Sequences of like lengths share their steps."""
  backend = programs.backend
  scores = [
    Scores(each.tokens.tolist(), [], [], backend.name, backend.arithmetic) for each in sequences
  ]
  order = sorted(range(len(sequences)), key=lambda i: len(sequences[i]))
  width = min(width, power_of_two(len(sequences)), _TOKENS_PER_STEP)
  with token_bar("scoring", sum(len(each) - 1 for each in sequences)) as bar:
    while order:
      longest = len(sequences[order[-1]])
      rows = min(width, max(_CACHED_TOKENS // capacity_for(longest), 1))
      group = [order.pop() for _ in range(min(rows, len(order)))]
      fed = [sequences[i].cut(len(sequences[i]) - 1) for i in group]
      fed += [fed[0].cut(0)] * (rows - len(group))
      chunk = width_for(longest, _TOKENS_PER_STEP // rows)
      for start, counts, step in _steps(programs, params, fed, chunk):
        targets = np.zeros((rows, chunk), np.int32)
        for row, i in enumerate(group):
          targets[row, : counts[row]] = sequences[i].tokens[start + 1 : start + 1 + counts[row]]
        with programs.turn:
          found = jax.device_get(programs.logprobs(step.output.logits, targets, top))
        for row, i in enumerate(group):
          chosen, likeliest = found.listed(row, counts[row], top)
          scores[i].logprobs.extend(chosen)
          scores[i].top_logprobs.extend(likeliest)
        bar.update(sum(counts))
  return scores


def _steps(
  programs: Programs, params: Params, sequences: Sequence[Encoded], chunk: int
) -> Iterator[tuple[int, list[int], StepResult]]:
  """Each step's first position, each row's count of tokens in it, and its result."""
  longest = max(map(len, sequences))
  with programs.turn:
    sources = [programs.new_source() for _ in sequences]
    state = programs.start(Decoder(programs.model), capacity_for(longest), len(sources)).state
  rows = [Chunks(x.tokens, source, chunk) for x, source in zip(sequences, sources, strict=True)]
  feeds = list(map(programs.new_feed, sequences))
  for start in range(0, longest, chunk):
    with programs.turn:
      taken = [
        feed.take(start, row.stop(start), chunk) for feed, row in zip(feeds, rows, strict=True)
      ]
    with programs.turn, interrupts.held():
      pairs = [padded(row.take(start), chunk) for row in rows]
      tokens, counts = map(np.concatenate, zip(*pairs, strict=True))
      state, step = programs.score(params, state, tokens, counts, sources, stacked(taken))
    for source, is_finite, count in zip(
      sources, np.asarray(step.output.finite), counts, strict=True
    ):
      if not is_finite[:count].all():
        raise step.failure(start + int(np.argmin(is_finite)), source)
    yield start, counts.tolist(), step
