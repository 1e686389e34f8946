"""What reinforcement learning needs of a reply: siblings, the sampler's chances, routing."""

import json

import jax
import numpy as np
import pytest
import scipy.special

import fnx
from fnx.cli import main
from fnx.ple import HostGather
from fnx.train import logprobs, token_logprobs
from fnx.weights import save
from tests.support import TINY, assert_same_bits, some_tokens, tiny_engine, tiny_weights

PROMPT = some_tokens(30)
SAMPLED = {"max_tokens": 12, "temperature": 2.0, "stop_tokens": []}
STEERED = {
  "temperature": 1.7,
  "top_k": 20,
  "top_p": 0.9,
  "min_p": 0.02,
  "presence_penalty": 0.3,
  "frequency_penalty": 0.2,
  "repetition_penalty": 1.2,
  "logit_bias": {7: 1.5},
}


def whole(reply):
  return np.array([*PROMPT, *reply.tokens])


def told(reply):
  arrays = reply.experts.tolist(), reply.table_rows.tolist()
  return reply.tokens, reply.logprobs, reply.prompt_logprobs, reply.accepted_by_depth, *arrays


def test_siblings_share_one_prefill_and_equal_their_solo_runs():
  settings = SAMPLED | {"logprobs": 0, "echo": True, "routing": True}
  tickets = tiny_engine().batch(2).submit(PROMPT, seed=5, n=5, **settings)
  tickets.pop(0).cancel()
  replies = [ticket.result() for ticket in tickets]
  assert [reply.prefilled_tokens for reply in replies] == [30, 0, 0, 0]
  assert len({tuple(reply.tokens) for reply in replies}) == 4
  for seed, reply in enumerate(replies, 6):
    assert told(reply) == told(tiny_engine().generate(PROMPT, seed=seed, **settings))
  pair = tiny_engine().generate(PROMPT, seed=6, n=2, **settings)
  assert list(map(told, pair)) == list(map(told, replies[:2]))


def test_a_sibling_that_begins_under_new_parameters_is_prefilled_anew():
  engine = fnx.Engine(tiny_weights())
  batch = engine.batch(1)
  first, second = batch.submit(PROMPT, n=2, **SAMPLED)
  first.result()
  engine.use_params(jax.tree.map(lambda x: 1.5 * x, engine.weights.params))
  assert second.result().prefilled_tokens == 30
  assert second.tokens == engine.generate(PROMPT, seed=1, **SAMPLED).tokens


@pytest.mark.parametrize(
  ("call", "settings", "cause"),
  [
    ("generate", {"n": 2}, "temperature above 0"),
    ("generate", {"n": 0}, "n must be from 1"),
    ("generate", {"n": 2, "temperature": 1, "on_tokens": print}, "tell n replies apart"),
    ("stream", {"n": 2}, "one reply"),
  ],
)
def test_siblings_that_cannot_be_are_refused(call, settings, cause):
  with pytest.raises(fnx.FnxError, match=cause):
    getattr(tiny_engine(), call)(PROMPT, **settings)


def test_acceptance_by_depth_follows_the_rounds():
  steps = []
  reply = tiny_engine().generate(PROMPT, 40, 3, 3.0, stop_tokens=[], on_tokens=steps.append)
  kept = np.array([len(step) - 1 for step in steps[1:]])
  assert reply.accepted_by_depth == [(kept > depth).sum() for depth in range(3)]
  assert reply.accepted_by_depth[1] > 0
  assert sum(reply.drafted_by_depth) == reply.drafted
  assert reply.acceptance_by_depth[0] == reply.accepted_by_depth[0] / reply.drafted_by_depth[0]
  assert tiny_engine().generate(PROMPT, 3, 0).acceptance_by_depth == []


def test_the_samplers_chances_are_those_of_its_distribution():
  settings = SAMPLED | {"sampled_logprobs": True, "logprobs": 0}
  reply = tiny_engine().generate(PROMPT, top_k=5, **settings)
  scores = tiny_engine().score(whole(reply))[29:-1].astype(float) / 2
  totals = scipy.special.logsumexp(np.sort(scores)[:, -5:], axis=1)
  expected = scores[np.arange(12), reply.tokens] - totals
  np.testing.assert_allclose(reply.sampled_logprobs, expected, atol=1e-5)
  plain = tiny_engine().generate(PROMPT, **settings | {"temperature": 1})
  assert plain.sampled_logprobs == plain.logprobs
  greedy = tiny_engine().generate(PROMPT, **settings | {"temperature": 0})
  assert greedy.sampled_logprobs == [0] * 12


