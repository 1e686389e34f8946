import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnx.engine.depth import DepthChooser, Misses
from hypothesis import given
from hypothesis import strategies as st

from fnx.model import FlashNext, Trail
from fnx.reference import ReferenceDecoder
from fnx.speculative import Chain, DraftRequest, LookupDrafter, MtpDrafter, with_draft_vocabulary
from tests.support import TINY, assert_same_state, some_tokens, tiny_weights

TOKENS, HEAD = some_tokens(40), MtpDrafter(FlashNext(TINY))


def greedy(logits, drafts, step):
  return logits.argmax(-1).astype(jnp.int32), jax.nn.softmax(logits).max(-1)


@functools.partial(jax.jit, static_argnums=0)
def observe_and_propose(drafter, params, memory, window, streams, kept, min_confidence=0.0):
  memory = drafter.observe(params, memory, window, Trail(None, (), (streams,), None, None), kept)
  token = jnp.take_along_axis(window, kept[:, None], axis=1)[:, 0]
  request = DraftRequest(
    token, 3, jnp.full(len(kept), 3), jnp.full(len(kept), min_confidence), greedy
  )
  proposal, memory = drafter.propose(params, memory, request)
  return memory, proposal, request.usable(proposal.confidence)


def reference_drafts(length, allowed=slice(None)):
  """Greedy drafts after `length` tokens, the head's chance for each, and the trunk's streams."""
  reference, streams = ReferenceDecoder(TINY, tiny_weights().tensors()), []
  for i in range(length):
    reference.step(TOKENS[i])
    streams.append(reference.streams[-1])
    logits, own = reference.draft_step(streams[-1], TOKENS[i + 1])
  drafts, chances = [], []
  for _ in range(3):
    drafts.append(np.arange(TINY.vocab_size)[allowed][logits[allowed].argmax()])
    chances.append(1 / np.exp(logits[allowed] - logits[allowed].max()).sum())
    logits, own = reference.draft_step(own, drafts[-1])
  return drafts, chances, np.array(streams, np.float32)


def feed_head(plan, params=None, min_confidence=0.0):
  streams, memory, end = reference_drafts(30)[2], HEAD.start(1, 64), 0
  for kept in plan:
    window = TOKENS[None, end : end + 6], streams[None, end : end + 6], np.array([kept])
    memory, proposal, count = observe_and_propose(
      HEAD, params or tiny_weights().params, memory, *window, min_confidence
    )
    end += kept
    yield end, memory, proposal, count


def test_the_head_drafts_what_the_reference_head_does_however_its_rows_arrived():
  heads = []
  for plan in ([1, 5, 2, 0, 4, 3, 5], [5, 5, 5, 5]):
    for end, memory, proposal, _ in feed_head(plan):
      drafts, chances, _ = reference_drafts(end)
      assert proposal.tokens[0].tolist() == drafts
      np.testing.assert_allclose(proposal.confidence[0], chances, atol=1e-4)
      assert memory.head.length[0] == end - 1
    heads.append(memory.head)
  assert_same_state(*heads)


def test_the_head_stops_at_the_first_draft_that_is_too_unlikely():
  _, chances, _ = reference_drafts(5)
  threshold = float(chances[0] * (1 + chances[1]) / 2)
  ((_, _, proposal, count),) = feed_head([5], min_confidence=threshold)
  assert count[0] == 1
  assert (proposal.confidence[0] > 0).tolist() == [True, True, False]


def test_a_reduced_vocabulary_drafts_the_best_of_its_ids():
  ids = np.arange(3, 60, 7)
  ((_, _, proposal, _),) = feed_head([5], with_draft_vocabulary(tiny_weights().params, ids))
  assert proposal.tokens[0].tolist() == reference_drafts(5, ids)[0] != reference_drafts(5)[0]


def lookup(drafter, *texts):
  window = np.array([np.resize(text, 16) for text in texts], np.int32)
  kept = np.array([len(text) - 1 for text in texts])
  _, proposal, counts = observe_and_propose(
    drafter, None, drafter.start(len(texts), 32), window, None, kept
  )
  return [row[:count] for row, count in zip(proposal.tokens.tolist(), counts.tolist(), strict=True)]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=16))
def test_lookup_continues_the_longest_and_then_the_latest_match(text):
  matches = [
    (size, end)
    for size in (2, 3, 4)
    for end in range(size, len(text))
    if text[end - size : end] == text[-size:]
  ]
  expected = (text[max(matches)[1] :] * 3)[:3] if matches else []
  assert lookup(LookupDrafter(2, 4), text) == [expected]


def test_a_chain_asks_its_second_drafter_only_where_the_first_has_nothing():
  chain = Chain(LookupDrafter(2, 2), LookupDrafter(1, 1))
  assert lookup(chain, [1, 2, 3, 9, 2, 7, 1, 2], [4, 5, 6, 7, 4], [1, 2, 3]) == [
    [3, 9, 2],
    [5, 6, 7],
    [],
  ]


@pytest.mark.parametrize("chance", [0.0, 0.3, 0.6, 0.8, 0.97])
@pytest.mark.parametrize("draft_cost", [0.03, 0.15, 0.4, 1.0])
def test_adaptive_depth_comes_near_the_best_fixed_depth(chance, draft_cost):
  """Simulated costs, in serial steps, on a machine that is noisy and drifts."""
  chooser, generator = DepthChooser(), np.random.default_rng(0)
  for depth in (0, 0, 1, 1, 2, 2, 3, 3) * 9:
    chooser.record_time(64, depth, 1 + 100.0 * depth)  # another width's costs must not count
  chosen = []
  for _ in range(20):
    misses = Misses()
    for _ in range(50):
      depth = chooser.choose(1, [(misses, 7)])
      slowness = (1.5 + np.sin(len(chosen) / 60)) * generator.lognormal(0, 0.05)
      chooser.record_time(1, depth, (1 + depth * draft_cost) * slowness)
      chooser.record_drafts(misses, int(np.cumprod(generator.random(depth) < chance).sum()), depth)
      chosen.append(depth)
  tokens = np.cumsum(chance ** np.arange(8))
  costs = 1 + draft_cost * np.arange(8)
  assert tokens[chosen].sum() / costs[chosen].sum() > 0.96 * max(tokens / costs)
  assert len(set(chosen[-200:])) > 1  # it keeps probing


def test_adaptive_depth_finds_that_no_drafts_are_best_although_two_beat_one():
  """The first round at a depth is slow, as it is on a processor, which must not mislead it."""
  chooser, misses, generator = DepthChooser(), Misses(), np.random.default_rng(0)
  chosen = [0]
  for _ in range(1000):
    depth = chooser.choose(1, [(misses, 7)])
    chooser.record_time(1, depth, (2.4 + 0.2 * depth if depth else 1) + 2 * (depth != chosen[-1]))
    chooser.record_drafts(misses, int(np.cumprod(generator.random(depth) < 0.6).sum()), depth)
    chosen.append(depth)
  assert chosen[-800:].count(0) > 780


def test_adaptive_depth_stops_drafting_and_starts_again_when_drafts_come_to_pay():
  chooser, misses = DepthChooser(), Misses()

  def depths(rounds, are_right):
    for _ in range(rounds):
      depth = chooser.choose(1, [(misses, 7)])
      chooser.record_time(1, depth, 1 + 0.4 * depth)
      chooser.record_drafts(misses, depth * are_right, depth)
      yield depth

  assert np.count_nonzero(list(depths(1000, False))[-384:]) == 4  # only the probes
  assert list(depths(1000, True))[-192:].count(7) >= 188
