import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest

import fnx
from fnx.engine import Validator
from fnx.ple import Table
from fnx.weights import random_weights
from tests.support import (
  TINY,
  assert_same_bits,
  both_dtypes,
  some_tokens,
  tiny,
  tiny_engine,
  tiny_weights,
)

PROMPT = some_tokens(13)


def with_generation_config(**stored):
  files = {"generation_config.json": json.dumps(stored).encode()}
  return dataclasses.replace(tiny_weights(), files=files)


@both_dtypes
def test_scores_have_the_same_bits_at_every_chunk(dtype):
  engine, tokens = tiny_engine(dtype), some_tokens(50)
  whole = engine.score(tokens)
  assert whole.shape == (50, TINY.vocab_size)
  for chunk in (1, 7):
    assert_same_bits(engine.score(tokens, chunk=chunk), whole)


@pytest.mark.parametrize("temperature", [0.0, 3.0])
def test_drafted_equals_serial_and_the_counters_add_up(temperature):
  engine, steps = tiny_engine(), []
  settings = {"max_tokens": 60, "temperature": temperature, "stop_tokens": []}
  drafted = engine.generate(some_tokens(40), chunk=16, on_tokens=steps.append, **settings)
  serial = engine.generate(some_tokens(40), chunk=16, depth=0, **settings)
  assert drafted.tokens == serial.tokens == [token for step in steps for token in step]
  assert (serial.rounds, serial.drafted, serial.accepted) == (59, 0, 0)
  assert (drafted.finish_reason, drafted.text, drafted.rounds) == ("length", None, len(steps) - 1)
  assert drafted.accepted > 10 or not temperature  # shared noise makes even a random head agree
  for result in (drafted, serial):
    assert result.ngram_rows == TINY.ngram_heads * (40 + result.rounds + result.drafted)
    assert result.ngram_rows == result.ngram_dedup_rows + result.ngram_disk_reads


def test_chained_drafts_from_a_few_ids_equal_serial():
  settings = {"max_tokens": 80, "temperature": 3.0, "stop_tokens": [], "chunk": 16}
  options = {"drafter": "lookup+mtp", "depth": 1, "draft_vocab": 50}
  drafted = tiny_engine().generate(PROMPT, **settings, **options)
  assert drafted.tokens == tiny_engine().generate(PROMPT, depth=0, **settings).tokens
  assert 0 < drafted.accepted <= drafted.drafted <= drafted.rounds


def test_a_stop_token_ends_the_reply_and_is_part_of_it():
  free = tiny_engine().generate(PROMPT, 9, presence_penalty=100, stop_tokens=[])
  stopped = tiny_engine().generate(PROMPT, 9, presence_penalty=100, stop_tokens=[free.tokens[8]])
  assert (stopped.tokens, stopped.finish_reason) == (free.tokens, "stop")


def test_generation_ends_at_the_context_limit():
  result = tiny_engine().generate(some_tokens(297), 10**12, chunk=16, stop_tokens=[])
  assert (len(result.tokens), result.finish_reason) == (4, "length")


def test_new_settings_compile_nothing_and_leave_no_trace():
  first = tiny_engine().generate(PROMPT, 20, temperature=1.0, seed=1)
  other = tiny_engine().generate(PROMPT[:1], 30, temperature=0.5, top_k=3, seed=2, stop_tokens=[4])
  assert other.compile_s == 0
  assert tiny_engine().generate(PROMPT, 20, temperature=1.0, seed=1).tokens == first.tokens


def test_defaults_come_from_the_generation_config_and_arguments_win(monkeypatch):
  stored = {"do_sample": True, "top_k": 20, "top_p": 0.95, "eos_token_id": [9, 5, 248_044]}
  engine = tiny_engine()
  sampled = engine.generate(PROMPT, temperature=1.0, top_k=20, top_p=0.95, stop_tokens=[9, 5])
  greedy = engine.generate(PROMPT, stop_tokens=[9, 5])
  monkeypatch.setattr(engine, "validator", Validator(with_generation_config(**stored)))
  assert engine.generate(PROMPT).tokens == sampled.tokens != greedy.tokens
  assert engine.generate(PROMPT, temperature=0).tokens == greedy.tokens


