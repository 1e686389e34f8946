"""Whatever is passed to the Python API, the answer is a result or an `FnxError`."""

import contextlib
import inspect

import numpy as np
import pytest

import fnx
from fnx import diagnostics, ple, train, weights
from fnx.engine import Batch, plan
from fnx.text.tokenizer import Tokenizer
from tests.support import FIXTURES, TINY, tiny_engine, tiny_weights

MODEL = FIXTURES / "transformers"
JUNK = [
  object(),
  b"x",
  {"a": 1},
  [object()],
  [[1], 2],
  1.5,
  -1,
  True,
  "\0",
  "x" * 300,
  np.ones((2, 2)),
  len,
]


def calls():
  """Each function, with arguments that would do."""
  engine, tokenizer, checkpoint = tiny_engine(), fnx.load().tokenizer, weights.Checkpoint(MODEL)
  out = {"folder": "out"}
  return [
    (fnx.load, {"path_or_hub_id": MODEL}),
    (fnx.Engine, {"weights": tiny_weights()}),
    (fnx.Config.from_dict, {"published": TINY.to_dict()}),
    (engine.batch, {}),
    (engine.batch().submit, {"prompt": [1]}),
    (engine.encode, {"prompt": [1]}),
    (engine.save, out),
    (engine.save_prefixes, {"folder": "prefixes"}),
    (engine.load_prefixes, out),
    (engine.use_table, {"table": tiny_weights().table}),
    (plan, {"model": TINY, "context": 9}),
    (Tokenizer, {"files": {}}),
    (tokenizer.encode, {"text": "a"}),
    (tokenizer.decode, {"tokens": [1]}),
    (tokenizer.encode_chat, {"messages": [{"role": "user", "content": "a"}]}),
    (weights.Checkpoint, {"source": MODEL}),
    (weights.read_table, {"source": MODEL}),
    (weights.convert, {"checkpoint": checkpoint, "out": "converted"}),
    (weights.write_gguf, {"weights": tiny_weights(), "path": "m.gguf"}),
    (weights.random_weights, {"config": TINY}),
    (ple.TableOptions, {}),
    (ple.pack, {"table": tiny_weights().table, "out": "rows"}),
    (ple.rank_rows, {"config": TINY, "documents": [[1]]}),
    (train.Recipe, {}),
    (train.train, {"data": "nowhere", "out": "run"}),
    (train.tune, {"model": MODEL, "only": "ple", "data": "nowhere", "out": "run"}),
    (diagnostics.read_trace, {"path": "nowhere"}),
  ]


def test_junk_in_any_argument_raises_nothing_but_an_fnx_error(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  escaped = []
  for function, usual in calls():
    parameters = inspect.signature(function).parameters.values()
    for name in [each.name for each in parameters if each.kind != each.VAR_KEYWORD]:
      for junk in JUNK:
        try:
          with contextlib.suppress(fnx.FnxError):
            function(**usual | {name: junk})
        except Exception as error:
          escaped.append(f"{function.__qualname__}({name}={junk!r}): {error!r}")
  assert not escaped, "\n".join(escaped)


@pytest.mark.parametrize(
  ("call", "cause"),
  [
    (lambda e: e.generate([1], temprature=1), "temprature; did you mean temperature"),
    (lambda e: e.generate([1], stop_tokens=5), "stop_tokens must be a list or None, not 5"),
    (lambda e: e.generate([1], drafter=5), "drafter must be a string or a Drafter or None"),
    (lambda e: e.generate([1], echo="no"), "echo must be True or False"),
    (lambda e: e.generate([1], on_tokens=[]), "on_tokens must be a function"),
    (lambda e: e.generate(), "missing a required argument: 'prompt'"),
    (lambda e: e.score([1], chunk="7"), "chunk must be an integer"),
    (lambda e: fnx.load(draft_head=True), "draft_head must be .* or False"),
    (lambda e: fnx.load(precision="high"), "no setting named precision"),
    (lambda e: train.Recipe(include="*.py"), "include must be a list in which each"),
  ],
)
def test_the_error_names_the_argument(call, cause):
  with pytest.raises(fnx.FnxError, match=cause):
    call(tiny_engine())


def test_numpys_numbers_and_any_sequence_are_as_good_as_pythons():
  batch = tiny_engine().batch(np.int64(2))
  assert isinstance(batch, Batch)
  ticket = batch.submit(
    range(1, 4), np.int32(3), temperature=np.float32(1), stop_tokens=iter([2]), echo=np.False_
  )
  assert not ticket.done
  assert weights.read(MODEL, dtype=np.dtype("float32")).dtype == np.float32
