"""Choosing, for each call, between no drafts, the drafter's and lookup's.

Time is counted in rounds without drafts. At a `speed` of so many tokens in that time, work that
takes time t must bring more than speed * t tokens. Its *gain* is what it brings beyond those.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fnx.gain.estimates import Chances, Costs, Yields
from fnx.gain.offers import COPIED, GRADES, Noted, Offer, grade_of
from fnx.gain.repeats import SIZES, Match, Repeats
from fnx.speculative import USUAL_DEPTH

_TRYING = 0.004  # the share of the time that may be lost on timing what seems to be slower
_LEAST_LOSS = 0.02  # that a round of such a try counts for
_SHORT_CALL = 4  # rounds
_STANDING_S = 0.05  # for which a wide batch keeps to a choice of no drafts
_NARROW = 2  # rows. In a wider batch, few of them copy at once.


class Choice(NamedTuple):
  depth: int = 0
  uses_drafter: bool = False
  offer: Offer | None = None
  most_rounds: int = COPIED
  loss: float = 0.0  # of time in a round, if this is only a try

  @classmethod
  def named(cls, depth: int) -> "Choice":
    return cls(depth, uses_drafter=depth > 0)

  @property
  def program(self) -> tuple[int, bool, bool]:
    return self.depth, self.uses_drafter, bool(self.offer)

  @property
  def copies(self) -> bool:
    return bool(self.offer and self.offer.copied_limit.any())


def depth_of_copies(width: int) -> int:
  """Columns that are left out still cost something."""
  return 7 if width <= _NARROW else USUAL_DEPTH


class _Copy(NamedTuple):
  drafts: int  # those that repay their columns
  gain: float


class _Known:
  """Of one batch width."""

  def __init__(self, width: int, serial_s: float) -> None:
    self.costs = Costs(width, serial_s)
    self.yields = Yields()
    self.has_run_drafter = False
    self.has_run_lookup = False
    self.standing_s = 0.0  # that is left
    self.credit = 0.0  # the time that tries may lose


class Chooser:
  """It learns from every request, so that a short reply need not start from nothing."""

  def __init__(self, has_drafter: bool, looks_up: bool) -> None:
    self._has_drafter = has_drafter
    self._looks_up = looks_up
    self._of_drafts = Chances((np.arange(GRADES) + 0.5) / GRADES)
    self._of_copies = Chances(SIZES / (SIZES + 1))
    self._known: dict[int, _Known] = {}

  def choices(self, width: int) -> list[Choice]:
    """One for each program that it may choose."""
    with_drafter = Choice(USUAL_DEPTH, True, Offer.of_nothing(width))
    alone = [_lookup_alone(width)] * self._has_lookup_alone(width)
    return [Choice(), *[with_drafter] * self._has_drafter, *alone]

  def is_standing(self, width: int) -> bool:
    """Whether to go on without drafts. While rows come and go, choosing for each call is dear."""
    return width in self._known and self._known[width].standing_s > 0

  def follow(self, text: Repeats, reply: Sequence[int]) -> None:
    """Lookup is judged by the tokens that come, whether or not it drafted them."""
    if self._looks_up and (outcome := text.follow(reply)):
      self._of_copies.record(*outcome)

  def choose(self, width: int, texts: Mapping[int, Repeats]) -> Choice:
    """For the rows that have `texts`.

    Each program runs at the start, so that timings do not decide which of them are compiled.
    """
    if not (known := self._known.get(width)):
      return Choice(most_rounds=_SHORT_CALL)
    rows = len(texts)
    if self._has_drafter and not known.has_run_drafter:
      return self._drafts(width, texts, rows)._replace(most_rounds=2, loss=_LEAST_LOSS)
    if self._has_lookup_alone(width) and not known.has_run_lookup:
      known.has_run_lookup = True
      return _lookup_alone(width)._replace(most_rounds=1)

    yields = known.yields
    costs = known.costs.of(uses_drafter=True)
    of_lookup = known.costs.of(uses_drafter=False)
    drafted = rows * (1 + yields.accepted) / costs.of(rows * yields.verified, yields.steps)
    speed = max(rows, drafted * self._has_drafter)
    matches = {row: text.match for row, text in texts.items() if text.match}

    if_serial = rows - speed
    of_a_row = yields.accepted - speed * costs.column * yields.verified
    better = self._copies(matches, USUAL_DEPTH, speed * costs.column, max(of_a_row, 0))
    if_drafted = rows * (1 + of_a_row) - speed * costs.of(0, yields.steps)
    if_drafted += sum(copy.gain - of_a_row for copy in better.values())
    matches = matches if self._has_lookup_alone(width) else {}
    copies = self._copies(matches, depth_of_copies(width), speed * of_lookup.column, 0)
    if_copied = rows - speed * of_lookup.base + sum(x.gain for x in copies.values())

    is_due = known.credit >= 0
    if copies and if_copied > max(if_serial, if_drafted if self._has_drafter else if_serial):
      return _with_copies(_lookup_alone(width), texts, copies)
    if self._has_drafter and if_drafted > if_serial:
      if is_due and not better:
        return Choice(loss=max(-if_serial / speed, _LEAST_LOSS))
      return _with_copies(self._drafts(width, texts, speed), texts, better)
    if self._has_drafter and is_due:
      loss = max((if_serial - if_drafted) / speed, _LEAST_LOSS)
      return self._drafts(width, texts, speed)._replace(most_rounds=2, loss=loss)
    known.standing_s = _STANDING_S * (width > _NARROW)
    may_resume = rows == 1 and all(text.has_just_copied for text in texts.values())
    return Choice(most_rounds=_SHORT_CALL if may_resume else COPIED)

  def record(
    self, width: int, choice: Choice, rounds: Noted, seconds: float, waking_s: float
  ) -> None:
    """`rounds` has an axis for those of one call. Before them the drafter took `waking_s`."""
    count = len(rounds.count)
    known = self._known.get(width) or self._known.setdefault(width, _Known(width, seconds / count))
    columns = int(rounds.drafted.sum()) / count
    if not choice.offer:
      known.costs.record_serial(seconds / count)
      known.standing_s -= seconds
      known.yields.age(count)
      self._of_drafts.age(count)
    elif choice.uses_drafter:
      known.has_run_drafter = True
      steps = self._record_drafts(known.yields, choice.offer, rounds)
      known.costs.record_drafter(seconds / count, columns, steps)
    else:
      known.costs.record_lookup(seconds / count, columns)
    serial_s = known.costs.serial_s
    known.credit = min(known.credit + _TRYING * seconds / serial_s, 0)
    if choice.loss:
      known.credit -= count * choice.loss + waking_s / serial_s

  def _has_lookup_alone(self, width: int) -> bool:
    """Otherwise copies only ride in the drafter's rounds, which spares a program."""
    return self._looks_up and (width <= _NARROW or not self._has_drafter)

  def _copies(
    self, matches: Mapping[int, Match], depth: int, price: float, least_gain: float
  ) -> dict[int, _Copy]:
    """`price` is a column's, in tokens."""
    if not matches:
      return {}
    grades = np.array([match.grades[:depth] for match in matches.values()])
    gains = np.maximum(self._of_copies.by_grade[grades].cumprod(1) - price, 0)
    copies = map(_Copy, np.count_nonzero(gains, 1).tolist(), gains.sum(1).tolist())
    return {row: x for row, x in zip(matches, copies, strict=True) if x.gain > least_gain}

  def _drafts(self, width: int, texts: Mapping[int, Repeats], speed: float) -> Choice:
    costs = self._known[width].costs.of(uses_drafter=True)
    price = speed * costs.column
    # What one more draft would gain, after drafts that survive with each of these chances.
    survivals = np.linspace(0, 1, 33)
    drafts = self._of_drafts
    gains = np.maximum(np.outer(survivals, drafts.by_grade) - price, 0) @ drafts.shares
    too_low = survivals[gains <= speed * costs.step / len(texts)]
    offer = Offer.of_nothing(width).replace(
      chances=drafts.by_grade.astype(np.float32),
      least_to_verify=np.float32(price),
      least_to_go_on=np.float32(too_low.max()),
    )
    offer.limit[list(texts)] = USUAL_DEPTH
    return Choice(USUAL_DEPTH, True, offer)

  def _record_drafts(self, yields: Yields, offer: Offer, rounds: Noted) -> float:
    """Returns the drafter's steps in a round. A round's last token judges a draft too."""
    is_asked = (offer.limit > 0) & (rounds.count > 0)
    if not (asked := int(is_asked.sum())):
      return 0.0
    assert rounds.proposal
    confidence = np.asarray(rounds.proposal.confidence)
    is_made = is_asked[..., None] & (confidence > 0)
    places = np.arange(is_made.shape[2])
    grades = grade_of(np.where(is_made, confidence, 0))
    is_judged = is_made & (places < rounds.count[..., None])
    held = np.equal(np.asarray(rounds.proposal.tokens), rounds.tokens[..., :-1])
    self._of_drafts.record(grades[is_judged], held[is_judged])

    # How many drafts were likely to be accepted varies less than how many were.
    is_verified = is_made & (places < rounds.drafted[..., None])
    survivals = self._of_drafts.by_grade[grades].cumprod(2) * is_verified
    steps = is_made.sum(2).max(1).mean()
    yields.record(asked, survivals.sum() / asked, is_verified.sum() / asked, steps)
    return steps


def _lookup_alone(width: int) -> Choice:
  return Choice(depth_of_copies(width), False, Offer.of_nothing(width))


def _with_copies(
  choice: Choice, texts: Mapping[int, Repeats], copies: Mapping[int, _Copy]
) -> Choice:
  offer = choice.offer
  assert offer
  for row, copy in copies.items():
    offer.limit[row] = 0
    offer.copied[row] = texts[row].guess
    offer.copied_at[row] = len(texts[row])
    offer.copied_limit[row] = copy.drafts
  return choice._replace(most_rounds=COPIED // int(offer.copied_limit.max() + 1))