@pytest.mark.parametrize("off", [False, "false", 0])
def test_without_sampling_or_stops_in_the_generation_config(off):
  defaults = Validator(with_generation_config(do_sample=off, temperature=0.6)).defaults
  assert defaults.sampling == {"temperature": 0.0}
  assert defaults.stop_tokens == [TINY.eos_token_id]


def test_a_model_with_no_head_or_table_decodes_without_drafts_and_says_so(caplog):
  config = tiny(mtp_num_hidden_layers=0, ple_layer_ids=(), layer_types=("linear_attention",))
  result = fnx.Engine(random_weights(config)).generate(PROMPT, 5, 3, stop_tokens=[])
  assert (len(result.tokens), result.drafted, result.ngram_rows) == (5, 0, 0)
  assert "no draft head" in caplog.text


def test_a_table_that_fails_ends_the_request_and_spares_the_engine(monkeypatch):
  def broken(*_):
    raise OSError("the disk is gone")

  expected = tiny_engine().generate(PROMPT, 8).tokens
  with monkeypatch.context() as patch:
    patch.setattr(Table, "gather", broken)
    with pytest.raises(fnx.FnxError, match="table could not be read: the disk is gone"):
      tiny_engine().generate(PROMPT, 8)
  assert tiny_engine().generate(PROMPT, 8).tokens == expected


def test_non_finite_logits_are_refused_where_serial_decoding_meets_them(monkeypatch):
  engine, settings = tiny_engine(), {"presence_penalty": 100, "stop_tokens": []}
  healthy = engine.generate(PROMPT, 12, **settings).tokens
  index = next(i for i in range(2, 11) if healthy[i] not in PROMPT)
  embedding = engine.weights.params["embed_tokens"]
  monkeypatch.setitem(embedding, "weight", embedding["weight"].at[healthy[index]].set(jnp.nan))
  cause = f"position {len(PROMPT) + index} are not finite"
  for depth in (0, 3):
    assert engine.generate(PROMPT, index + 1, depth, **settings).tokens == healthy[: index + 1]
    with pytest.raises(fnx.FnxError, match=cause):
      engine.generate(PROMPT, 12, depth, **settings)
  with pytest.raises(fnx.FnxError, match=cause):
    engine.score([*PROMPT, *healthy], chunk=7)


@pytest.mark.parametrize(
  ("arguments", "cause"),
  [
    ({"prompt": []}, "empty"),
    ({"prompt": ""}, "empty"),
    ({"prompt": "text"}, "no tokenizer"),
    ({"prompt": [1, 67]}, "token id 67 at position 1"),
    ({"prompt": [-1]}, "token id -1"),
    ({"prompt": np.array([2**32 + 1])}, "token id 4294967297"),
    ({"prompt": [1.5]}, "integers"),
    ({"prompt": [[1], [2]]}, "one sequence"),
    ({"prompt": [1] * 301}, "context limit of 300"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"depth": 16}, "depth"),
    ({"chunk": 0}, "chunk"),
    ({"drafter": "oracle"}, "drafter"),
    ({"rollback": "undo"}, "rollback"),
    ({"draft_vocab": 68}, "draft_vocab"),
    ({"draft_vocab": [3, 67]}, "draft vocabulary"),
    ({"stop_tokens": [67]}, "stop token"),
    ({"chat": True}, "text prompt"),
  ],
)
def test_a_bad_request_is_refused_by_name(arguments, cause):
  with pytest.raises(fnx.FnxError, match=cause):
    tiny_engine().generate(**{"prompt": [1], **arguments})
