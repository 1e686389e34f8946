"""Judging another engine by its log-probabilities, from a file or from a server."""

import contextlib
import dataclasses
import functools
import http.server
import json
import math
import threading

import numpy as np
import pytest
from scipy.special import log_softmax

import fnx
from fnx.cli import main
from fnx.diagnostics import Sample, check_logprobs, read_samples, write_samples
from fnx.diagnostics.endpoint import Endpoint
from fnx.diagnostics.probes import Request
from fnx.weights import save
from tests.chats import chat_engine, serving
from tests.support import some_tokens, tiny_engine, tiny_weights

TOKENS = some_tokens(100).tolist()


@functools.cache
def top_logprobs(dtype="float32"):
  logprobs = log_softmax(tiny_engine(dtype).score(TOKENS[:-1]).astype(np.float64), axis=1)
  return [{int(x): row[x] for x in np.argsort(-row)[:20]} for row in logprobs]


def shifted(by, where):
  rows = enumerate(top_logprobs())
  return [{x: p + by if i in where else p for x, p in row.items()} for i, row in rows]


def finding(rows, precision="bfloat16", **fields):
  (found,) = check_logprobs(tiny_engine(), [Sample(TOKENS, rows, **fields)], precision=precision)
  return found


def test_rounding_passes_at_its_own_precision_and_not_at_a_finer_one():
  assert finding(top_logprobs(), "float32").passed
  assert finding(top_logprobs("bfloat16")).passed
  assert finding(top_logprobs("bfloat16"), "float32").passed is False


def test_a_reply_alone_is_judged_at_its_own_positions():
  found = finding(top_logprobs()[-30:], "float32")
  assert found.passed and found.positions.tolist() == list(range(69, 99))
  assert finding(top_logprobs()[-31:-1]).passed is False
  assert finding(top_logprobs()[-2:]).passed is None


@pytest.mark.parametrize(
  ("by", "where", "said"),
  [
    (1e-2, range(11, 99), "past the selection budget are outliers, first at position 11"),
    (1e-2, range(11), "before block selection"),
    (math.nan, [40], "not finite, first at position 40"),
    (-math.inf, [40], "first at position 40"),
    (-9, [40], "nats, first at position 40"),
  ],
)
def test_a_fault_is_named_with_its_place(by, where, said):
  found = finding(shifted(by, where), "float32")
  assert found.passed is False and said in found.detail


def test_one_small_outlier_is_no_fault_but_a_greedy_token_that_is_not_the_best_is():
  assert finding(shifted(1e-2, [40]), "float32").passed
  assert "greedy tokens" in finding(top_logprobs(), greedy_from=90).detail


@pytest.mark.parametrize(
  "line",
  [
    {"tokens": [7, 8, 9], "top_logprobs": [{"9": -1, "3": -2}]},
    {"prompt": [7, 8], "tokens": [9], "top_logprobs": [[[3, -2]]], "logprobs": [-1], "text": "x"},
  ],
)
def test_a_line_may_have_either_shape(line, tmp_path):
  (tmp_path / "a").write_text(f"\ufeff{json.dumps(line)}\r\n\r\n", "utf-8")
  assert read_samples(tmp_path / "a") == [Sample([7, 8, 9], [{9: -1, 3: -2}])]


def test_an_echo_may_begin_with_null_and_samples_come_back_as_they_were_written(tmp_path):
  (tmp_path / "a").write_text('{"tokens": [7, 8], "logprobs": [null, -1]}')
  assert read_samples(tmp_path / "a") == [Sample([7, 8], [{8: -1}])]
  samples = [Sample(TOKENS, top_logprobs(), "größe", 5)]
  write_samples(tmp_path / "a", samples)
  assert read_samples(tmp_path / "a") == samples


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  root = tmp_path_factory.mktemp("conform")
  save(tiny_weights(), root / "tiny")
  save(chat_engine().weights, root / "chat")
  return root


