"""Prompts from files and standard input, files of requests, and the terminal's conversation."""

import gzip
import io
import json
import os

import pytest

import fnx
from fnx.cli import main, request_files
from fnx.weights import save
from tests.chats import QUESTION, chat_engine

HOT = {"temperature": 2.0, "max_tokens": 12, "chunk": 16}
FLAGS = ["--model=model", *(f"--{name}={value}" for name, value in HOT.items())]


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
  """The commands get the suite's own engine, whose programs are compiled already."""
  with pytest.MonkeyPatch.context() as patch:
    patch.chdir(tmp_path_factory.mktemp("ways_in"))
    save(chat_engine().weights, "model")
    patch.setattr(fnx, "load", lambda *_, **__: chat_engine())
    yield


def write(name, content):
  with open(name, "wb") as file:
    file.write(content)
  return name


@pytest.fixture
def pipe_in(monkeypatch):
  def pipe(content):
    reading, writing = os.pipe()
    write(writing, content)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.FileIO(reading), "utf-8"))

  return pipe


@pytest.mark.parametrize("way", ["file", "dash", "pipe", "list", "result"])
def test_a_prompt_comes_from_a_file_or_standard_input(way, pipe_in, capsys):
  saved, ids = "\ufeffé one\r\ntwo\r\n".encode(), chat_engine().encode("é one\ntwo\n").tolist()
  pipe_in(saved)
  flags = {
    "file": [f"--prompt_file={write('prompt.txt', saved)}"],
    "dash": ["--prompt_file=-"],
    "pipe": [],
    "list": [f"--tokens={write('list.json', json.dumps(ids).encode('utf-8-sig'))}"],
    "result": [f"--tokens={write('result.json', json.dumps({'tokens': ids}).encode())}"],
  }[way]
  main(["generate", *FLAGS, *flags])
  assert capsys.readouterr().out == chat_engine().generate(ids, **HOT).text + "\n"


def test_the_new_flags_reach_the_request(capsys):
  main([
    *("generate", *FLAGS, "--chat", "--prompt=Is it cold?", "--logprobs=2"),
    *("--stop=ab", "--stop=ba"),
    *("--logit_bias=64:9,65:9", "--repetition_penalty=1.1", "--frequency_penalty=0.1"),
    *("--thinking_budget=1", '--template_options={"reasoning_effort": "low"}'),
  ])  # fmt: skip
  printed = json.loads(capsys.readouterr().out)
  expected = chat_engine().generate(
    QUESTION,
    logprobs=2,
    stop=["ab", "ba"],
    logit_bias={64: 9, 65: 9},
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    thinking_budget=1,
    template_options={"reasoning_effort": "low"},
    **HOT,
  )
  assert (printed["text"], printed["logprobs"]) == (expected.text, expected.logprobs)
  assert printed["top_logprobs"] == json.loads(json.dumps(expected.top_logprobs))


def test_a_file_of_requests_is_answered_in_order_and_a_bad_line_spoils_no_other(capsys):
  good = [
    {"prompt": "long\u2028one", "max_tokens": 30, "seed": 3},
    {"messages": QUESTION, "template_options": {"enable_thinking": False}, "max_tokens": 2},
    {"tokens": [1, 2], "logit_bias": {"64": 5}, "logprobs": 0},
  ]
  bad = {
    b"{": "not valid JSON",
    b'{"prompt": "caf\xe9"}': "not UTF-8",
    b'{"prompt": "a", "top_p": 2}': "top_p",
    b'{"prompt": "a", "temprature": 2}': "temprature",
    b'{"prompt": "a", "stop": 5}': "stop must be",
    b'{"prompt": "a", "tokens": [1]}': "one of prompt",
    b'{"tokens": [999]}': "999",
    b"[1]": "JSON object",
  }
  first, *rest = (json.dumps(x | {"id": "mine"}, ensure_ascii=False).encode() for x in good)
  write("requests.jsonl", b"\r\n".join([b"\xef\xbb\xbf" + first, b"", *bad, *rest]))
  with pytest.raises(SystemExit, match="1"):
    main(["generate", *FLAGS, "--requests=requests.jsonl", "--batch=2"])
  printed = capsys.readouterr()
  lines = list(map(json.loads, printed.out.splitlines()))
  assert [line["line"] for line in lines] == [1, *range(3, 13)]
  for line, cause in zip(lines[1:-2], bad.values(), strict=True):
    assert cause in line["error"] and f"line {line['line']}: {line['error']}" in printed.err
  for line, request in zip([lines[0], *lines[-2:]], good, strict=True):
    (_, prompt), *settings = request.items()
    assert line["tokens"] == chat_engine().generate(prompt, **HOT | dict(settings)).tokens
    assert line["id"] == "mine"
  assert "8 of 11 requests failed" in printed.err and "11/11" in printed.err


def test_a_conversation_remembers_its_turns_until_it_is_reset(pipe_in, capsys, monkeypatch):
  engine, prompts, real = chat_engine(), [], chat_engine().stream
  monkeypatch.setattr(
    engine, "stream", lambda x, **y: prompts.append(list(x.tokens)) or real(x, **y)
  )
  pipe_in(b"One\n\nTwo\n/reset\nOne\n/quit\nNever\n")
  main(["chat", *FLAGS, "--system=Hi", "--thinking_budget=2", "--logit_bias=64:99"])
  printed = capsys.readouterr()
  assert printed.out == f"{'a' * 9}\n" * 3 and printed.err.endswith("aa\n\n" * 3)
  one = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "One"}]
  said = {"role": "assistant", "reasoning_content": "aa", "content": "a" * 9}
  two = [*one, said, {"role": "user", "content": "Two"}]
  assert prompts == [engine.encode(messages).tolist() for messages in (one, two, one)]


ROWS = [{"prompt": "é\u2028"}, {"messages": QUESTION}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in ROWS)


@pytest.mark.parametrize(
  "content",
  [
    LINES.encode("utf-16"),
    LINES.encode("utf-16-le"),
    LINES.replace("\n", "").encode(),
    b"".join(json.dumps(row).encode("utf-8-sig") + b"\n" for row in ROWS),
    json.dumps(ROWS).encode(),
    json.dumps(ROWS, indent=2).encode("utf-16"),
    "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
  ],
  ids=["UTF-16", "without its mark", "CR", "joined", "array", "indented array", "as from jq"],
)
def test_requests_are_read_in_the_forms_that_people_save(content):
  lines = request_files.read(write("requests", content))
  assert [json.loads(line.content) for line in lines] == ROWS


@pytest.mark.parametrize(
  "content",
  [b"prompt,seed\na,1\n", json.dumps(ROWS, indent=2).encode()[:-9], gzip.compress(LINES.encode())],
  ids=["CSV", "a cut array", "gzip"],
)
def test_any_other_file_of_requests_gets_one_line(content, capsys):
  with pytest.raises(SystemExit, match="1"):
    main(["generate", *FLAGS, f"--requests={write('requests', content)}"])
  (line,) = capsys.readouterr().err.splitlines()
  assert "neither JSON Lines nor a JSON array" in line
