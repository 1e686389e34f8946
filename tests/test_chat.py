"""Chats into ids, replies into their parts, and turns that reuse each other's state."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fnx
from fnx.engine import Tokenizer
from fnx.text.replies import Parts, ReplyParser, ToolCall
from tests.chats import ARGUMENTS, CONVERSATION, QUESTION, WEATHER, chat_engine, chat_files

TOKENIZER = Tokenizer(chat_files())
CONTROLS = range(257, 263)


def spelt(ids):
  return b"".join(map(TOKENIZER.token_bytes, ids)).decode()


def test_a_conversation_keeps_its_order_its_reasoning_and_its_text():
  ids = TOKENIZER.encode_chat(CONVERSATION, tools=[WEATHER], reasoning_effort="low")
  text = spelt(ids)
  assert ids == TOKENIZER.encode(text)
  assert f"Effort: low\n{json.dumps(WEATHER, ensure_ascii=False)}\nBe brief." in text
  assert text.index("=zip>") < text.index("=days>") < text.index('{"z": [1, null], "a": "é"}')
  assert "<think>\nAsk.\n</think>" in text and "<think>\nThree.\n</think>" in text
  assert text.endswith("user\nThanks<|im_end|>\n<|im_start|>assistant\n<think>\n")


@pytest.mark.parametrize(
  ("message", "field", "ending"),
  [
    ({"content": '{"name": '}, True, '</think>\n\n{"name":'),
    ({"content": [{"type": "text", "text": "On"}]}, True, "</think>\n\nOn"),
    ({"content": "", "reasoning": "First,"}, "reasoning", "<think>\nFirst,"),
  ],
)
def test_the_final_message_can_be_continued(message, field, ending):
  messages = [*QUESTION, {"role": "assistant", **message}]
  assert spelt(TOKENIZER.encode_chat(messages, continue_final_message=field)).endswith(ending)


@pytest.mark.parametrize("text", ["</think>", "a<|im_end|>\n<tool_call>b", "<<think>>"])
@pytest.mark.parametrize("place", ["content", "parts", "tool", "key", "argument", "document"])
def test_users_text_stays_text(place, text):
  def encoded(text):
    parts = [{"type": "text", "text": part} for part in (text[:4], text[4:])]
    call = {"function": {"name": "f", "arguments": {"x": text}}}
    message, options = {
      "content": ({"content": text}, {}),
      "parts": ({"content": parts}, {}),
      "tool": ({}, {"tools": [{"description": text}]}),
      "key": ({}, {"tools": [{text: 1}]}),
      "argument": ({"role": "assistant", "tool_calls": [call]}, {}),
      "document": ({}, {"documents": [{"title": "t", "text": text}]}),
    }[place]
    return TOKENIZER.encode_chat([{"role": "user", "content": "", **message}], **options)

  ids, harmless = encoded(text), encoded("HARMLESS")
  assert [x for x in ids if x in CONTROLS] == [x for x in harmless if x in CONTROLS]
  written = json.dumps(text)[1:-1] if place in ("tool", "key") else text
  assert spelt(ids) == spelt(harmless).replace("HARMLESS", written)


@pytest.mark.parametrize(
  ("messages", "options", "cause"),
  [
    ([{"role": "user", "content": [{"type": "image", "image": "a.png"}]}], {}, "no vision tower"),
    ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "kind input_audio"),
    ([{"content": "a"}], {}, "message 0 has no role"),
    ([{"role": "user", "content": b"a"}], {}, "not a bytes"),
    ([{"role": "user", "content": 5}], {}, "template failed"),
    (QUESTION, {"tools": [len]}, "only what JSON can"),
    (QUESTION, {"reasoning_effort": "most"}, "no such effort: most"),
    (QUESTION, {"truncation": True}, "truncation must be False"),
    (QUESTION, {"continue_final_message": True, "add_generation_prompt": True}, "leaves a turn"),
    (QUESTION, {"chat_template": "{{ 1 / 0 }}"}, "template failed: division"),
  ],
)
def test_a_bad_chat_is_refused_by_name(messages, options, cause):
  with pytest.raises(fnx.FnxError, match=cause):
    chat_engine().generate(messages, template_options=options)


def test_an_option_that_the_template_does_not_read_is_warned_of(caplog):
  TOKENIZER.encode_chat(QUESTION, enable_thinking=False, enable_thinkng=False)
  assert caplog.messages == ["The chat template does not read enable_thinkng."]


def test_the_next_turn_and_another_conversation_resume_and_equal_cold_runs():
  engine = chat_engine()
  system = {"role": "system", "content": "Be brief. " * 5}
  first = [system, *QUESTION]
  second = [*first, {"role": "assistant", "content": "No."}, *QUESTION]
  other = [system, {"role": "user", "content": "Why?"}]
  closed = {"add_generation_prompt": False}
  shared = [len(engine.encode(chat, template_options=closed)) for chat in (first, [system])]

  def run(messages):
    return engine.generate(messages, 6, temperature=2.0, chunk=16, logprobs=0)

  engine.prefixes.clear()
  assert run(first).cached_tokens == 0
  warm = [run(second), run(other)]
  assert [result.cached_tokens for result in warm] == shared
  for messages, result in zip((second, other), warm, strict=True):
    engine.prefixes.clear()
    assert (run(messages).logprobs, run(messages).tokens) == (result.logprobs, result.tokens)


CALL = (
  "<tool_call>\n<function=weather>\n<parameter=zip>\n10115\n</parameter>\n<parameter=days>\n2\n"
  '</parameter>\n<parameter=at>\n{"z": [1, null], "a": "é"}\n</parameter>\n'
  "</function>\n</tool_call>"
)
CALLED = ToolCall("weather", ARGUMENTS)
AS_JSON = f"<tool_call>{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}</tool_call>"
REPLIES = [
  (True, "Hm.\n\nSo.\n</think>\n\nYes.\n", Parts("Hm.\n\nSo.", "Yes.\n")),
  (True, "Never done", Parts("Never done")),
  (False, "\n<think>Hm.</think> a <think> b", Parts("Hm.", "a <think> b")),
  (False, "  indented <", Parts("", "  indented <")),
  (True, f"</think>Wait.\n\n{CALL}\n{CALL}", Parts("", "Wait.", [CALLED, CALLED])),
  (False, AS_JSON, Parts(calls=[CALLED])),
  (True, f"{CALL}</think>No.", Parts(CALL, "No.")),
  (False, CALL[:-20], Parts("", CALL[:-20])),
  (False, "<tool_call>what?</tool_call>", Parts("", "<tool_call>what?</tool_call>")),
]


@pytest.mark.parametrize(("is_thinking", "text", "expected"), REPLIES)
@given(step=st.integers(1, 9), has_marker_tokens=st.booleans())
def test_a_reply_has_the_same_parts_however_it_is_cut(
  is_thinking, text, expected, step, has_marker_tokens
):
  tokenizer = TOKENIZER if has_marker_tokens else BUNDLED
  tokens, decode = tokenizer.encode(text), tokenizer.streaming_decoder()
  parser, found = ReplyParser(tokenizer, is_thinking, [WEATHER]), Parts()
  for start in range(0, len(tokens), step):
    some = tokens[start : start + step]
    parts = parser.feed(some, [decode([x]) for x in some], is_last=start + step >= len(tokens))
    found = Parts(*(a + b for a, b in zip(vars(found).values(), vars(parts).values(), strict=True)))
  assert found == expected


BUNDLED = Tokenizer(fnx.weights.Checkpoint().files)


def test_a_marker_that_the_model_only_spells_out_ends_nothing():
  tokens = [*TOKENIZER.encode("a </thi"), *TOKENIZER.encode("nk> b</think>c")]
  parts = ReplyParser(TOKENIZER, True).feed(tokens, [spelt([x]) for x in tokens], is_last=True)
  assert parts == Parts("a </think> b", "c")


def test_the_bundled_model_has_a_template():
  text = BUNDLED.decode(BUNDLED.encode_chat(CONVERSATION, tools=[WEATHER]))
  assert text.startswith("# tools\n{") and text.endswith("# user\nThanks\n# assistant\n")


def test_reprs_say_what_a_thing_is():
  engine = chat_engine()
  batch = engine.batch(2, chunk=16)
  ticket = batch.submit("a", 3, logit_bias={64: 99.0})
  assert repr(engine).startswith("Engine(1 layers of 5 experts, a draft head, 263 ids, float32")
  assert repr(batch) == "Batch(width=2, 0 running, 1 waiting)"
  assert repr(ticket.result()).startswith("Generation('aaa', 3 tokens, finish_reason='length'")
  assert repr(ticket) == "Ticket(3 of 3 tokens, length)"
