"""Near-ties between experts or blocks, and how large an error the other choice can cause."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from fnx.diagnostics.traces import Activations, place, rows_of

# Each kind of choice, the scores that decide it, and the output that it changes.
_KINDS = {
  ".mlp.gate.experts": (".mlp.gate", ".mlp"),
  ".self_attn.indexer.blocks": (".self_attn.indexer.scores", ".self_attn.o_proj"),
}
CHOICES = tuple(_KINDS)
# Real flips in three small models stayed under 1.8 times the estimate, and a `distance` of 0.3.
_MARGIN = 3
_FARTHEST = 0.6  # the `distance` of zeros is 1, and that of unrelated values 1.4
_MOST_GROWTH = 2  # of a row's length, its mean included


@dataclasses.dataclass(frozen=True)
class Choice:
  """The experts or blocks that one trace chose at one position."""

  trace: Activations
  name: str
  position: int

  @property
  def scores_name(self) -> str:
    return self._layer + _KINDS[self._kind][0]

  @property
  def output_name(self) -> str:
    return self._layer + _KINDS[self._kind][1]

  @property
  def _kind(self) -> str:
    return next(kind for kind in CHOICES if self.name.endswith(kind))

  @property
  def _layer(self) -> str:
    return self.name.removesuffix(self._kind)

  def _row(self, name: str) -> np.ndarray:
    return rows_of(self.trace, name)[self.position]

  def _is_chosen(self) -> np.ndarray:
    return np.isin(np.arange(len(self._row(self.scores_name))), self._row(self.name))

  def lead(self) -> float:
    """Of the weakest choice over the runner-up, relative to the largest score if that is over 1."""
    scores = self._row(self.scores_name)
    is_chosen = self._is_chosen()
    weakest = scores[is_chosen].min(initial=np.inf)
    return abs(weakest - scores[~is_chosen].max(initial=-np.inf)) / max(np.abs(scores).max(), 1)

  def reach(self, name: str, swaps: int = 1) -> float:
    """The largest `distance` that swapping the weakest choices can cause at `name`.

    The outputs of experts, and the values of blocks, count as unrelated and of one size.
    """
    scores = np.sort(self._row(self.scores_name)[self._is_chosen()])
    shares = np.exp(scores - scores.max()) if "experts" in self._kind else np.ones(len(scores))
    change = math.sqrt(2) * np.linalg.norm(shares[:swaps]) / np.linalg.norm(shares)
    if name != self.output_name and {self.output_name, self._layer} <= self.trace.keys():
      output, streams = (_rms(self._row(each)) for each in (self.output_name, self._layer))
      change *= min(output / streams, 1) if streams else 1
    return _MARGIN * float(change)


def choices_between(
  trace: Activations, after: str | None, before: str, position: int
) -> Iterator[Choice]:
  """Those with scores that were made after the one name was computed, and before the other."""
  low = (place(after) if after else None) or ()
  for name in trace:
    is_between = low < (place(name) or ()) < (place(before) or ())
    is_same_network = name.startswith("mtp.") == before.startswith("mtp.")
    if is_between and is_same_network and name.endswith(CHOICES):
      choice = Choice(trace, name, position)
      if choice.scores_name in trace:
        yield choice


def distance(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
  """Between rows [N, values], relative to the longer. A large mean would hide it, so that goes."""
  one, other = (rows - rows.mean(1, keepdims=True) for rows in (ours, theirs))
  size = np.maximum(_rms(one), _rms(other))
  return _rms(one - other) / np.where(size == 0, 1, size)


def first_beyond_reach(
  choice: Choice, swaps: int, name: str, ours: np.ndarray, theirs: np.ndarray
) -> tuple[int, str] | None:
  """The first position at which `name` differs by more than the choice explains, and how.

  Later choices may flip in turn, which can change a module's output wholly. So only the residual
  streams and what reads them are held to a size, and at later positions only to a resemblance.
  """
  start = choice.position
  pair = np.array([ours[start:], theirs[start:]])
  is_finite = np.isfinite(pair).all((0, 2))
  pair[:, ~is_finite] = 0
  shorter, longer = np.sort(_rms(pair), axis=0)
  is_stream = _carries_the_streams(name)
  allowed = np.full(len(is_finite), _FARTHEST if is_stream else np.inf)
  if is_stream or name == choice.output_name:
    allowed[:1] = np.minimum(allowed[:1], choice.reach(name, swaps))
  faults = {
    "it is not finite": ~is_finite,
    "it is all zeros in one trace": (shorter == 0) & (longer > 0),
    "it has another scale": is_stream & (longer > _MOST_GROWTH * shorter),
    "it differs by much of its size": distance(*pair) > allowed,
  }
  found = [(start + int(where.argmax()), how) for how, where in faults.items() if where.any()]
  return min(found, key=lambda each: each[0], default=None)


def _carries_the_streams(name: str) -> bool:
  return name[-1].isdigit() or name.endswith(("hyper_connection_mixer", "lm_head"))


def _rms(values: np.ndarray) -> np.ndarray:
  return np.sqrt(np.square(values).mean(-1))
