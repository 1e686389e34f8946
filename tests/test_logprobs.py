"""Log-probabilities have the same bits however a token was reached."""

import jax
import numpy as np
import pytest

from fnx.engine.prefix_cache import PrefixCache
from tests.support import TINY, some_tokens, tiny_engine

PROMPT = some_tokens(21)
HOT = {"max_tokens": 30, "temperature": 3.0, "top_k": 40, "stop_tokens": [], "logprobs": 3}


def listed(result):
  return result.tokens, result.logprobs, result.top_logprobs


def serial(**changes):
  return tiny_engine().generate(PROMPT, depth=0, chunk=16, **HOT | changes)


def test_they_are_the_models_own_whatever_the_sampling():
  result = serial(repetition_penalty=2.0, presence_penalty=1.0, logit_bias={3: 4.0})
  logits = tiny_engine().score([*PROMPT, *result.tokens[:-1]], chunk=7)[len(PROMPT) - 1 :]
  expected = logits.astype(np.float64) - np.log(np.exp(logits.astype(np.float64)).sum(1))[:, None]
  np.testing.assert_allclose(result.logprobs, expected[np.arange(30), result.tokens], atol=2e-6)
  for row, top in zip(expected, result.top_logprobs, strict=True):
    ids, values = zip(*top, strict=True)
    assert list(ids) == np.argsort(-row, kind="stable")[:3].tolist()
    np.testing.assert_allclose(values, row[list(ids)], atol=2e-6)
  assert tiny_engine().generate(PROMPT, 2, chunk=16).logprobs is None


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_drafts_a_batch_and_a_resume_change_no_bit(runs_ahead, monkeypatch):
  expected, engine = listed(serial()), tiny_engine()
  monkeypatch.setattr(tiny_engine()._programs, "runs_ahead", runs_ahead)
  monkeypatch.setattr(engine, "prefixes", PrefixCache(2**30, 2048))
  drafted = engine.generate(PROMPT, chunk=16, **HOT)
  batch = engine.batch(3, chunk=16)
  _, resumed, fewer = (batch.submit(PROMPT, **HOT | {"logprobs": k}) for k in (None, 3, 0))
  assert listed(drafted) == listed(resumed.result()) == expected
  assert drafted.accepted > 5 and resumed.result().cached_tokens == len(PROMPT)
  assert listed(fewer.result()) == (*expected[:2], [[]] * 30)


def test_scoring_many_sequences_and_an_echo_give_those_bits_too():
  result = serial()
  whole = [*PROMPT, *result.tokens]
  sequences = [whole[:30], some_tokens(1), whole, some_tokens(140, 1), whole[:2]]
  short, lone, scored, long, pair = tiny_engine().logprobs(sequences, top=3, width=4)
  assert (scored.logprobs[-30:], scored.top_logprobs[-30:]) == listed(result)[1:]
  assert (short.logprobs, pair.logprobs) == (scored.logprobs[:29], scored.logprobs[:1])
  assert (lone.logprobs, len(long.logprobs), scored.tokens) == ([], 139, whole)
  echoed = tiny_engine().generate(PROMPT, chunk=16, echo=True, **HOT)
  assert listed(echoed) == listed(result)
  assert echoed.prompt_logprobs == scored.logprobs[:20]
  assert echoed.prompt_top_logprobs == scored.top_logprobs[:20]
  assert tiny_engine().logprobs([]) == []


def test_scoring_holds_the_logits_of_one_step_at_a_time(monkeypatch):
  engine, sizes = tiny_engine(), []
  real = engine._programs.logprobs

  def watched(*arguments):
    alive = (x for x in jax.live_arrays() if x.ndim == 3 and x.shape[-1] == TINY.vocab_size)
    sizes.append(sum(x.shape[0] * x.shape[1] for x in alive))
    return real(*arguments)

  monkeypatch.setattr(engine._programs, "logprobs", watched)
  engine.logprobs([some_tokens(256)] * 4, top=3, width=4)
  assert len(sizes) == 4 and len(set(sizes)) == 1
