"""Choosing, for each call, between no drafts, the drafter's and lookup's.

Time is counted in rounds without drafts. At a `speed` of so many tokens in that time, work that
takes time t must bring more than speed * t tokens.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fnx.gain.estimates import Chances, Costs
from fnx.gain.repeats import SIZES, Repeats
from fnx.speculative import Emitted
from fnx.speculative.offers import COPIED, GRADES, Offer, grade_of

_MARGIN = 1.05  # on the cost of drafts, for the host's own work
_TRYING = 0.005  # the share of the time that may be lost on timing what seems to be slower
_LEAST_LOSS = 0.05  # that such a try counts for
_SHORT_CALL = 4  # rounds
_KEPT_ROUNDS = 48  # over which the drafter's yield is averaged


def window_for(width: int, is_remote: bool) -> int:
  """The most drafts in a round. A wide batch and a card pay for much of one that is left out."""
  return 3 if is_remote or width > 2 else 7


class Choice(NamedTuple):
  offer: Offer | None = None  # without one, there are no drafts
  most_rounds: int = COPIED
  loss: float = 0.0  # of time in a round, if this is only a try

  @property
  def copies(self) -> bool:
    return bool(self.offer and self.offer.copied_limit.any())


@dataclasses.dataclass
class _Width:
  costs: Costs
  # The drafter's, in a round: a row's accepted and verified drafts, and its steps.
  yields: np.ndarray = dataclasses.field(default_factory=lambda: np.array([1.2, 2.0, 2.5]))
  rounds: int = 2  # that they stand on. They begin with hope, since only drafts can mend them.
  credit: float = 0.0  # time that tries may lose


class Chooser:
  """It learns from every request, so that a short reply need not start from nothing."""

  def __init__(self, has_drafter: bool, looks_up: bool) -> None:
    self._has_drafter = has_drafter
    self._looks_up = looks_up
    self._of_drafts = Chances((np.arange(GRADES) + 0.5) / GRADES)
    self._of_copies = Chances(SIZES / (SIZES + 1))
    self._widths: dict[int, _Width] = {}

  def follow(self, text: Repeats, reply: Sequence[int]) -> None:
    """Lookup is judged by the tokens that come, whether or not it drafted them."""
    if self._looks_up and (outcome := text.follow(reply)):
      self._of_copies.record(*outcome)

  def choose(self, width: int, window: int, texts: Mapping[int, Repeats]) -> Choice:
    """For the rows that have `texts`."""
    known = self._widths.get(width) or self._widths.setdefault(width, _Width(Costs(width)))
    costs = known.costs
    if not costs.serial_s:
      return Choice(most_rounds=_SHORT_CALL)
    rows = len(texts)
    accepted, verified, steps = known.yields
    drafters_cost = _MARGIN * costs.of(rows * verified, steps)
    drafters_speed = self._has_drafter * rows * (1 + accepted) / drafters_cost
    speed = max(rows, drafters_speed)
    price = speed * costs.column

    # Each option's gain is its tokens, less those that its time is worth.
    copies = {row: self._copy(text, window, price) for row, text in texts.items() if text.match}
    copies = {row: copy for row, copy in copies.items() if copy.count}
    from_the_drafter = accepted - price * verified
    better = {row: copy for row, copy in copies.items() if copy.gain > from_the_drafter}
    if_serial = rows - speed
    if_copying = rows - speed * _MARGIN * costs.of(0, 0) + sum(x.gain for x in copies.values())
    if_both = rows - speed * _MARGIN * costs.of(0, steps) + rows * from_the_drafter
    if_both += sum(copy.gain - from_the_drafter for copy in better.values())

    is_due = known.credit >= 0
    if copies and if_copying > max(if_serial, if_both if self._has_drafter else if_serial):
      return self._drafts(width, 0, texts, copies, speed)
    if not self._has_drafter:
      return Choice()
    if if_both > if_serial and costs.is_fitted:
      if is_due and not better:
        return Choice(loss=max(-if_serial / speed, _LEAST_LOSS))
      return self._drafts(width, window, texts, better, speed)
    if is_due or not costs.is_fitted:
      loss = max((if_serial - if_both) / speed, _LEAST_LOSS)
      return self._drafts(width, window, texts, {}, speed)._replace(most_rounds=2, loss=loss)
    return Choice()

  def record(
    self, width: int, choice: Choice, rounds: Emitted, seconds: float, waking_s: float
  ) -> None:
    """`rounds` has an axis for those of one call. Before them the drafter took `waking_s`."""
    known = self._widths[width]
    costs = known.costs
    count = len(rounds.count)
    if choice.offer is None:
      costs.record_serial(seconds / count)
    else:
      steps = self._record_drafts(known, choice.offer, rounds)
      costs.record(rounds.drafted.sum() / count, steps, seconds / count)
    known.credit = min(known.credit + _TRYING * seconds / costs.serial_s, 0)
    if choice.loss:
      known.credit -= count * choice.loss + waking_s / costs.serial_s

  def _record_drafts(self, known: _Width, offer: Offer, rounds: Emitted) -> float:
    """Returns the drafter's steps in a round. A round's last token also judges a draft."""
    is_asked = (offer.limit > 0) & (rounds.count > 0)
    if not is_asked.any():
      return 0.0
    assert rounds.confidence is not None and rounds.drafts is not None
    is_made = is_asked[..., None] & (rounds.confidence > 0)
    places = np.arange(is_made.shape[2])
    grades = grade_of(np.where(is_made, rounds.confidence, 0))
    is_judged = is_made & (places < rounds.count[..., None])
    held = rounds.drafts == rounds.tokens[..., :-1]
    self._of_drafts.record(grades[is_judged], held[is_judged])

    # The drafts that were likely to be accepted vary less than those that were.
    is_verified = is_made & (places < rounds.drafted[..., None])
    survivals = self._of_drafts.by_grade[grades].cumprod(2) * is_verified
    steps = is_made.sum(2).max(1).mean()
    seen = survivals.sum() / is_asked.sum(), is_verified.sum() / is_asked.sum(), steps
    new = int(is_asked.sum())
    known.rounds = min(known.rounds + new, max(_KEPT_ROUNDS, new))
    known.yields += new / known.rounds * (np.array(seen) - known.yields)
    return steps

  def _copy(self, text: Repeats, window: int, price: float) -> "_Copy":
    assert text.match
    gains = self._of_copies.by_grade[text.match.grades(window)].cumprod() - price
    return _Copy(int((gains > 0).sum()), gains[gains > 0].sum())

  def _drafts(
    self,
    width: int,
    limit: int,
    texts: Mapping[int, Repeats],
    copies: Mapping[int, "_Copy"],
    speed: float,
  ) -> Choice:
    """The rows without `copies` get up to `limit` drafts from the drafter."""
    known = self._widths[width]
    costs = known.costs
    price = speed * costs.column
    accepted, *_ = known.yields
    usual_chance = (accepted + 0.5) / (accepted + 1.5)  # as if the drafts went on for ever
    offer = Offer.of_nothing(width).replace(
      chances=self._of_drafts.by_grade.astype(np.float32),
      least_to_verify=np.float32(price),
      least_to_go_on=np.float32((price + speed * costs.step / len(texts)) / usual_chance),
    )
    for row, text in texts.items():
      if row in copies and text.match:
        offer.copied[row] = text.match.following
        offer.copied_at[row] = len(text)
        offer.copied_limit[row] = copies[row].count
      else:
        offer.limit[row] = limit
    return Choice(offer, COPIED // (offer.copied_limit.max() + 1))


class _Copy(NamedTuple):
  count: int  # of its drafts that repay their columns
  gain: float
