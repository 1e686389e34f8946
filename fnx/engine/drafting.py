"""How a batch drafts: its drafter and rollback strategy, and with `adaptive` each round's depth."""

import collections
import dataclasses
import logging
import statistics
from collections.abc import Sequence

import numpy as np

from fnx.engine.prefix_cache import NO_DRAFTER
from fnx.errors import FnxError, check_choice, check_integer
from fnx.model import FlashNext, Params
from fnx.speculative import (
  Chain,
  Decoder,
  Drafter,
  LookupDrafter,
  MtpDrafter,
  RecurrentSlots,
  Replay,
  SameDraw,
  Strategy,
  TrailCommit,
  with_draft_vocabulary,
)
from fnx.validation.arguments import as_array

DRAFTERS = ("mtp", "lookup", "lookup+mtp")
STRATEGIES: dict[str, Strategy] = {
  "trail": TrailCommit(),
  "slots": RecurrentSlots(),
  "replay": Replay(),
}
# Ahead of the head, lookup should speak only when it has a long match.
_LONG_MATCH = 5
# With adaptive depth, drafting stops once a draft's chance of being reached and kept falls to this.
_MIN_CONFIDENCE = 0.1
# Each depth is a compiled program, so only a few are tried.
_RUNGS = (0, 1, 3, 7)
_PROBE_EVERY = 24
_FADE = 0.95

DraftVocab = int | Sequence[int] | np.ndarray | None


@dataclasses.dataclass
class AcceptanceRate:
  """One request's recent chance that a draft holds, given that those before it did."""

  held: float = 1.0
  tried: float = 2.0

  def record(self, accepted: int, depth: int) -> None:
    if depth:
      self.held = _FADE * self.held + accepted
      self.tried = _FADE * self.tried + min(accepted + 1, depth)

  def expected_tokens(self, depth: int) -> float:
    return sum((self.held / self.tried) ** drafts for drafts in range(depth + 1))


class DepthChooser:
  """Picks the depth with the most expected tokens per second at the current batch width."""

  def __init__(self) -> None:
    self._seconds: dict[tuple[int, int], collections.deque[float]] = {}
    self._rounds = 0

  def record(self, width: int, depth: int, seconds: float) -> None:
    self._seconds.setdefault((width, depth), collections.deque(maxlen=5)).append(seconds)

  def choose(self, width: int, requests: Sequence[tuple[AcceptanceRate, int]]) -> int:
    """`requests` pairs each one's acceptance with its own depth limit."""
    deepest = max(limit for _, limit in requests)
    rungs = [*(depth for depth in _RUNGS if depth < deepest), deepest]
    for depth in rungs:
      if len(self._seconds.get((width, depth), ())) < 3:  # a program's first run is slow
        return depth

    def rate(depth: int) -> float:
      tokens = sum(seen.expected_tokens(min(depth, limit)) for seen, limit in requests)
      return tokens / statistics.median(self._seconds[width, depth])

    best = rungs.index(max(rungs, key=rate))
    # Costs and text both drift, and a depth that is never run would never be measured again.
    self._rounds += 1
    turn, since = divmod(self._rounds, _PROBE_EVERY)
    neighbour = best + (0 if since else 1 if turn % 2 else -1)
    return rungs[min(max(neighbour, 0), len(rungs) - 1)]


@dataclasses.dataclass(frozen=True)
class Drafting:
  name: str  # under which prefix checkpoints file the drafter's memory
  decoder: Decoder
  chooser: DepthChooser | None
  vocabulary: np.ndarray | None  # the ids that the head may draft
  source: Params  # the engine's parameters
  params: Params = dataclasses.field(init=False)  # those, with the vocabulary's rows

  def __post_init__(self) -> None:
    ids = self.vocabulary
    params = self.source if ids is None else with_draft_vocabulary(self.source, ids)
    object.__setattr__(self, "params", params)

  @property
  def min_confidence(self) -> float:
    return _MIN_CONFIDENCE if self.chooser else 0.0


class DraftingChoices:
  """One engine's. Measured costs outlast a batch, so that each need not measure them anew."""

  def __init__(self, model: FlashNext) -> None:
    self._model = model
    self._choosers: dict[tuple[str, str, int], DepthChooser] = {}
    self._has_warned = False

  def choose(
    self,
    params: Params,
    drafter: str | Drafter | None,
    rollback: str | Strategy,
    adaptive: bool,
    draft_vocab: DraftVocab,
  ) -> Drafting:
    if adaptive and self._model.parts.acceptance not in (None, SameDraw()):
      raise FnxError(
        "adaptive depth picks drafts by their noise, which would bias this acceptance rule"
      )
    name, chosen = self._drafter(drafter)
    if isinstance(rollback, str):
      check_choice("rollback", rollback, tuple(STRATEGIES))
      rollback = STRATEGIES[rollback]
    if isinstance(draft_vocab, int | np.integer):
      check_integer("draft_vocab", draft_vocab, 1, self._model.config.vocab_size)
      draft_vocab = np.arange(draft_vocab)
    ids = as_array("draft_vocab", draft_vocab) if draft_vocab is not None and chosen else None
    kind = name, repr(rollback), 0 if draft_vocab is None else np.size(draft_vocab)
    chooser = self._choosers.setdefault(kind, DepthChooser()) if adaptive else None
    return Drafting(name, Decoder(self._model, None, chosen, rollback), chooser, ids, params)

  def _drafter(self, choice: str | Drafter | None) -> tuple[str, Drafter | None]:
    if choice is None:
      return NO_DRAFTER, None
    if not isinstance(choice, str):
      return repr(choice), choice
    check_choice("drafter", choice, DRAFTERS)
    if choice == "lookup":
      return choice, LookupDrafter()
    if self._model.config.mtp_num_hidden_layers:
      head = MtpDrafter(self._model)
      return choice, head if choice == "mtp" else Chain(LookupDrafter(shortest=_LONG_MATCH), head)
    if not self._has_warned:
      self._has_warned = True
      instead = "without drafts" if choice == "mtp" else "with lookup drafts alone"
      logging.getLogger("fnx").warning("This checkpoint has no draft head: decoding %s.", instead)
    return self._drafter(None if choice == "mtp" else "lookup")
