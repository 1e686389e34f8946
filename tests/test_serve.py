"""The server, driven by OpenAI's own client. Each reply is compared with its solo run."""

import concurrent.futures
import http.client
import json
import logging
import threading
import time
import urllib.parse

import openai
import pytest

from fnx.engine import Batch
from fnx.ple import Table
from tests.chats import ARGUMENTS, QUESTION, WEATHER, chat_engine, reciting, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions
HOT = {"temperature": 2.0, "seed": 5, "max_tokens": 24}
ENDLESS = {"prompt": "a", "max_tokens": 800, "ignore_eos": True}


@pytest.fixture(scope="module")
def client():
  with serving(chat_engine(), api_key="sesame") as url:
    yield openai.OpenAI(base_url=url, api_key="sesame", max_retries=0)


def solo(prompt, **settings):
  return chat_engine().generate(prompt, chunk=16, **HOT | settings)


def post(client, body, path="/v1/completions", **options):
  """An open connection that has sent `body`."""
  connection = http.client.HTTPConnection(urllib.parse.urlsplit(str(client.base_url)).netloc)
  data = json.dumps(body) if isinstance(body, dict) else body
  connection.request("POST", path, data, {"Authorization": "Bearer sesame"}, **options)
  return connection


def test_models_and_the_key(client):
  assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
  with pytest.raises(openai.NotFoundError):
    client.models.retrieve("other")
  stranger = client.with_options(api_key="barley")
  for call in (stranger.models.list, lambda: stranger.completions.create(model="tiny", prompt="a")):
    with pytest.raises(openai.AuthenticationError):
      call()


def test_completions_of_several_prompts_and_seeds_equal_their_solo_runs(client, caplog):
  with caplog.at_level(logging.INFO, "fnx"):
    reply = client.completions.create(model="tiny", prompt=["one", "two!"], n=2, **HOT)
  assert len([line for line in caplog.messages if "ngram_disk_reads=" in line]) == 4
  expected = [solo(prompt, seed=seed) for prompt in ("one", "two!") for seed in (5, 6)]
  found = [(choice.text, choice.finish_reason) for choice in reply.choices]
  assert found == [(result.text, result.finish_reason) for result in expected]
  assert reply.usage.prompt_tokens == 7
  assert reply.usage.completion_tokens == sum(len(result.tokens) for result in expected)


def test_a_stream_has_the_text_and_the_log_probabilities_of_the_whole(client):
  settings = {"logit_bias": dict.fromkeys(map(str, range(64, 67)), 30), "stop": ["cab"], **HOT}
  expected = solo("a", logprobs=2, **settings)
  asked = {"model": "tiny", "prompt": "a", "logprobs": 2, **settings}
  (whole,) = client.completions.create(**asked).choices
  usage = {"include_usage": True}
  *chunks, last = client.completions.create(**asked, stream=True, stream_options=usage)
  streamed = [chunk.choices[0] for chunk in chunks]
  assert "".join(choice.text for choice in streamed) == whole.text == expected.text
  logprobs = [x for choice in streamed for x in choice.logprobs.token_logprobs]
  assert logprobs == whole.logprobs.token_logprobs == expected.logprobs
  assert [choice.finish_reason for choice in streamed[-2:]] == [None, "stop"]
  assert last.usage.completion_tokens == len(expected.tokens)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_scores_the_prompt(max_tokens, client):
  prompt = "<|im_start|>café au lait, please"
  (expected,) = chat_engine().logprobs([prompt], top=1)
  for given in (prompt, expected.tokens):
    asked = {"prompt": given, "max_tokens": max_tokens, "temperature": 0, "logprobs": 1}
    (choice,) = client.completions.create(model="tiny", echo=True, **asked).choices
    count = len(expected.tokens)
    assert choice.text.startswith(prompt) and len(choice.logprobs.tokens) == count + max_tokens
    assert choice.logprobs.token_logprobs[:count] == [None, *expected.logprobs]
    best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:count]]
    assert best == [top[0][1] for top in expected.top_logprobs]
    assert choice.logprobs.tokens[3:6] == ["f", "bytes:\\xc3", "bytes:\\xa9"]
    assert choice.logprobs.text_offset[:3] == [0, 12, 13]


