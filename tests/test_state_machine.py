"""Any mix of feeds, images, drafts, rollbacks, forks and batches leaves serial decoding's state."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fnx.model import ImageTokens, forward
from fnx.speculative import RecurrentSlots, Replay, TrailCommit, Verified, checkpoint, rollback
from tests.support import (
  TINY,
  assert_same_bits,
  assert_same_state,
  live_parts,
  some_tokens,
  stepper,
)

WINDOW = 9
STRATEGIES = [TrailCommit(), RecurrentSlots(WINDOW, TrailCommit()), RecurrentSlots(2), Replay()]
PAD = 65
SIZES = [(2, 3), (2, 3), (5, 3), (1, 1)]  # in tokens, by picture


class Cell(NamedTuple):
  """A token of an image."""

  picture: int
  row: int
  column: int


def image(picture):
  return [Cell(picture, *cell) for cell in np.ndindex(SIZES[picture])]


def inputs(*windows):
  """The ids [B, T], and what the images put in, or None if there is only text."""
  mask = np.array([[isinstance(token, Cell) for token in window] for window in windows])
  ids = np.int32([[PAD if isinstance(x, Cell) else x for x in window] for window in windows])
  vectors = np.zeros((*mask.shape, TINY.hidden_size), np.float32)
  cells = np.zeros((*mask.shape, 2), np.int32)
  for row, slot in np.argwhere(mask):
    cell = windows[row][slot]
    vectors[row, slot] = np.random.default_rng(cell).standard_normal(TINY.hidden_size)
    cells[row, slot] = cell.row, cell.column
  return ids, ImageTokens(mask, vectors, cells) if mask.any() else None


text = st.sampled_from([0, TINY.eos_token_id, 31, 66])
windows = st.lists(text, min_size=WINDOW, max_size=WINDOW)
counts = st.integers(0, WINDOW)


@functools.cache
def serial(tokens):
  """The logits after the last of `tokens`, and the state, fed one token a step."""
  run = stepper("float32", "auto")
  if not tokens:
    return None, run.start(capacity=64)
  ids, images = inputs(tokens[-1:])
  return run.feed(serial(tokens[:-1])[1], ids, images=images)


@jax.jit
def verify_and_keep(params, state, window, counts, kept):
  """Returns the logits, and the state that each strategy leaves."""
  run = stepper("float32", "auto")

  def decode(state, counts):
    return forward(run.model, params, state, window, run.gather, counts=counts)

  logits, trail = decode(state, counts)
  verified = Verified(state, trail, counts, lambda state, kept: decode(state, kept)[1])
  return logits, [strategy(verified, kept) for strategy in STRATEGIES]


class Sequence:
  def __init__(self, tokens, state):
    self.tokens, self.state, self.saved, self.drafts = tokens, state, [], None

  def has_room(self):
    return len(self.tokens) + WINDOW <= 64

  def can_decode(self):
    return self.has_room() and not self.rest_of_image()

  def rest_of_image(self):
    """The cells that its latest image still lacks."""
    if not (self.tokens and isinstance(last := self.tokens[-1], Cell)):
      return []
    whole = image(last.picture)
    return whole[whole.index(last) + 1 :]


class Lineages(RuleBasedStateMachine):
  """Two sequences. Each rule but the batched one acts on the first, and `swap` exchanges them."""

  def __init__(self):
    super().__init__()
    self.run = stepper("float32", "auto")
    self.this, self.other = (Sequence((), serial(())[1]) for _ in range(2))

  def check_logits(self, sequence, window, logits):
    for i in range(len(logits)):
      assert_same_bits(logits[i], serial((*sequence.tokens, *window[: i + 1]))[0][0, 0])

  @precondition(lambda self: self.this.has_room())
  @rule(window=windows, count=counts)
  def feed(self, window, count):
    window = [*self.this.rest_of_image(), *window][:WINDOW]
    ids, images = inputs(window)
    logits, self.this.state = self.run.feed(self.this.state, ids, count, images)
    self.check_logits(self.this, window, np.asarray(logits)[0, :count])
    self.this.tokens += tuple(window[:count])

  @precondition(lambda self: self.this.has_room())
  @rule(window=windows, at=st.integers(0, 5), picture=st.integers(0, 3), count=counts)
  def feed_an_image(self, window, at, picture, count):
    """It may end inside the image, and then the next feed goes on with it."""
    self.feed([*window[:at], *image(picture), *window[at:]], count)

  @rule(window=windows, count=counts)
  def draft(self, window, count):
    self.this.drafts = window, count

  @precondition(lambda self: self.this.can_decode() and self.other.can_decode())
  @rule(kept=st.tuples(counts, counts), strategy=st.sampled_from(range(len(STRATEGIES))))
  def batch_and_keep(self, kept, strategy):
    pair = self.this, self.other
    window, count = zip(*(one.drafts or ([31] * WINDOW, WINDOW) for one in pair), strict=True)
    kept = np.minimum(kept, count)
    state = jax.tree.map(lambda *rows: np.concatenate(rows), *(one.state for one in pair))
    logits, states = jax.device_get(
      verify_and_keep(self.run.weights.params, state, np.int32(window), np.int32(count), kept)
    )
    for row, one in enumerate(pair):
      self.check_logits(one, window[row], logits[row, : count[row]])
      one.tokens += tuple(window[row][: kept[row]])
      for state in states:
        assert_same_state(state, serial(one.tokens)[1], row)
      one.state = jax.tree.map(lambda x, row=row: x[row : row + 1], states[strategy])

  @rule()
  def checkpoint(self):
    self.this.saved.append((self.this.tokens, checkpoint(self.this.state)))

  @precondition(lambda self: self.this.saved)
  @rule(index=st.integers(0, 3))
  def restore(self, index):
    del self.this.saved[index + 1 :]  # later checkpoints are no longer on this lineage
    self.this.tokens, saved = self.this.saved[-1]
    self.this.state = rollback(self.this.state, saved)

  @rule()
  def fork(self):
    self.other = Sequence(self.this.tokens, self.this.state)

  @rule()
  def swap(self):
    self.this, self.other = self.other, self.this

  @invariant()
  def equals_serial(self):
    for one in (self.this, self.other):
      assert_same_state(one.state, serial(one.tokens)[1])


TestLineages = Lineages.TestCase
TestLineages.settings = settings(max_examples=25, stateful_step_count=30)

PARTS = [
  ".length",
  ".history",
  ".shifts",
  ".layers[0].mixer.memory",
  ".layers[0].mixer.window",
  ".layers[0].ple_window",
  ".layers[1].mixer.window",
]


def test_those_parts_are_the_whole_state_but_its_append_only_caches():
  rest = set(live_parts(serial(())[1])) - set(PARTS)
  assert rest == {f".layers[1].mixer.{cache}" for cache in ("keys", "values", "pooled")}


@pytest.mark.parametrize("part", PARTS)
def test_a_rollback_that_forgets_a_part_fails_the_machine_and_changes_later_logits(
  part, monkeypatch
):
  def forgetful(state, saved, whole=rollback):
    def choose(path, now, then):
      return now if jax.tree_util.keystr(path) == part else then

    return jax.tree.map_with_path(choose, state, whole(state, saved))

  monkeypatch.setitem(globals(), "rollback", forgetful)
  machine, tokens = Lineages(), some_tokens(63).reshape(7, WINDOW).tolist()
  machine.feed(tokens[0], 9)
  machine.feed(tokens[1], 5)
  machine.checkpoint()
  machine.feed_an_image(tokens[2], at=1, picture=0, count=9)
  machine.restore(0)
  with pytest.raises(AssertionError):
    machine.equals_serial()
  with pytest.raises(AssertionError):
    machine.feed(tokens[3], 9)
