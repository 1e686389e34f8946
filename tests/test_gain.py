"""The host's choice of drafts, on simulated rounds. Their costs are in rounds without drafts."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnx.gain import Choice, Chooser, Noted, Repeats
from fnx.gain.offers import grade_of
from fnx.gain.repeats import SIZES
from fnx.speculative import DraftRequest, Proposal

PLACES = np.arange(3)


class Machine:
  """It is noisy, drifts, and now and then stalls. A draft's confidence is its chance."""

  def __init__(self, base, column, step):
    self.costs, self.chooser = np.array([base, column, step]), Chooser(True, looks_up=False)
    self.generator, self.clock = np.random.default_rng(0), 0
    self.serial_s = 0.01
    self.texts = {0: Repeats(np.arange(9))}

  def round(self, chances, stated):
    """Its tokens, its cost, and whether the drafter ran."""
    choice = self.chooser.choose(1, self.texts)
    made = verified = 0
    if offer := choice.offer:
      survivals = offer.chances[grade_of(stated)].cumprod()
      made = min(1 + (survivals > offer.least_to_go_on).sum(), 3)
      verified = (survivals[:made] > offer.least_to_verify).sum()
    holds = self.generator.random(3) < chances
    count = 1 + holds[:verified].cumprod().sum()
    cost = self.costs @ (1, verified, made) if offer else 1.0
    self.clock += 1
    slowness = (1 + 0.2 * np.sin(self.clock / 300)) * self.generator.lognormal(0, 0.05)
    seconds = self.serial_s * cost * slowness * (5 if self.clock % 97 == 0 else 1)
    proposal = Proposal(holds, stated * (made > PLACES))
    noted = Noted(np.ones(4), count, verified, False, proposal=proposal)
    emitted = jax.tree.map(lambda x: np.array([[x]]), noted)
    self.chooser.record(1, choice, emitted, seconds, 0.0)
    return count, cost, bool(offer)

  def run(self, rounds, mean, stated=None):
    """Its speed, and the share of the rounds in which the drafter ran."""
    chances = self.generator.beta(3 * mean, 3 * (1 - mean), (rounds, 3)).clip(0.001)
    results = [self.round(x, x if stated is None else np.full(3, stated)) for x in chances]
    tokens, cost, drafts = np.sum(results, 0)
    return tokens / cost, drafts / rounds

  def best_fixed(self, mean):
    speeds = (np.sum(mean ** np.arange(n + 1)) / (self.costs @ (1, n, n)) for n in (1, 2, 3))
    return max(1, *speeds)


@pytest.mark.parametrize("mean", [0.05, 0.5, 0.75, 0.95])
@pytest.mark.parametrize(
  "costs", [(1.02, 0.03, 0.03), (1.05, 0.2, 0.05), (1.1, 0.45, 0.1), (3, 0.3, 0.3)]
)
def test_it_comes_near_the_best_fixed_depth(costs, mean):
  machine = Machine(*costs)
  assert machine.run(1500, mean)[0] > 0.96 * machine.best_fixed(mean)


def test_confidence_beats_every_fixed_depth_where_columns_are_dear():
  machine = Machine(1.02, 0.45, 0.03)
  assert machine.run(1500, 0.65)[0] > 1.03 * machine.best_fixed(0.65)


def test_a_machine_that_slows_down_does_not_end_the_drafts():
  machine = Machine(1.1, 0.35, 0.1)
  machine.run(300, 0.75)
  machine.serial_s *= 1.5
  assert machine.run(60, 0.75)[1] > 0.9


def test_a_drafter_that_boasts_is_left_to_rest_until_its_drafts_hold():
  machine = Machine(1.1, 0.25, 0.1)
  machine.run(200, 0.02, stated=1.0)
  speed, share = machine.run(800, 0.02, stated=1.0)
  assert speed > 0.98 and 0 < share < 0.05
  machine.run(2000, 0.95, stated=1.0)
  assert machine.run(300, 0.95, stated=1.0)[1] > 0.9


def test_only_a_wide_batch_keeps_to_no_drafts_and_only_for_a_moment():
  one_round = Noted(*np.ones((4, 1, 1), int))
  for width in (1, 16):
    chooser = Chooser(False, looks_up=False)
    for seconds in (1.0, 0.01):
      chooser.record(
        width, chooser.choose(width, {0: Repeats(np.arange(9))}), one_round, seconds, 0
      )
    assert chooser.is_standing(width) == (width == 16)
    chooser.record(width, Choice(), one_round, 0.1, 0)
    assert not chooser.is_standing(width)


def test_without_an_offer_every_draft_with_any_confidence_is_verified():
  request = DraftRequest(np.zeros(3), 3, np.array([3, 3, 1]), None)
  confidence = np.array([[1e-9, 1e-30, 1e-30], [1, 0, 1], [1, 1, 1]], np.float32)
  assert request.usable(confidence).tolist() == [3, 1, 1]


@given(st.lists(st.sampled_from([0, 0xD800, 248_319]), min_size=2, max_size=40), st.integers(1, 40))
def test_lookup_continues_the_longest_and_then_the_latest_match(text, prompt):
  prompt = min(prompt, len(text) - 1)
  repeats = Repeats(np.array(text[:prompt]))
  repeats.follow(text[prompt:])
  matches = [
    (size, end)
    for size in SIZES
    for end in range(size, len(text))
    if text[end - size : end] == text[-size:]
  ]
  assert repeats.match == (max(matches) if matches else None)
  assert not matches or repeats.guess == (text[max(matches)[1] :] * 64)[:64]


def test_lookup_is_judged_up_to_its_first_miss():
  repeats = Repeats(np.array([1, 2, 3, 4, 5, 6, 7, 1]))
  assert repeats.follow([2]) is None
  grades, held = repeats.follow([2, 3, 4, 9, 6])
  assert (SIZES[grades].tolist(), held.tolist()) == ([2, 3, 4], [True, True, False])