def test_the_trainer_sees_the_samplers_chances_and_replays_the_routing(monkeypatch):
  monkeypatch.setattr(logprobs, "_LOGITS_AT_ONCE", 25 * TINY.vocab_size)
  engine = tiny_engine()
  settings = SAMPLED | STEERED | {"sampled_logprobs": True, "routing": True}
  replies = engine.generate(PROMPT, n=2, **settings)
  assert (
    replies[0].sampled_logprobs == engine.generate(PROMPT, depth=0, **settings).sampled_logprobs
  )
  tokens = np.stack(list(map(whole, replies)))
  gather = HostGather(engine.weights.table)

  def total(params, experts):
    known = {"reply_start": 30, "replay": experts, **replies[0].sampling}
    found = token_logprobs(engine.model, params, tokens, gather, **known)
    return found[:, 29:].sum(), found

  step = fnx.jit(jax.grad(total, has_aux=True))
  experts = np.stack([reply.experts for reply in replies])
  gradients, found = step(engine.weights.params, experts)
  assert found[:, 29:].tolist() == [reply.sampled_logprobs for reply in replies]
  assert np.isneginf(found[:, :29]).any()
  assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
  assert gradients["layers_0"]["mlp"]["gate"]["weight"].any()
  assert (step(engine.weights.params, (experts + 1) % TINY.num_experts)[1] != found).any()


@pytest.mark.parametrize(
  ("keywords", "cause"),
  [
    ({"temprature": 1}, "temprature"),
    ({"top_p": 2}, "top_p must be from 0 to 1"),
    ({"presence_penalty": 1}, "needs reply_start"),
    ({"reply_start": [1, 2]}, "one for each of the 1 rows"),
    ({"replay": np.zeros((1, 30, 2, 2), int)}, r"\[1, 29, 2, 2\]"),
  ],
)
def test_the_trainer_refuses_what_it_cannot_apply(keywords, cause):
  engine = tiny_engine()
  with pytest.raises(fnx.FnxError, match=cause):
    gather = HostGather(engine.weights.table)
    token_logprobs(engine.model, engine.weights.params, PROMPT[None], gather, **keywords)


def test_a_recording_is_the_same_however_the_tokens_were_run():
  engine = fnx.Engine(tiny_weights(), prefix_budget=2**22)
  drafted, serial = (engine.generate(PROMPT, depth=x, routing=True, **SAMPLED) for x in (3, 0))
  _, scores = engine.logprobs([PROMPT[:1], whole(drafted)], routing=True)
  assert drafted.experts.shape == (41, 2, 2) and drafted.accepted
  for other in (serial, scores):
    assert_same_bits(other.experts, drafted.experts)
    assert_same_bits(other.table_rows, drafted.table_rows)
  table = engine.weights.table
  rows = table.gather(np.array([TINY.eos_token_id] * 2 + scores.tokens[:-1]))
  assert_same_bits(table.values(drafted.table_rows.ravel()).reshape(rows.shape), rows)
  assert engine.generate(PROMPT, 2).experts is None


def test_a_replay_runs_the_recorded_experts_each_with_its_own_share():
  engine = tiny_engine()
  (own,) = engine.logprobs([PROMPT], routing=True)
  other = (own.experts + np.arange(29)[:, None, None]) % TINY.num_experts
  partly = np.where(np.arange(29)[:, None, None] < 21, -1, other)
  replays = [own.experts, own.experts[..., ::-1], other, partly]
  same, swapped, moved, late = engine.logprobs([PROMPT] * 4, replay=replays, routing=True)
  assert same == own and swapped == own  # a sum of two has no order
  assert_same_bits(moved.experts, other.astype(np.int32))
  assert late.logprobs[:21] == own.logprobs[:21] and late.logprobs[21] != own.logprobs[21]

  def forced(logits, site):
    experts = jax.numpy.asarray(other[:, site.layer])[site.position]
    return jax.nn.softmax(logits[experts]), experts

  routed = fnx.Engine(tiny_weights(), parts=fnx.Parts(router=forced))
  np.testing.assert_allclose(moved.logprobs, routed.logprobs([PROMPT])[0].logprobs, atol=1e-4)
  for refusing, replay, cause in (
    (routed, [other], "only the stock router"),
    (engine, [other[1:]], r"\[29, 2, 2\]"),
    (engine, [other + 1], "from 0 to 4"),
    (engine, [other] * 2, "an item for each"),
  ):
    with pytest.raises(fnx.FnxError, match=cause):
      refusing.logprobs([PROMPT], replay=replay)


def test_the_command_line_gives_siblings_and_their_routing(tmp_path, capsys):
  save(tiny_weights(), tmp_path / "model")
  np.save(tmp_path / "ids.npy", PROMPT)
  paths = f"--model={tmp_path}/model", f"--tokens={tmp_path}/ids.npy"
  main(["generate", *paths, "--n=2", "--routing", "--temperature=2", "--max_tokens=12"])
  printed = list(map(json.loads, capsys.readouterr().out.splitlines()))
  replies = tiny_engine().generate(PROMPT, 12, 3, 2.0, n=2, routing=True)
  assert [x["experts"] for x in printed] == [reply.experts.tolist() for reply in replies]
