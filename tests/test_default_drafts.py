"""Requests that name no depth. Timings decide their rounds, so most tests here dictate those."""

import itertools

import jax
import numpy as np
import pytest

import fnx
from fnx import ops
from fnx.engine.prefix_cache import PrefixCache
from fnx.engine.programs import Programs
from fnx.gain import Chooser
from fnx.gain.offers import COPIED
from fnx.speculative import RejectionSampling, TrailCommit
from tests.support import TINY, assert_same_bits, some_tokens, tiny_engine, tiny_weights

pytestmark = pytest.mark.usefixtures("drafts_by_timings")
PROMPT = some_tokens(13)
HOT = {"max_tokens": 60, "temperature": 3.0, "stop_tokens": [], "chunk": 16}
SERIAL, HEAD, LOOKUP = range(3)


def dictate(monkeypatch, kinds, script=()):
  """The head's less confident drafts are left out, and every seventh token of a copy is wrong."""
  turns = itertools.cycle(kinds)
  copy = np.resize(script, 200) ^ (np.arange(200) % 7 == 0) if len(script) else None

  def choose(chooser, width, texts):
    choice = chooser.choices(width)[kind := next(turns)]
    for row, text in texts.items():
      if kind == HEAD:
        choice.offer.limit[row], choice.offer.chances[:] = 3, np.linspace(0, 3, 16).clip(0, 1)
      elif kind == LOOKUP:
        choice.offer.copied[row] = copy[len(text) :][:COPIED]
        choice.offer.copied_at[row], choice.offer.copied_limit[row] = len(text), 2 + row
    offer = choice.offer and choice.offer.replace(least_to_verify=np.float32(0.5))
    return choice._replace(offer=offer, most_rounds=3)

  monkeypatch.setattr(Chooser, "choose", choose)
  monkeypatch.setattr(Chooser, "record", lambda *_: None)


def reply_and_state(engine, monkeypatch, **settings):
  monkeypatch.setattr(engine, "prefixes", PrefixCache(2**30, 2048))
  result = engine.generate(PROMPT, **HOT | settings)
  return result, list(engine.prefixes)[-1].arrays


@pytest.mark.parametrize(
  ("backend", "rollback"),
  [
    ("auto", "trail"),
    ("auto", "slots"),
    pytest.param("xla", "trail", marks=pytest.mark.slow),
    ("cuda-emulated", "trail"),
  ],
)
def test_any_order_of_programs_gives_serials_bits(backend, rollback, monkeypatch):
  engine = tiny_engine() if backend == "auto" else fnx.Engine(tiny_weights(), backend=backend)
  count = {"max_tokens": 24 if backend == "cuda-emulated" else 60, "rollback": rollback}
  dictate(monkeypatch, [SERIAL])
  serial, expected = reply_and_state(engine, monkeypatch, **count)
  dictate(monkeypatch, [HEAD, LOOKUP, SERIAL, HEAD], [*PROMPT, *serial.tokens])
  drafted, arrays = reply_and_state(engine, monkeypatch, **count)
  assert drafted.tokens == serial.tokens
  assert 0 == serial.drafted < drafted.accepted < drafted.drafted < 3 * drafted.rounds
  assert len(drafted.tokens) == 1 + drafted.rounds + drafted.accepted
  assert drafted.ngram_rows == engine.config.ngram_heads * (13 + drafted.rounds + drafted.drafted)
  for name in expected:
    if not name.startswith("memory") and not name.endswith("pooled"):  # which ends with leftovers
      assert_same_bits(arrays[name], expected[name])


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_rows_that_join_and_leave_get_serials_tokens_and_chances(runs_ahead, monkeypatch):
  engine = tiny_engine()
  monkeypatch.setattr(engine._programs, "runs_ahead", runs_ahead)
  requests = [
    {"max_tokens": 60, "seed": 0},
    {"max_tokens": 9, "seed": 1, "logprobs": 0},
    {"max_tokens": 20, "seed": 2, "depth": 0},
    {"max_tokens": 7, "seed": 3, "depth": 3},
    {"max_tokens": 40, "seed": 4},
  ]
  solo = [engine.generate(PROMPT, **HOT | each | {"depth": 0}) for each in requests]
  dictate(monkeypatch, [SERIAL, HEAD, LOOKUP, HEAD, HEAD], [*PROMPT, *solo[0].tokens])
  batch = engine.batch(2, chunk=16)
  tickets = [batch.submit(PROMPT, temperature=3.0, stop_tokens=[], **each) for each in requests]
  results = [ticket.result() for ticket in tickets]
  assert [(x.tokens, x.logprobs) for x in results] == [(x.tokens, x.logprobs) for x in solo]
  assert results[0].accepted and not results[2].drafted


