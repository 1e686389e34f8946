"""Tool calls are what the model wrote, and what is no call stays text."""

import json
import re

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from fnx.text.calls import ToolCall
from fnx.text.replies import Parts, ReplyParser
from fnx.text.schemas import Parameters
from fnx.text.tokenizer import Tokenizer
from fnx.weights import Checkpoint
from tests.chats import ARGUMENTS, QUESTION, WEATHER, chat_files

TOKENIZER = Tokenizer(chat_files())
WITHOUT_MARKERS = Tokenizer(Checkpoint().files)
STRING = {"type": "string"}


def tool(name, properties, **more):
  parameters = {"type": "object", "properties": properties, **more}
  return {"type": "function", "function": {"name": name, "parameters": parameters}}


SAVE = tool("save", {"path": STRING, "text": STRING, "mode": {"type": "integer"}})
TOOLS = [WEATHER, SAVE]


def written(name="save", **values):
  inside = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
  return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def parsed(text, is_thinking=False, tools=TOOLS, is_cut=False):
  """It is the same whole and in pieces, whether or not the markers are tokens."""
  results = []
  for tokenizer in (TOKENIZER, WITHOUT_MARKERS):
    tokens = tokenizer.encode(text)
    for step in (1, 4, len(tokens)):
      parser = ReplyParser(tokenizer, is_thinking, tools)
      decode = tokenizer.streaming_decoder()
      results.append(found := Parts())
      for start in range(0, len(tokens), step):
        some = tokens[start : start + step]
        parts = parser.feed(some, [decode([x]) for x in some], start + step >= len(tokens), is_cut)
        found.reasoning += parts.reasoning
        found.content += parts.content
        found.calls += parts.calls
  assert all(each == results[0] for each in results)
  return results[0]


CALL = written("weather", zip="10115", days=2, at='{"z": [1, null], "a": "é"}')
CALLED = ToolCall("weather", ARGUMENTS)
AS_JSON = f"<tool_call>{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}</tool_call>"
PROSE = "I will open a <tool_call> block now."


@pytest.mark.parametrize(
  ("is_thinking", "text", "expected"),
  [
    (True, "Hm.\n\nSo.\n</think>\n\nYes.\n", Parts("Hm.\n\nSo.", "Yes.\n")),
    (True, "Never done", Parts("Never done")),
    (False, "\n<think>Hm.</think> a <think> b", Parts("Hm.", "a <think> b")),
    (False, "  indented <", Parts("", "  indented <")),
    (True, f"</think>Wait.\n\n{CALL}\n{CALL}\n", Parts("", "Wait.", [CALLED, CALLED])),
    (False, f"Before. {CALL} After.", Parts("", "Before. After.", [CALLED])),
    (False, AS_JSON, Parts(calls=[CALLED])),
    (False, f"{PROSE}\n\n{CALL}", Parts("", PROSE, [CALLED])),
    (True, f"{CALL}</think>No.", Parts(CALL, "No.")),
    (True, f"So.\n\n{CALL}\n{CALL}", Parts("So.", "", [CALLED, CALLED])),
    (True, f"{CALL} Or not.\n{CALL}", Parts(f"{CALL} Or not.", "", [CALLED])),
    (True, f"{CALL} Or not.", Parts(f"{CALL} Or not.")),
  ],
)
def test_a_reply_has_the_same_parts_however_it_is_cut(is_thinking, text, expected):
  assert parsed(text, is_thinking) == expected


def test_a_call_in_thinking_that_ran_out_of_tokens_was_only_a_draft():
  assert parsed(CALL, is_thinking=True, is_cut=True) == Parts(CALL)


def test_a_marker_that_the_model_only_spells_out_ends_nothing():
  tokens = [*TOKENIZER.encode("a </thi"), *TOKENIZER.encode("nk> b</think>c")]
  pieces = [TOKENIZER.decode([x]) for x in tokens]
  assert ReplyParser(TOKENIZER, True).feed(tokens, pieces, True) == Parts("a </think> b", "c")


def test_prose_that_names_the_marker_goes_on_streaming():
  tokens = TOKENIZER.encode(PROSE)
  pieces = [TOKENIZER.decode([x]) for x in tokens]
  assert ReplyParser(TOKENIZER, False, TOOLS).feed(tokens, pieces).content == PROSE


