"""What is learnt while decoding: how often drafts hold, and what a round costs."""

import numpy as np

_PRIOR_TRIES = 4  # what a guess counts for
_FADE = 0.995  # of the evidence, with each later draft or round without drafts
_NOISE = 0.1  # of one round's time, as a share of it
_DRIFT = 0.02  # of each cost in a round, as a share of its first uncertainty
_LEAST_PARTS = 1.0, 0.001, 0.001
_MARGIN = 1.05  # on the cost of drafts, for the host's own work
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


class Costs:
  """Of a round with drafts at one batch width, in rounds without any.

  It has a fixed part, a part for each draft that it verifies, and one for each of the drafter's
  steps. A Kalman filter fits the three to the rounds' times. They begin as a large model's.
  """

  def __init__(self, width: int) -> None:
    for_a_column = min(0.25, 0.7 / width)
    self._parts = np.array([1.1, for_a_column, 0.1])
    self._first_doubt = np.diag([1.0, for_a_column / 2, 0.1]) ** 2
    self._doubt = self._first_doubt
    self.is_fitted = False

  @property
  def column(self) -> float:
    return self._parts[1]

  @property
  def step(self) -> float:
    return self._parts[2]

  def of(self, columns: float, steps: float) -> float:
    return _MARGIN * (self._parts[0] + columns * self.column + steps * self.step)

  def record(self, columns: float, steps: float, cost: float) -> None:
    counts = np.array([1, columns, steps])
    expected = self._parts @ counts
    doubt = self._doubt + _DRIFT**2 * self._first_doubt
    variance = counts @ doubt @ counts + (_NOISE * expected) ** 2
    # A machine that stalls for a moment must not end the drafts.
    surprise = min(cost - expected, 2 * variance**0.5)
    weights = doubt @ counts / variance
    self._parts = np.maximum(self._parts + weights * surprise, _LEAST_PARTS)
    self._doubt = doubt - variance * np.outer(weights, weights)
    self.is_fitted = True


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