def test_a_resting_head_does_nothing_and_then_catches_up_to_the_bit(monkeypatch):
  engine = tiny_engine()
  awake, expected = reply_and_state(engine, monkeypatch, depth=3)
  dictate(monkeypatch, [SERIAL, LOOKUP], [*PROMPT, *awake.tokens])
  assert reply_and_state(engine, monkeypatch)[1]["memory-head-length"] == len(PROMPT) - 1
  dictate(monkeypatch, [SERIAL, LOOKUP] * 3 + [HEAD] * 60, [*PROMPT, *awake.tokens])
  _, arrays = reply_and_state(engine, monkeypatch)
  length = len(PROMPT) + 58
  assert arrays["memory-head-length"] == length
  for name in ("memory-head-layers-0-mixer-keys", "memory-head-layers-0-mixer-values"):
    assert_same_bits(arrays[name][:, :length], expected[name][:, :length])
  assert_same_bits(arrays["memory-streams"], expected["memory-streams"])


def test_lookups_rounds_are_undone_by_the_strategy_that_was_asked_for(monkeypatch):
  widths = []

  def strategy(verified, kept):
    widths.append(verified.trail.streams[0].shape[1])
    return TrailCommit()(verified, kept)

  dictate(monkeypatch, [SERIAL, LOOKUP], PROMPT)
  tiny_engine().generate(PROMPT, **HOT | {"max_tokens": 9}, rollback=strategy)
  assert set(widths) == {8}


def test_lookup_joins_in_by_itself_when_the_text_repeats():
  """The bias makes the reply repeat one token, for which no cost could be too high."""
  engine = fnx.Engine(tiny_weights())
  settings = HOT | {"max_tokens": 200, "logit_bias": {5: 1000.0}}
  result = engine.generate(PROMPT, **settings)
  assert result.tokens == [5] * 200
  assert len(result.accepted_by_depth) == 7  # which the head does not reach


def test_timings_do_not_decide_which_programs_run(monkeypatch):
  kinds, real = set(), Programs.rounds
  monkeypatch.setattr(Programs, "rounds", lambda *x: kinds.add(x[3][:2]) or real(*x))
  fnx.Engine(tiny_weights()).generate(PROMPT, **HOT | {"max_tokens": 24})
  assert kinds == {(0, False), (3, True), (7, False)}


def test_a_call_runs_several_rounds_but_a_caller_sees_each(monkeypatch):
  calls, real, steps = [], Programs.rounds, []
  monkeypatch.setattr(Programs, "rounds", lambda *x: calls.append(1) or real(*x))
  monkeypatch.setattr("fnx.engine.rounds._CALL_S", 1000)
  whole = tiny_engine().generate(PROMPT, depth=0, on_tokens=steps.append, **HOT)
  assert len(steps) == 60 and len(calls) <= 5
  batch = tiny_engine().batch(1, chunk=16)
  ticket = batch.submit(PROMPT, 60, 0, 3.0, stop_tokens=[])
  for _ in range(6):
    batch.step()
  ticket.cancel()
  assert ticket.result().tokens == whole.tokens[:7]
  batch = tiny_engine().batch(2, chunk=16)
  for steps_before in (3, 0):
    late = batch.submit(PROMPT, 60, 0, 3.0, stop_tokens=[])
    for _ in range(1 + steps_before):
      batch.step()
  assert late.tokens == whole.tokens[:2]  # it does not wait for the rounds that ran before it