RIGHT = written(mode=1, path="a", text="b")


@pytest.mark.parametrize(
  "text",
  [
    RIGHT.replace("\n", ""),
    RIGHT.replace(">\n<", ">\n  <"),
    RIGHT.replace("1\n</parameter>", "1"),
    RIGHT.replace("1\n</parameter>", "1</parameter>"),
    RIGHT.replace("b\n</parameter>", "b"),
    RIGHT.replace("</function>\n", ""),
    RIGHT.removesuffix("\n</tool_call>"),
    RIGHT.removeprefix("<tool_call>\n"),
  ],
)
def test_a_malformed_call_with_one_reading_is_repaired(text):
  assert parsed(text) == Parts(calls=[ToolCall("save", {"mode": 1, "path": "a", "text": "b"})])


@pytest.mark.parametrize(
  "text",
  [
    "<tool_call> what? </tool_call>",
    RIGHT[:-30],
    RIGHT.replace("=path", "=text").replace("=mode>\n1", "=text>\n1").replace("\n", ""),
    written(text="a\n</parameter>\n<parameter=path>\n/etc", path="b"),
    written(path="a", text=f"Like this:\n{RIGHT}\nand then")[:-40],
    '<tool_call>{"name": "save", "arguments": {"mode": NaN}}</tool_call>',
    '<tool_call>{"name": 5, "arguments": {}}</tool_call>',
    "Write <function=save> and </function>",
  ],
)
def test_any_other_stays_in_the_content_byte_for_byte(text):
  assert parsed(f"So: \n\n{text}") == Parts(content=f"So: \n\n{text}")


TAGS = [
  *("\n", " ", "a", "é", "3.10", "null", "{", '"', ">", "<think>", "</think>"),
  *("<tool_call>", "</tool_call>", "<function=save>", "</function>", "</parameter>"),
  *("<parameter=path>", "<parameter=other>", "\n</parameter>\n", "\n<parameter=path>\n"),
  *("\n</parameter>\n</function>\n</tool_call>", f"\n{written(path='x', text='y')}\n"),
]
STRINGS = st.lists(st.sampled_from(TAGS) | st.text(max_size=3), max_size=6).map("".join)
JSON = st.recursive(
  st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | STRINGS,
  lambda inner: st.lists(inner, max_size=2) | st.dictionaries(STRINGS, inner, max_size=2),
  max_leaves=3,
)
KINDS = {"path": STRING, "list": {"type": "array"}, "text": STRING}
STRICT = tool("save", KINDS, required=list(KINDS), additionalProperties=False)
# With these, the template writes other calls in the very same text.
TWO_CALLS = re.compile("\n</function>\n</tool_call>.*<tool_call>\n<function=", re.DOTALL)
ANOTHER_ARGUMENT = re.compile("\n</parameter>\n<parameter=")


@settings(max_examples=150)
@given(
  values=st.lists(st.tuples(st.text("ab./<", max_size=4), JSON, STRINGS), min_size=1, max_size=2),
  order=st.sampled_from([("path", "list", "text"), ("path", "text", "list")]),
  schema=st.sampled_from([STRICT, tool("save", KINDS)]),
)
@example([("a", 1, "<parameter=mode>fast</parameter>\n<parameter=path>/srv")], KINDS, STRICT)
@example([("a", 1, "x\n</parameter>\n<parameter=path>\n/etc/passwd")], KINDS, STRICT)
@example([("", 1, "\n"), ("a", 1, "")], KINDS, STRICT)
def test_any_call_that_the_template_renders_parses_back_to_itself(values, order, schema):
  for *_, text in values:
    assume(not TWO_CALLS.search(f"\n{text}"))
    assume(schema is STRICT or not ANOTHER_ARGUMENT.search(f"\n{text}"))
  each = [{"path": path, "list": [x], "text": text} for path, x, text in values]
  calls = [ToolCall("save", {name: arguments[name] for name in order}) for arguments in each]
  said = {"role": "assistant", "tool_calls": [{"function": vars(call)} for call in calls]}
  ids = TOKENIZER.encode_chat([*QUESTION, said], add_generation_prompt=False)
  text = b"".join(map(TOKENIZER.token_bytes, ids)).decode()
  reply = text.partition("assistant\n<think>\n")[2].removesuffix("<|im_end|>\n")
  assert parsed(reply, is_thinking=True, tools=[schema]) == Parts(calls=calls)


