"""Penalties, a bias, a thinking budget and stop strings: drafted = serial = the reference."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fnx
from fnx.engine import Validator
from fnx.reference import reference_draw
from fnx.speculative import sampling_noise
from fnx.text.stops import Progress
from fnx.text.streaming import ReplyText
from tests.chats import QUESTION, chat_engine, chat_files

HOT = {"max_tokens": 40, "temperature": 2.0, "stop_tokens": [], "chunk": 16}
THINK = 259, 260
LETTERS = {token: 6.0 for token in range(64, 70)}  # a to f
RANKED = {token: float(token) for token in range(64, 110)}  # so that greedy drafts are often right


@pytest.mark.parametrize(
  "settings",
  [
    {"repetition_penalty": 3.0, "temperature": 0.0, "logit_bias": RANKED},
    {"frequency_penalty": 0.7, "logit_bias": LETTERS},
    {"logit_bias": LETTERS | {65: -100.0}, "repetition_penalty": 1.3, "presence_penalty": 0.5},
    {"thinking_budget": 0},
    {"thinking_budget": 11, "logit_bias": {THINK[1]: -100.0}, "top_k": 9},
  ],
  ids=lambda settings: "+".join(settings),
)
def test_drafts_and_the_reference_follow(settings):
  engine, prompt = chat_engine(), chat_engine().encode(QUESTION)
  drafted, serial = (engine.generate(prompt, depth=depth, **HOT | settings) for depth in (3, 0))
  plain = engine.generate(prompt, **HOT | {"temperature": settings.get("temperature", 2.0)})
  assert drafted.tokens == serial.tokens != plain.tokens
  assert drafted.accepted
  logits, expected = engine.score([*prompt, *serial.tokens], chunk=16), []
  for position in range(len(prompt), len(prompt) + 40):
    noise = np.asarray(sampling_noise(0, position, logits.shape[1]))
    rules = {"temperature": 2.0, **settings, "think_tokens": THINK, "prompt": prompt.tolist()}
    expected.append(reference_draw(logits[position - 1], noise, seen=expected, **rules))
  assert serial.tokens == expected
  if "thinking_budget" in settings:
    assert serial.tokens.index(THINK[1]) == settings["thinking_budget"]


def test_a_budget_closes_only_thinking_that_is_open():
  engine, settings = chat_engine(), HOT | {"thinking_budget": 3, "max_tokens": 9}
  never = {"logit_bias": dict.fromkeys(THINK, -np.inf)}
  closed = engine.generate(
    QUESTION, template_options={"enable_thinking": False}, **settings | never
  )
  assert THINK[1] not in closed.tokens
  opened = engine.generate("a", logit_bias={THINK[0]: 99.0}, **settings)
  assert opened.tokens[:5] == [THINK[0]] * 3 + [THINK[1], THINK[0]]


def test_a_stop_string_may_span_tokens_and_end_inside_accepted_drafts():
  engine, steps = chat_engine(), []
  settings = HOT | {"logit_bias": dict.fromkeys(range(64, 90), 30.0), "logprobs": 0}
  free = engine.generate("a", on_tokens=steps.append, **settings)
  inside = [sum(map(len, steps[:i])) for i, step in enumerate(steps) if len(step) > 2 and i > 2]
  end = inside[0] + 1
  stop = free.text[end - 3 : end]
  for depth in (0, 3):
    deltas = list(engine.stream("a", depth=depth, stop=["never", stop], **settings))
    result = deltas[-1].result
    assert (result.finish_reason, result.text) == ("stop", free.text[: end - 3])
    assert (result.tokens, result.logprobs) == (free.tokens[:end], free.logprobs[:end])
    assert len(result.tokens) == 1 + result.rounds + result.accepted
    assert "".join(delta.text for delta in deltas) == result.text
    assert [x for delta in deltas for x in delta.logprobs] == result.logprobs


def test_a_special_token_as_a_stop_string_stops_too():
  result = chat_engine().generate("a", stop="<|im_start|>", logit_bias={257: 99.0}, chunk=16)
  assert (result.tokens, result.finish_reason) == ([257], "stop")


texts = st.text("ab\né😀", max_size=12)


@given(texts, st.lists(texts.filter(len).map(lambda x: x[:3]), max_size=2))
def test_settled_text_is_never_taken_back(text, stops):
  tokenizer = chat_engine().tokenizer
  tokens, reply, shown = tokenizer.encode(text), ReplyText(tokenizer, stops), []
  for count in range(len(tokens) + 1):
    reply.extend(tokens[:count])
    shown.append(reply.pieces[: reply.settled])
  reply.finish(tokens)
  assert all(pieces == reply.pieces[: len(pieces)] for pieces in shown)
  kept = "".join(reply.pieces)
  assert text.startswith(kept) and not any(stop in kept for stop in stops)
  assert text[len(kept) :].startswith(tuple(stops)) if reply.has_stopped else kept == text


def test_a_character_takes_one_step_however_many_stop_strings_there_are(monkeypatch):
  stops = ("一" * 2048, *(chr(0x4E01 + i) for i in range(2048)))
  reply = ReplyText(chat_engine().tokenizer, stops)
  steps, after = [], Progress.after
  monkeypatch.setattr(Progress, "after", lambda *call: steps.append(1) or after(*call))
  reply.extend(chat_engine().tokenizer.encode("一" * 50 + "a一"))
  assert len(steps) == 52 and "".join(reply.pieces[: reply.settled]) == "一" * 50 + "a"


def test_the_generation_config_applies_and_arguments_win(monkeypatch, caplog):
  engine = chat_engine()
  given = {"repetition_penalty": 1.5, "frequency_penalty": 0.2, "thinking_budget": 4}
  expected = engine.generate(QUESTION, logit_bias={64: 5.0, 65: 6.0}, stop="ab", **given, **HOT)
  plain = engine.generate(QUESTION, **HOT)
  stored = given | {"sequence_bias": [[[64], 5]], "logit_bias": {"65": 6}, "stop_strings": ["ab"]}
  files = chat_files() | {"generation_config.json": json.dumps(stored).encode()}
  validator = Validator(dataclasses.replace(engine.weights, files=files))
  monkeypatch.setattr(engine, "validator", validator)
  assert engine.generate(QUESTION, **HOT).tokens == expected.tokens != plain.tokens
  off = {"repetition_penalty": 1, "frequency_penalty": 0, "thinking_budget": 999}
  assert engine.generate(QUESTION, logit_bias={}, stop=[], **off, **HOT).tokens == plain.tokens
  assert not caplog.messages


@pytest.mark.parametrize(
  ("settings", "cause"),
  [
    ({"stop": [""]}, "stop string is empty"),
    ({"stop": "x" * 5000}, "length of all stop strings"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"frequency_penalty": np.nan}, "frequency_penalty"),
    ({"logit_bias": {263: 1}}, "token id in logit_bias"),
    ({"logit_bias": {1: "2"}}, "logit_bias must be a number"),
    ({"thinking_budget": -1}, "thinking_budget"),
    ({"logprobs": 264}, "logprobs must be from 0 to 263"),
    ({"echo": True}, "needs logprobs"),
    ({"template_options": {"tools": []}}, "need a chat"),
  ],
)
def test_a_bad_setting_is_refused_by_name(settings, cause):
  with pytest.raises(fnx.FnxError, match=cause):
    chat_engine().stream("a", **settings)