def test_a_chat_has_its_thinking_its_log_probabilities_and_cached_tokens(client):
  chat_engine().prefixes.clear()
  extra = {"thinking_budget": 6, "return_token_ids": True, "ignore_eos": True}
  asked = {"model": "tiny", "logprobs": True, "top_logprobs": 2, "extra_body": extra, **HOT}
  first = client.chat.completions.create(messages=QUESTION, reasoning_effort="low", **asked)
  (choice,) = first.choices
  expected = solo(
    QUESTION,
    logprobs=2,
    thinking_budget=6,
    stop_tokens=[],
    template_options={"reasoning_effort": "low"},
  )
  reasoning, _, content = expected.text.partition("</think>")
  assert choice.token_ids == expected.tokens
  assert (choice.message.reasoning_content, choice.message.content) == (
    reasoning.strip(),
    content.lstrip(),
  )
  assert [entry.logprob for entry in choice.logprobs.content] == expected.logprobs
  assert bytes(choice.logprobs.content[6].bytes) == b"</think>"
  assert len(choice.logprobs.content[0].top_logprobs) == 2

  turn = [*QUESTION, {"role": "assistant", "content": choice.message.content}, *QUESTION]
  second = client.chat.completions.create(messages=turn, reasoning_effort="low", **asked)
  cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)]
  assert cached == [0, first.usage.prompt_tokens - 13]  # all but the reply's header


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_is_parsed_and_goes_back_as_the_model_wrote_it(stream, client):
  engine = chat_engine()
  call = {"function": {"name": "weather", "arguments": ARGUMENTS}}
  said = {"role": "assistant", "reasoning": "Ask.", "content": "One moment.", "tool_calls": [call]}
  options = {"tools": [WEATHER], "add_generation_prompt": False}
  prompt = engine.encode(QUESTION, template_options={"tools": [WEATHER]})
  script = engine.encode([*QUESTION, said], template_options=options)[len(prompt) :]
  asked = {"model": "tiny", "tools": [WEATHER], "max_completion_tokens": 300}
  with reciting(engine.tokenizer.decode(script[:-2])):
    if stream:
      with client.chat.completions.stream(messages=QUESTION, **asked) as events:
        (choice,) = events.get_final_completion().choices
    else:
      (choice,) = client.chat.completions.create(messages=QUESTION, **asked).choices
  message, (call,) = choice.message, choice.message.tool_calls
  assert (choice.finish_reason, message.content) == ("tool_calls", "One moment.")
  assert (message.reasoning_content, call.function.name) == ("Ask.", "weather")
  assert list(json.loads(call.function.arguments).items()) == list(ARGUMENTS.items())

  answer = {"role": "tool", "tool_call_id": call.id, "content": "3"}
  asked |= {"max_completion_tokens": 1, "extra_body": {"return_token_ids": True}}
  reply = client.chat.completions.create(
    messages=[*QUESTION, message.model_dump(), answer], **asked
  )
  assert reply.prompt_token_ids[: len(prompt) + len(script)] == [*prompt, *script]


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]


@pytest.mark.parametrize(
  ("body", "named"),
  [
    ({"prompt": "a", "suffix": "b"}, "suffix"),
    ({"prompt": "a", "best_of": 2}, "best_of"),
    ({"prompt": "a", "temperature": "hot"}, "temperature"),
    ({"prompt": "a", "top_p": 7}, "top_p"),
    ({"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias"),
    ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
    ({"prompt": [[1], [999]]}, "token id 999"),
    ({"prompt": "a" * 950}, "limit of 900"),
    ({"prompt": "\ud800"}, "UTF-8|unicode"),
    ({"prompt": []}, "empty"),
    ({}, "prompt: it is missing"),
    ("{", "not valid JSON"),
    ({"messages": IMAGE}, "image_url|messages.0.content"),
    ({"messages": QUESTION, "response_format": {"type": "json_object"}}, "response_format"),
    ({"messages": QUESTION, "tools": [WEATHER], "tool_choice": "required"}, "tool_choice"),
    ({"messages": QUESTION, "top_logprobs": 2}, "top_logprobs"),
    ({"messages": QUESTION, "reasoning_effort": "most"}, "no such effort"),
    ({"messages": QUESTION, "chat_template_kwargs": {"mood": 1}}, "mood"),
    ({"messages": QUESTION, "chat_template_kwargs": {"chat_template": "a"}}, "chat_template"),
  ],
)
def test_what_is_unsupported_or_wrong_is_a_400_that_names_it(body, named, client):
  path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
  response = post(client, body, path).getresponse()
  message = json.load(response)["error"]["message"]
  assert response.status == 400 and any(word in message for word in named.split("|")), message


def test_a_body_past_the_limit_is_a_413_with_or_without_its_length(client):
  data = json.dumps({"prompt": "a" * 2**16}).encode()
  assert post(client, data).getresponse().status == 413
  assert post(client, iter([data]), encode_chunked=True).getresponse().status == 413
  assert post(client, {"prompt": "a", "n": 7}).getresponse().status == 413


def until(condition):
  for _ in range(6000):
    if condition():
      return True
    time.sleep(0.01)
  return False


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_its_client_hangs_up(stream, client, monkeypatch, caplog):
  may_step, is_stepping, real = threading.Event(), threading.Event(), Batch.step

  def slow_step(batch):
    is_stepping.set()
    may_step.wait()
    time.sleep(0.02)
    return real(batch)

  monkeypatch.setattr(Batch, "step", slow_step)
  caplog.set_level(logging.INFO, "fnx")
  connection = post(client, ENDLESS | {"n": 6, "stream": stream})
  is_stepping.wait()
  try:
    with pytest.raises(openai.RateLimitError, match="at most 6"):
      client.completions.create(model="tiny", prompt="a")
  finally:
    connection.close()
    may_step.set()
  assert until(lambda: caplog.text.count("request done (cancelled)") == 6)
  assert until(
    lambda: post(client, {"prompt": "a", "n": 6, "max_tokens": 1}).getresponse().status == 200
  )


def test_concurrent_clients_get_their_solo_replies(client):
  def ask(seed):
    chunks = client.completions.create(
      model="tiny", prompt="a", stream=True, **HOT | {"seed": seed}
    )
    return "".join(chunk.choices[0].text for chunk in chunks)

  with concurrent.futures.ThreadPoolExecutor(5) as pool:
    assert list(pool.map(ask, range(10))) == [solo("a", seed=seed).text for seed in range(10)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_is_an_error_and_the_server_goes_on(stream, client, monkeypatch):
  def broken(*_):
    raise OSError("bad sector")

  with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="bad sector"):
    patch.setattr(Table, "gather", broken)
    list(client.completions.create(model="tiny", prompt="new text", stream=stream))
  assert (
    client.completions.create(model="tiny", prompt="a", **HOT).choices[0].text == solo("a").text
  )