def test_no_call_runs_on_while_a_request_could_join(monkeypatch):
  counts, real = [], Programs.rounds
  monkeypatch.setattr("fnx.engine.rounds._CALL_S", 1000)
  for _ in range(2):  # the first times a round
    batch = tiny_engine().batch(2, chunk=16)
    for _ in range(3):
      batch.submit(PROMPT, 60, 0, 3.0, stop_tokens=[])
    batch.run()
    monkeypatch.setattr(Programs, "rounds", lambda *x: counts.append(x[-1]) or real(*x))
  assert counts[:2] == [1, 16]


def test_a_call_is_kept_short(monkeypatch):
  counts, real = [], Programs.rounds
  monkeypatch.setattr(Programs, "rounds", lambda *x: counts.append(x[-1]) or real(*x))
  monkeypatch.setattr("fnx.engine.rounds._CALL_S", 1e-9)
  tiny_engine().generate(PROMPT, depth=0, **HOT)
  assert counts == [1] * 59


@pytest.mark.optimised
def test_the_loop_of_rounds_copies_no_cache(monkeypatch):
  monkeypatch.setattr("fnx.engine.request.capacity_for", lambda _: 2**16)
  dictate(monkeypatch, [HEAD])
  engine = fnx.Engine(tiny_weights())
  engine.generate(PROMPT, 3, chunk=16, stop_tokens=[])
  (program,) = (x for key, (x, _) in engine._programs._compiled.items() if key[0] == "round")
  assert program.scratch_bytes < 2**16 * TINY.num_key_value_heads * TINY.head_dim * 4


def test_a_named_depth_and_another_rule_never_ask_the_chooser(monkeypatch):
  monkeypatch.setattr(Chooser, "choose", lambda *_: 1 / 0)
  named = tiny_engine().generate(PROMPT, depth=3, **HOT)
  assert named.drafted >= 3 * (named.rounds - 3)
  engine = fnx.Engine(tiny_weights(), parts=fnx.Parts(acceptance=RejectionSampling()))
  assert engine.generate(PROMPT, **HOT).tokens == engine.generate(PROMPT, depth=3, **HOT).tokens


def test_a_head_with_a_coarse_pass_drafts_and_changes_no_token(monkeypatch):
  monkeypatch.setattr("fnx.gain.shortlists.CANDIDATES", 32)
  monkeypatch.setattr("fnx.gain.shortlists._LEAST_ROWS", 1)
  engine = fnx.Engine(fnx.weights.random_weights(fnx.weights.PRESETS["tiny"]))
  settings = HOT | {"temperature": 1.0, "top_k": 1}
  drafted = engine.generate(PROMPT, depth=1, **settings)
  coarse = engine._drafting._two_passes.coarse
  assert drafted.tokens == engine.generate(PROMPT, depth=0, **settings).tokens
  planned = [fnx.engine.plan(engine.config, 64, depth=depth).weights for depth in (0, 1)]
  assert planned[1] - planned[0] == coarse.blocks.nbytes
  engine.batch()
  assert engine._drafting._two_passes.coarse is coarse
  engine.use_params(jax.tree.map(np.negative, engine.weights.params))
  engine.batch()
  assert engine._drafting._two_passes.coarse is not coarse


def test_a_product_gives_nan_for_a_blank_row_and_the_same_bits_for_the_others():
  generator = np.random.default_rng(0)
  x, stack = (generator.standard_normal(s, np.float32) for s in ((3, 64), (3, 16, 64)))
  whole = ops.expert_matmul(x, np.arange(3), jax.device_put(stack))
  x[1] = np.nan
  some = ops.expert_matmul(x, np.arange(3), jax.device_put(stack))
  assert np.isnan(some[1]).all()
  assert_same_bits(some[::2], whole[::2])
