"""What real clients send gets an answer, and what any client can cost the others is bounded."""

import contextlib
import http.client
import json
import socket
import threading
import urllib.parse

import openai
import pytest

from fnx.engine import Batch
from fnx.serve import app, bodies, limits
from fnx.serve.chats import Dialect
from fnx.text.streaming import ReplyText
from tests.chats import CALL, QUESTION, WEATHER, chat_engine, reciting, serving
from tests.test_calls import written
from tests.test_serve import until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions


@pytest.fixture(scope="module")
def url():
  with serving(chat_engine(), most_body_bytes=2**23, hosts=("Box",)) as url:
    yield url


def post(url, body, headers=None):
  """The status, and the reply's text."""
  path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
  connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc, timeout=60)
  with contextlib.closing(connection):
    connection.request("POST", path, json.dumps(body), headers or {})
    response = connection.getresponse()
    return response.status, response.read().decode()


def chat(url, messages=QUESTION, **fields):
  status, text = post(url, {"messages": messages, "max_tokens": 1} | fields)
  assert status == 200, text
  return json.loads(text)


def prompt_of(url, messages=QUESTION, **fields):
  ids = chat(url, messages, return_token_ids=True, **fields)["prompt_token_ids"]
  return b"".join(map(chat_engine().tokenizer.token_bytes, ids)).decode()


def test_fields_that_change_no_output_change_none(url):
  labels = {"metadata": {"a": "1"}, "store": True, "service_tier": "auto", "prompt_cache_key": "k"}
  neutral = {"safety_identifier": "u", "modalities": ["text"], "min_tokens": 0, "echo": False}
  asked = {"seed": 1, "temperature": 2.0, "max_tokens": 9}
  assert chat(url, **asked, **labels, **neutral)["choices"] == chat(url, **asked)["choices"]


def test_thinking_is_turned_off_in_any_of_the_three_ways(url):
  kwargs = {"chat_template_kwargs": {"enable_thinking": False}}
  for fields in (kwargs, {"enable_thinking": False}, {"reasoning_effort": "none"}):
    assert prompt_of(url, **fields).endswith("</think>\n\n")


@pytest.mark.parametrize(
  ("known", "expected"),
  [
    (["xhigh", "medium", "low"], ["low", "low", "medium", "xhigh", "xhigh", "xhigh"]),
    (["high", "medium", "low"], ["low", "low", "medium", "high", "high", "high"]),
  ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(known, expected):
  source = f"{{% if reasoning_effort not in {known} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
  dialect = Dialect({"chat_template.jinja": source.encode()})
  asked = [{"messages": QUESTION, "reasoning_effort": x} for x in bodies.EFFORTS[1:]]
  found = [dialect.options(*bodies.parse(bodies.Chat, json.dumps(x).encode())) for x in asked]
  assert [each["reasoning_effort"] for each in found] == expected


def test_developer_and_late_system_messages_join_the_first(url):
  parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "kind."}]
  opening = [{"role": "system", "content": "One."}, {"role": "developer", "content": parts}]
  text = prompt_of(url, [*opening, *QUESTION, {"role": "system", "content": "Late."}])
  assert "\nOne.\n\nBe kind.\n\nLate.<|im_end|>" in text


@pytest.mark.parametrize(
  ("arguments", "shown"),
  [('{"zip": "10', '=arguments>\n{"zip": "10\n'), ("[1]", "\n[1]\n"), ("", "weather>\n</f")],
)
def test_broken_arguments_in_a_past_call_are_shown_to_the_model(arguments, shown, url):
  function = {"name": "weather", "arguments": arguments}
  for said in ({"tool_calls": [CALL | {"function": function}]}, {"function_call": function}):
    answer = {"role": "function", "name": "weather", "content": "Bad."}
    text = prompt_of(url, [*QUESTION, {"role": "assistant", **said}, answer])
    assert shown in text and "tool\nBad." in text


@pytest.mark.parametrize(
  ("stop", "reasoning", "content"),
  [("\n\n", "Add.\n\nCheck.", "Twelve."), ("</think>", "Add.\n\nCheck.\n", "")],
)
def test_a_chats_stop_string_ends_the_answer_and_not_the_thinking(stop, reasoning, content, url):
  with reciting("Add.\n\nCheck.\n</think>\n\nTwelve.\n\nMore."):
    message = chat(url, stop=stop, max_tokens=99)["choices"][0]["message"]
    status, text = post(url, {"prompt": "<think>", "stop": "\n\n", "max_tokens": 99})
  assert (message["reasoning"], message["content"]) == (reasoning, content)
  assert message["reasoning_content"] == reasoning
  assert (status, json.loads(text)["choices"][0]["text"]) == (200, "Add.")


def test_thinking_that_the_model_opens_itself_is_not_stopped_either():
  tokens = chat_engine().tokenizer.encode("\n<think>a;b</think> c;d")
  assert ReplyText(chat_engine().tokenizer, (";",), False).whole(tokens).endswith("b</think> c")


def test_parallel_tool_calls_off_gives_the_first(url):
  with reciting("</think>" + written("weather", days=1) + written("weather", days=2)):
    reply = chat(url, tools=[WEATHER], parallel_tool_calls=False, max_tokens=300)
  (call,) = reply["choices"][0]["message"]["tool_calls"]
  assert call["function"]["arguments"] == '{"days": 1}'


