"""What is learnt while decoding: how often drafts hold, and what a round costs."""

import math
from typing import NamedTuple

import numpy as np

_PRIOR_TRIES = 4  # what a guess counts for
_FADE = 0.995  # of the evidence, with each later draft or round without drafts
_NOISE = 0.08  # of one call's time, as a share of it
_PACE_DRIFT = 0.04  # of the machine's speed, from call to call
_COST_DRIFT = 0.005  # of each cost, as a share of its first uncertainty
_LEAST_PARTS = -np.inf, 1.0, 1.0, 0.001, 0.001, 0.001
_HOST_S = 50e-6  # for choosing a round's drafts, and learning from them
_LEAST_ROUNDS = 4.0
_KEPT_ROUNDS = 48  # over which a drafter's yield is averaged


class Chances:
  """That a draft holds if those before it do, for each grade of the evidence for it."""

  def __init__(self, guesses: np.ndarray) -> None:
    self._guesses = guesses
    self._tried = np.zeros(len(guesses))
    self._held = np.zeros(len(guesses))
    self.by_grade = guesses

  @property
  def shares(self) -> np.ndarray:
    """Of the drafts, in each grade."""
    tried = self._tried + _PRIOR_TRIES / len(self._tried)
    return tried / tried.sum()

  def age(self, rounds: int) -> None:
    self._tried *= _FADE**rounds
    self._held *= _FADE**rounds

  def record(self, grades: np.ndarray, held: np.ndarray) -> None:
    self.age(len(grades))
    self._tried += np.bincount(grades, minlength=len(self._tried))
    self._held += np.bincount(grades, held, len(self._held))
    self.by_grade = (self._held + _PRIOR_TRIES * self._guesses) / (self._tried + _PRIOR_TRIES)


class RoundCosts(NamedTuple):
  """Of a round with drafts, in rounds without any."""

  base: float
  column: float  # for each draft that it verifies
  step: float  # for each of the drafter's steps

  def of(self, columns: float, steps: float) -> float:
    return self.base + columns * self.column + steps * self.step


class Costs:
  """Of the rounds at one batch width. They begin as a large model's.

  A Kalman filter fits them to the rounds' times, together with the machine's *pace*: the logarithm
  of the seconds in a round without drafts. So a machine that slows down changes no cost.
  """

  def __init__(self, width: int, serial_s: float) -> None:
    column = min(0.25, 0.7 / width)
    # The pace; the bases with the drafter and with lookup; their columns; the drafter's step.
    self._parts = np.array([np.log(serial_s), 1.1, 1.1, column, column, 0.1])
    self._doubt = np.diag([_NOISE, 0.4, 0.4, column / 2, column / 2, 0.1]) ** 2
    self._drift = _COST_DRIFT**2 * self._doubt
    self._drift[0, 0] = _PACE_DRIFT**2

  @property
  def serial_s(self) -> float:
    return math.exp(self._parts[0])

  def of(self, uses_drafter: bool) -> RoundCosts:
    _, base, lookups_base, column, lookups_column, step = self._parts.tolist()
    host = _HOST_S / self.serial_s
    if uses_drafter:
      return RoundCosts(base + host, column, step)
    return RoundCosts(lookups_base + host, lookups_column, 0)

  def record_serial(self, seconds: float) -> None:
    self._record(seconds, (0, 0, 0, 0, 0))

  def record_drafter(self, seconds: float, columns: float, steps: float) -> None:
    self._record(seconds, (1, 0, columns, 0, steps))

  def record_lookup(self, seconds: float, columns: float) -> None:
    self._record(seconds, (0, 1, 0, columns, 0))

  def _record(self, seconds: float, counts: tuple[float, ...]) -> None:
    """`counts` say how often a round met each of the costs that follow the pace."""
    cost = self._parts[1:] @ counts or 1.0
    slopes = np.array([cost, *counts]) / cost
    doubt = self._doubt + self._drift
    variance = slopes @ doubt @ slopes + _NOISE**2
    # A machine that stalls for a moment must not end the drafts.
    surprise = min(math.log(seconds / cost) - self._parts[0], 2 * variance**0.5)
    weights = doubt @ slopes / variance
    self._parts = np.maximum(self._parts + weights * surprise, _LEAST_PARTS)
    self._doubt = doubt - variance * np.outer(weights, weights)


class Yields:
  """A drafter's, in a round: a row's accepted and verified drafts, and its own steps.

  They begin with hope, since only drafts can mend them.
  """

  def __init__(self) -> None:
    self.accepted = 1.2
    self.verified = 2.0
    self.steps = 2.5
    self._rounds = _LEAST_ROUNDS  # that they stand on

  def age(self, rounds: int) -> None:
    self._rounds = max(self._rounds * _FADE**rounds, _LEAST_ROUNDS)

  def record(self, rounds: int, accepted: float, verified: float, steps: float) -> None:
    self._rounds = min(self._rounds + rounds, max(_KEPT_ROUNDS, rounds))
    share = rounds / self._rounds
    self.accepted += share * (accepted - self.accepted)
    self.verified += share * (verified - self.verified)
    self.steps += share * (steps - self.steps)
