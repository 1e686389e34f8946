"""Running given tokens through the model, for their logits or their log-probabilities."""

import dataclasses
from typing import Any

import numpy as np

from fnx.config import Config
from fnx.engine.drafting import Drafting
from fnx.engine.prefill import Prefill, feed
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
    length = len(prompt) - self._settings.echo  # no token follows the last
    images = self._programs.new_feed(prompt)
    self._rows.append(Prefill(request, images, length, 0, reply_start=reply_start, replay=replay))

  def logits(self, chunk: int) -> np.ndarray:
    """Of its one sequence."""
    (row,) = self._rows
    out = np.empty((row.length, self._programs.model.config.vocab_size), np.float32)
    with token_bar("scoring", row.length) as bar:
      self._run([row], 1, width_for(row.length, chunk), bar, out)
    return out

  def logprobs(self, width: int) -> list[Scores]:
    """Sequences of like lengths share their steps."""
    waiting = sorted(self._rows, key=lambda row: row.length)
    width = min(width, power_of_two(len(waiting)), _TOKENS_PER_STEP)
    with token_bar("scoring", sum(row.length for row in waiting)) as bar:
      while waiting:
        longest = waiting[-1].length + 1
        rows = min(width, max(_CACHED_TOKENS // capacity_for(longest), 1))
        group = [waiting.pop() for _ in range(min(rows, len(waiting)))]
        self._run(group, rows, width_for(longest, _TOKENS_PER_STEP // rows), bar)
    return [
      Scores(x.prompt.tokens.tolist(), x.of_prompt.logprobs, x.of_prompt.top_logprobs, **x.facts())
      for x in (row.request for row in self._rows)
    ]

  def _run(self, group: list[Prefill], rows: int, chunk: int, bar: Any, out: Any = None) -> None:
    """The first of the `group` is its longest. `out` takes that one's logits."""
    programs = self._programs
    drafting = self._drafting
    group = [dataclasses.replace(row, most=chunk) for row in group]
    longest = group[0].length
    with programs.turn:
      context = programs.start(drafting.decoder, drafting.params, capacity_for(longest), rows)
    for start in range(0, longest, chunk):
      while any(row.advance_images() for row in group):
        pass
      bar.update(sum(row.stop(row.position) - row.position for row in group))
      with programs.turn, interrupts.held():
        context, step = feed(programs, drafting, context, group, all_logits=True)
      if out is not None:
        out[start : start + chunk] = np.asarray(step.output.logits)[0, : longest - start]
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