def test_vllms_names_for_ids_and_the_thinking_budget(url):
  client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
  extra = {"return_token_ids": True, "thinking_token_budget": 2, "ignore_eos": True}
  asked = {"model": "tiny", "max_tokens": 9, "extra_body": extra, "stream": True}
  first, *rest = client.chat.completions.create(messages=QUESTION, **asked)
  assert first.prompt_token_ids == chat_engine().encode(QUESTION).tolist()
  assert not any(hasattr(chunk, "prompt_token_ids") for chunk in rest)
  ids = [x for chunk in (first, *rest) for x in chunk.choices[0].token_ids]
  assert ids[2] == chat_engine().tokenizer.id_of("</think>")
  reply = client.completions.create(prompt=[[5], [6, 7]], **asked | {"stream": False})
  assert [choice.prompt_token_ids for choice in reply.choices] == [[5], [6, 7]]


def test_prefixes_are_shared_only_within_a_salt_and_salted_ones_are_not_saved(url, tmp_path):
  def is_cached(**salt):
    return bool(chat(url, **salt)["usage"]["prompt_tokens_details"]["cached_tokens"])

  chat_engine().prefixes.clear()
  assert [is_cached(cache_salt=salt) for salt in "aabb"] == [False, True, False, True]
  chat_engine().save_prefixes(tmp_path)
  assert json.loads((tmp_path / "prefixes.json").read_text())["entries"] == []
  assert [is_cached(), is_cached(), is_cached(cache_salt="c")] == [False, True, False]


def test_a_stream_sends_comments_while_it_has_nothing_to_say(url, monkeypatch):
  may_step, step = threading.Event(), Batch.step
  monkeypatch.setattr(app, "_LONGEST_SILENCE_S", 0.01)
  monkeypatch.setattr(Batch, "step", lambda batch: may_step.wait(60) and step(batch))
  connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc, timeout=60)
  connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", "stream": True}))
  response = connection.getresponse()
  first = response.readline()
  may_step.set()
  assert first.startswith(b":") and response.read().endswith(b"[DONE]\n\n")


@pytest.mark.parametrize(
  ("headers", "status"),
  [
    ({"Host": "other.example"}, 403),
    ({"Host": "127.0.0.1.other.example"}, 403),
    ({"Host": "192.0.2.1"}, 403),
    ({"Origin": "http://other.example"}, 403),
    ({"Origin": "null"}, 403),
    ({"Host": "localhost:80", "Origin": "http://localhost:3000"}, 200),
    ({"Host": "[::1]:80"}, 200),
    ({"Host": "box:80", "Origin": "https://box"}, 200),
  ],
  ids=str,
)
def test_a_server_without_a_key_refuses_a_foreign_host_or_origin(headers, status, url):
  assert post(url, {"prompt": "a", "max_tokens": 1}, headers)[0] == status


NESTED = {"name": "f", "arguments": json.dumps({"a": [[]] * 2**16})}


@pytest.mark.parametrize(
  ("body", "status", "cause"),
  [
    ({"prompt": [[]] * 2**18}, 413, "strings, lists and objects"),
    ({"prompt": "a", "stop": ['"['] * 2**18}, 413, "strings, lists and objects"),
    ({"prompt": [0] * (2**21 + 9)}, 413, "values"),
    ({"messages": QUESTION, "tools": [0] * (2**18 + 9)}, 413, "values"),
    ({"messages": [{"role": "user", "function_call": NESTED}] * 3}, 413, "lists and objects"),
    ({"prompt": [0.5] * 2**18}, 400, "prompt.0"),
    ({"prompt": '[{",' * 2**18}, 400, "context limit of 900"),
  ],
  ids=lambda each: str(each)[:20],
)
def test_long_lists_and_texts_are_refused_by_their_count(body, status, cause, url):
  found, text = post(url, body)
  assert found == status and cause in text


def test_stalled_uploads_share_a_bound_that_spares_small_requests_and_then_time_out(monkeypatch):
  head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n"
  monkeypatch.setattr(limits, "_LONGEST_STALLED_UPLOAD_S", 2)
  with serving(chat_engine(), most_body_bytes=10**6) as url, contextlib.ExitStack() as stack:
    address = "127.0.0.1", urllib.parse.urlsplit(url).port
    links = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(9)]
    for link in links:
      link.sendall(head + b" " * 999_000)
    assert post(url, {"prompt": "a", "max_tokens": 1})[0] == 200
    statuses = [link.recv(12)[-3:] for link in links]
    assert set(statuses) == {b"408", b"429"} and statuses.count(b"408") <= 6
    assert post(url, {"prompt": "a", "user": " " * 999_000, "max_tokens": 1})[0] == 200


def test_the_queues_prompts_share_a_bound_that_a_lone_request_may_pass(monkeypatch):
  may_step, is_stepping, step = threading.Event(), threading.Event(), Batch.step
  monkeypatch.setattr(
    Batch, "step", lambda batch: is_stepping.set() or (may_step.wait(60) and step(batch))
  )
  body = {"prompt": "a", "max_tokens": 1}
  with serving(chat_engine(), most_held_bytes=100) as url:
    first = threading.Thread(target=post, args=(url, body))
    first.start()
    is_stepping.wait(60)
    status, text = post(url, body)
    may_step.set()
    first.join()
    assert status == 429 and "memory" in text
    assert until(lambda: post(url, body)[0] == 200)