@pytest.mark.parametrize(
  ("text", "cause"),
  [
    ("", "holds no line"),
    ('{"tokens": [1, 2], "logprobs": [-1]}\n{', "line 2"),
    ('{"tokens": [1, 2]}', "neither top_logprobs nor logprobs"),
    ('{"tokens": [1], "logprobs": [-1]}', "give the prompt's tokens too"),
    ('{"tokens": [1, 2], "top_logprobs": [{"the": -1}]}', "top_logprobs"),
    ('{"tokens": [1, 2], "top_logprobs": [{"67": -1}]}', "token id 67"),
  ],
)
def test_a_bad_file_is_refused(folder, tmp_path, text, cause, capsys):
  (tmp_path / "a.jsonl").write_text(text)
  with pytest.raises(SystemExit, match="1"):
    main(["diff", f"--model={folder}/tiny", f"{tmp_path}/a.jsonl"])
  assert cause in capsys.readouterr().err


def test_diff_says_which_probe_failed(folder, tmp_path, capsys):
  samples = Sample(TOKENS, top_logprobs(), "right"), Sample(TOKENS, top_logprobs()[::-1], "wrong")
  write_samples(tmp_path / "a.jsonl", samples)
  with pytest.raises(SystemExit, match="3"):
    main(["diff", f"--model={folder}/tiny", f"{tmp_path}/a.jsonl", f"--plot={tmp_path}/a.png"])
  assert "Failed: wrong." in capsys.readouterr().out
  assert (tmp_path / "a.png").is_file() and not (tmp_path / "a.pdf").exists()


def test_fnxs_own_server_conforms_and_its_answers_are_kept(folder, tmp_path, capsys):
  common = f"--model={folder}/chat", "--precision=float32", "--json"
  with serving(chat_engine(), api_key="sesame", most_requests=16) as url:
    with pytest.raises(SystemExit, match="1"):
      main(["conform", f"--url={url}", *common])
    assert "401" in capsys.readouterr().err
    main(["conform", f"--url={url}", "--api_key=sesame", f"--out={tmp_path}/a.jsonl", *common])
  printed = json.loads(capsys.readouterr().out)
  assert printed["passed"] and [each["passed"] for each in printed["probes"]] == [True] * 6
  main(["diff", f"{tmp_path}/a.jsonl", *common])
  assert json.loads(capsys.readouterr().out) == printed


@contextlib.contextmanager
def mock_server(answer):
  class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
      status, logprobs = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
      self.send_response(status)
      self.end_headers()
      self.wfile.write(json.dumps({"choices": [{"logprobs": logprobs}]}).encode())

  with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
      yield f"http://127.0.0.1:{server.server_port}"
    finally:
      server.shutdown()


def asked(url):
  return Endpoint(url, chat_engine().tokenizer, 263, name="x")([Request([1, 2], 1, 0)])


@pytest.mark.parametrize("dialect", ["OpenAI", "llama.cpp"])
def test_a_server_that_refuses_extras_and_spells_its_tokens_is_understood(dialect):
  (a,), (b,) = map(chat_engine().tokenizer.encode_literal, "ab")
  alternative = {"id": b, "token": "?", "logprob": -2}
  logprobs = {
    "OpenAI": {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"b": -2, "no id": -3}]},
    "llama.cpp": {"content": [{"id": a, "logprob": -1, "top_logprobs": [alternative]}]},
  }
  with mock_server(lambda body: (400 if "ignore_eos" in body else 200, logprobs[dialect])) as url:
    assert [dataclasses.astuple(x)[:2] for x in asked(url)] == [([1, 2, a], [{a: -1, b: -2}])]


def test_a_server_that_cannot_be_probed_is_named():
  refusal = pytest.raises(fnx.FnxError, match="does not return log-probabilities")
  with mock_server(lambda _: (200, None)) as url, refusal:
    asked(url)
  with pytest.raises(fnx.FnxError, match="cannot be reached"):
    asked(url)
  with pytest.raises(fnx.FnxError, match="must look like"):
    asked("file:///v1")