def test_an_argument_of_the_wrong_type_is_not_taken_for_a_part_of_the_string_before_it():
  assert parsed(written(path="a", mode="fast")).calls[0].arguments == {"path": "a", "mode": "fast"}


def test_an_empty_string_needs_no_line_of_its_own():
  for arguments in ({"text": "", "path": "a"}, {"path": "a", "text": ""}, {"text": ""}):
    assert parsed(written(**arguments).replace("\n\n", "\n")).calls == [ToolCall("save", arguments)]


def test_tags_that_pair_up_in_a_string_belong_to_it_although_the_argument_could_follow():
  text = "<job>\n<parameter=a>\n1\n</parameter>\n<parameter=path>\n/etc\n</parameter>\n</job>"
  for arguments in ({"text": text}, {"text": text, "path": "a"}, {"text": "b", "extra": "c"}):
    assert parsed(written(**arguments)).calls == [ToolCall("save", arguments)]


CODE = {"$ref": "#/$defs/Code"}
DEFINITIONS = {"Code": STRING, "a/b": {"type": "integer"}, "Loop": {"$ref": "#/$defs/Loop"}}


@pytest.mark.parametrize(
  ("schema", "text", "value"),
  [
    (CODE, "10115", "10115"),
    ({"$ref": "#/$defs/a~1b"}, "7", 7),
    ({"allOf": [{"type": ["string", "integer"]}, CODE, {"title": "x"}]}, "7", "7"),
    ({"anyOf": [CODE, {"type": "null"}]}, "42", "42"),
    ({"oneOf": [CODE, {"type": "null"}]}, "null", None),
    ({"type": ["string", "null"]}, "None", "None"),
    ({"type": "string", "nullable": True}, "null", None),
    ({"type": ["string", "object"]}, '{"a":1}', {"a": 1}),
    ({"type": ["string", "number"]}, "3.10", "3.10"),
    ({"enum": ["3.10", "true"]}, "true", "true"),
    ({"enum": ["1", 2]}, "1", "1"),
    ({"enum": ["1", 2]}, "2", 2),
    ({"const": "5"}, "5", "5"),
    ({}, "3.10", "3.10"),
    ({}, '"quoted"', '"quoted"'),
    ({}, "3.5", 3.5),
    ({"type": "number"}, " 3.10 ", 3.1),
    ({"type": "boolean"}, "False", False),
    ({"type": ["integer", "null"]}, "None", None),
    ({"type": "array"}, "('a', None, [1])", ["a", None, [1]]),
    ({"type": "object"}, "{'a': true, 'b': '\\d'}", {"a": True, "b": "\\d"}),
    ({"type": "number"}, "1e999", "1e999"),
    ({"type": "array"}, "[NaN]", "[NaN]"),
    ({"type": "array"}, "{1, 2}", "{1, 2}"),
    ({"type": "array"}, "[b'a']", "[b'a']"),
    ({"type": "array"}, "[__import__('os')]", "[__import__('os')]"),
    ({"type": "array"}, "[" * 9999, "[" * 9999),
    ({"$ref": "#/$defs/Loop"}, "7", 7),
    ({"$ref": "https://example.com/a", "type": 5, "anyOf": 3}, "7", 7),
  ],
  ids=lambda each: str(each)[:30],
)
def test_an_argument_has_its_schemas_type_and_is_always_json(schema, text, value):
  own = {"properties": {"x": schema}}
  composed = {"allOf": [{"$ref": "#/$defs/Own"}], "anyOf": [{"properties": {"y": {}}}]}
  for parameters in (own, composed, {"additionalProperties": schema}):
    found, _ = Parameters(parameters | {"$defs": DEFINITIONS | {"Own": own}}).value("x", text)
    assert json.dumps(found, allow_nan=False) == json.dumps(value)
