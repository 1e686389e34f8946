"""Several requests at once. Each is compared with its solo run, counters included."""

import dataclasses

import jax
import numpy as np
import pytest

import fnx
from fnx.engine.programs import context_shapes
from fnx.ple import Table
from fnx.prefixes.prefix import Prefix
from fnx.speculative import Decoder, MtpDrafter
from tests.support import assert_same_state, some_tokens, tiny_engine

# Hot sampling makes the random head agree often, so that rows keep different numbers of drafts.
REQUESTS = [
  {"prompt": some_tokens(13, 1), "max_tokens": 50, "temperature": 3.0, "seed": 1},
  {"prompt": some_tokens(22, 2), "max_tokens": 9},
  {"prompt": some_tokens(1, 3), "max_tokens": 1},
  {"prompt": some_tokens(70, 4), "max_tokens": 40, "temperature": 2.0, "top_k": 30, "seed": 2},
  {"prompt": some_tokens(5, 5), "max_tokens": 30, "temperature": 9.0, "presence_penalty": 1.0},
]
REQUESTS = [{"stop_tokens": [], **request} for request in REQUESTS]


@pytest.fixture(autouse=True, params=["in turn", "a round ahead"])
def as_on_a_gpu(request, monkeypatch):
  if request.param == "a round ahead":
    monkeypatch.setattr(tiny_engine()._programs, "runs_ahead", True)


def outcome(result):
  return dataclasses.replace(result, compile_s=0, prefill_s=0, decode_s=0, ngram_blocked_s=0)


def solo(request):
  return outcome(tiny_engine().generate(**request, chunk=16))


def start(width=2):
  return tiny_engine().batch(width, chunk=16)


@pytest.mark.parametrize("width", [2, 3])
def test_requests_that_join_and_leave_equal_their_solo_runs(width):
  batch, tickets = start(width), []
  for request in REQUESTS:
    tickets.append(batch.submit(**request))
    batch.step()
  batch.run()
  assert [outcome(ticket.result()) for ticket in tickets] == list(map(solo, REQUESTS))
  assert tickets[0].result().accepted > 10


def test_each_request_keeps_its_own_depth():
  batch = start()
  deep, shallow = (
    batch.submit(**REQUESTS[0]),
    batch.submit(**{**REQUESTS[0], "max_tokens": 9}, depth=1),
  )
  assert shallow.result().tokens == deep.result().tokens[:9]
  assert 0 < shallow.result().drafted <= shallow.result().rounds
  assert outcome(deep.result()) == solo(REQUESTS[0])


def test_decoding_goes_on_while_a_long_prompt_is_prefilled():
  batch = start()
  running, long = batch.submit(**REQUESTS[0]), batch.submit(**REQUESTS[3])
  batch.step()
  for _ in range(4):
    before = len(running.tokens)
    batch.step()
    assert len(running.tokens) > before and not long.tokens


@pytest.mark.parametrize("steps", [0, 3, 8], ids=["waiting", "in prefill", "decoding"])
def test_a_cancelled_request_keeps_its_tokens_and_disturbs_no_other(steps):
  batch = start()
  first, doomed, last = (batch.submit(**REQUESTS[i]) for i in (0, 3, 4))
  for _ in range(steps):
    batch.step()
  doomed.cancel()
  so_far = doomed.tokens
  batch.run()
  assert (doomed.result().finish_reason, doomed.result().tokens) == ("cancelled", so_far)
  assert so_far == solo(REQUESTS[3]).tokens[: len(so_far)] and bool(so_far) == (steps == 8)
  assert [outcome(first.result()), outcome(last.result())] == [solo(REQUESTS[0]), solo(REQUESTS[4])]


@pytest.mark.parametrize("fault", ["table in prefill", "table in a round", "NaN rows", "callback"])
def test_a_failed_request_disturbs_no_other_and_its_slot_leaks_nothing(fault, monkeypatch):
  expected, real = [solo(REQUESTS[0]), solo(REQUESTS[4])], Table.gather
  fed = [*REQUESTS[3]["prompt"], *solo(REQUESTS[3]).tokens]
  marked = fed[14:17] if fault == "table in prefill" else fed[68:71]

  def gather(table, tokens, counters=None):
    if fault == "callback" or tokens[:3].tolist() != marked:
      return real(table, tokens, counters)
    if fault == "NaN rows":
      return real(table, tokens, counters) * np.nan
    raise OSError("bad sector")

  monkeypatch.setattr(Table, "gather", gather)
  batch = start()
  first = batch.submit(**REQUESTS[0])
  doomed = batch.submit(**REQUESTS[3], on_tokens=(lambda _: 1 / 0) if fault == "callback" else None)
  last = batch.submit(**REQUESTS[4])
  batch.run()
  with pytest.raises(ZeroDivisionError if fault == "callback" else fnx.FnxError):
    doomed.result()
  assert [outcome(first.result()), outcome(last.result())] == expected


def test_a_prefix_moves_between_capacities_unchanged():
  model = tiny_engine().model
  decoder = Decoder(model, drafter=MtpDrafter(model))
  generator = np.random.default_rng(0)
  shapes = context_shapes(decoder, 1, 20)
  context = jax.tree.map(lambda x: generator.integers(1, 20, x.shape).astype(x.dtype), shapes)
  prefix = Prefix.of(some_tokens(20), "mtp", context, shapes)
  grown = prefix.restored(context_shapes(decoder, 1, 4096))
  assert grown.state.layers[1].mixer.keys.shape[1] == 4096
  assert_same_state(grown.state, context.state)
  assert_same_state(grown.memory.head, context.memory.head)


def test_a_join_and_a_leave_keep_the_caches_where_they_are():
  batch = start(3)
  running = [batch.submit(**REQUESTS[0] | {"max_tokens": 200}) for _ in range(3)]
  for _ in running:
    batch.step()

  def addresses():
    cache = batch._slots.rows.context.state.layers[1].mixer
    return [each.unsafe_buffer_pointer() for each in (cache.keys, cache.values, cache.pooled)]

  before = addresses()
  running[1].cancel()
  late = batch.submit(**REQUESTS[1])
  assert outcome(late.result()) == solo(REQUESTS[1])
  assert addresses() == before


def test_a_batch_narrows_around_its_last_request():
  expected = solo(REQUESTS[0] | {"max_tokens": 150})  # which compiles the narrow round
  batch = start(3)
  *others, last = (batch.submit(**REQUESTS[0] | {"max_tokens": n}) for n in (20, 20, 150))
  assert all(ticket.result().tokens for ticket in others)
  while batch._slots.width == 3:
    batch.step()
  assert not last.done and batch._slots.requests.keys() == {0}
  assert outcome(last.result()) == expected
