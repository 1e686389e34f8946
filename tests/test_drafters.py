import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnx import ops
from fnx.gain import shortlists
from fnx.gain.offers import GRADES, ChoosyRequest, Offer
from fnx.gain.shortlists import TwoPasses, Vocabulary
from fnx.model import FlashNext, Trail
from fnx.reference import ReferenceDecoder
from fnx.speculative import Chain, DraftRequest, LookupDrafter, MtpDrafter
from fnx.speculative.mtp import SHORTLIST
from fnx.storage.quantised import Quantised
from tests.support import TINY, assert_same_state, some_tokens, tiny_weights

TOKENS, HEAD = some_tokens(40), MtpDrafter(FlashNext(TINY))


def greedy(logits, drafts, step):
  return logits.argmax(-1).astype(jnp.int32), jax.nn.softmax(logits).max(-1)


@functools.partial(jax.jit, static_argnums=0)
def observe_and_propose(drafter, params, memory, window, streams, kept, offer=None):
  memory = drafter.observe(params, memory, window, Trail(None, (), (streams,), None, None), kept)
  token = jnp.take_along_axis(window, kept[:, None], axis=1)[:, 0]
  request = DraftRequest(token, 3, jnp.full(len(kept), 3), greedy)
  request = ChoosyRequest(**vars(request), offer=offer) if offer else request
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


def feed_head(plan, params=None, offer=None):
  streams, memory, end = reference_drafts(30)[2], HEAD.start(1, 64), 0
  for kept in plan:
    window = TOKENS[None, end : end + 6], streams[None, end : end + 6], np.array([kept])
    memory, proposal, count = observe_and_propose(
      HEAD, params or tiny_weights().params, memory, *window, offer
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


@pytest.mark.parametrize(
  ("to_verify", "to_go_on", "made", "verified"),
  [(0.1, 0.1, 3, 3), (0.3, 0.3, 2, 1), (0.2, 0.3, 2, 2), (0.2, 0.6, 1, 1), (0.6, 0.6, 1, 0)],
)
def test_the_head_stops_where_another_draft_would_not_pay(to_verify, to_go_on, made, verified):
  offer = Offer.of_nothing(1).replace(
    chances=np.full(GRADES, 0.5, np.float32),
    least_to_verify=np.float32(to_verify),
    least_to_go_on=np.float32(to_go_on),
  )
  ((_, _, proposal, count),) = feed_head([5], offer=offer)
  assert (np.count_nonzero(proposal.confidence), count[0]) == (made, verified)


def test_a_reduced_vocabulary_drafts_the_best_of_its_ids():
  ids, params = np.arange(3, 60, 7), tiny_weights().params
  listed = Vocabulary.of(params["lm_head"]["weight"], ids)
  ((_, _, proposal, _),) = feed_head([5], params | {SHORTLIST: listed})
  assert proposal.tokens[0].tolist() == reference_drafts(5, ids)[0] != reference_drafts(5)[0]


@pytest.mark.parametrize("is_quantised", [False, True])
def test_two_passes_find_the_best_ids_and_give_them_their_own_bits(is_quantised, monkeypatch):
  """The rows share a large part, as trained ones do, and do not fill their last turn."""
  monkeypatch.setattr(shortlists, "CANDIDATES", 256)
  generator = np.random.default_rng(0)
  values = generator.standard_normal((4000, 128), np.float32)
  best = generator.integers(3800, 4000, 24)
  x = values[best] + generator.standard_normal((24, 128), np.float32)
  values += 20 * generator.standard_normal(128, np.float32)
  matrix = Quantised.of(values, 8, 32) if is_quantised else values
  two_passes = TwoPasses.of(jax.device_put(matrix), ops.find_backend("auto"))
  found, whole = np.asarray(ops.matmul(x, two_passes)), np.asarray(ops.matmul(x, matrix))
  is_listed = np.isfinite(found)
  assert (is_listed.sum(1) == 256).all()
  assert (found[is_listed] == whole[is_listed]).all()
  assert found.argmax(1).tolist() == whole.argmax(1).tolist() == best.tolist()
  assert (np.asarray(ops.matmul(x[3:4], two_passes)) == found[3]).all()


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
