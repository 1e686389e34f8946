"""Running given tokens through the model, for their logits or their log-probabilities."""

import dataclasses
from typing import Any

import numpy as np

from fnx.config import Config
from fnx.engine.drafting import Drafting
from fnx.engine.prefill import Chunk, Prefill, feed
from fnx.engine.programs import Programs
from fnx.engine.request import Request
from fnx.engine.settings import Completed
from fnx.errors import FnxError, check_integer
from fnx.images.prompts import Encoded
from fnx.memory.size_classes import capacity_for, power_of_two, width_for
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


class Scoring:
  """One call's sequences. Each is a request that is only prefilled."""

  def __init__(self, programs: Programs, settings: Completed) -> None:
    self._programs = programs
    self._settings = settings
    self._drafting = Drafting(Decoder(programs.model), programs.params, programs.params)
    self._rows: list[Prefill] = []

  def add(self, prompt: Encoded, reply_start: int | None, replay: Any = None) -> None:
    reply_start = len(prompt) if reply_start is None else reply_start
    check_integer("reply_start", reply_start, 0, len(prompt))
    if replay is not None:
      replay = _checked_replay(self._programs.model.config, np.asarray(replay), len(prompt) - 1)
    request = Request(self._programs, prompt, self._settings)
    self._rows.append(Prefill(request, self._programs.new_feed(prompt), (), reply_start, replay))

  def logits(self, chunk: int) -> np.ndarray:
    """Of its one sequence."""
    length = self._length(self._rows[0])
    out = np.empty((length, self._programs.model.config.vocab_size), np.float32)
    with token_bar("scoring", length) as bar:
      self._run(self._rows, 1, width_for(length, chunk), bar, out)
    return out

  def logprobs(self, width: int) -> list[Scores]:
    """Sequences of like lengths share their steps."""
    waiting = sorted(self._rows, key=self._length)
    width = min(width, power_of_two(len(waiting)), _TOKENS_PER_STEP)
    with token_bar("scoring", sum(map(self._length, waiting))) as bar:
      while waiting:
        longest = len(waiting[-1].request.prompt)
        rows = min(width, max(_CACHED_TOKENS // capacity_for(longest), 1))
        group = [waiting.pop() for _ in range(min(rows, len(waiting)))]
        self._run(group, rows, width_for(longest, _TOKENS_PER_STEP // rows), bar)
    return [
      Scores(x.prompt.tokens.tolist(), x.of_prompt.logprobs, x.of_prompt.top_logprobs, **x.facts())
      for x in (row.request for row in self._rows)
    ]

  def _length(self, row: Prefill) -> int:
    return len(row.request.prompt) - self._settings.echo  # no token follows the last

  def _run(self, group: list[Prefill], rows: int, width: int, bar: Any, out: Any = None) -> None:
    """The first of the `group` is its longest. `out` takes that one's logits."""
    programs = self._programs
    drafting = self._drafting
    longest = self._length(group[0])
    context = programs.start(drafting.decoder, drafting.params, capacity_for(longest), rows)
    for start in range(0, longest, width):
      for row in group:
        first, stop = (min(at, self._length(row)) for at in (start, start + width))
        row.chunks.append(Chunk(first, stop, width))
        bar.update(stop - first)
        while row.advance_images():
          pass
      with programs.turn, interrupts.held():
        context, step = feed(programs, drafting, context, group, all_logits=True)
      if out is not None:
        out[start : start + width] = np.asarray(step.output.logits)[0, : longest - start]
      del step  # and its logits, before the next step makes its own
      for request in (row.request for row in group):
        request.report()
        if request.error:
          raise request.error


def _checked_replay(config: Config, experts: np.ndarray, tokens: int) -> np.ndarray:
  check_replay(config, (tokens,), experts)
  is_known = (experts >= 0) & (experts < config.num_experts)
  if not (is_known.all(-1) | (experts == NO_EXPERT).all(-1)).all():
    raise FnxError(
      f"replay must hold ids from 0 to {config.num_experts - 1}, or {NO_EXPERT} for all of a"
      " token's experts in a layer that is left to the router"
    )
  return experts
