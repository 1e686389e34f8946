"""The lm-eval adapter's own logic. `make parity` runs it under the real harness."""

import importlib
import sys
import types
from unittest import mock

import pytest

import fnx
from fnx.engine import Batch
from tests.chats import QUESTION, chat_engine, reciting


@pytest.fixture
def make():
  names = "", ".models", ".api", ".api.instance", ".api.model", ".api.registry"
  harness = {f"lm_eval{name}": mock.MagicMock() for name in names}
  harness["lm_eval.api.model"].TemplateLM = type("LM", (), {"cache_hook": mock.MagicMock()})
  harness["lm_eval.api.registry"].register_model = lambda _: lambda kind: kind
  with pytest.MonkeyPatch.context() as patch:
    for name, module in harness.items():
      patch.setitem(sys.modules, name, module)
    model = importlib.import_module("fnx.evaluation").FnxLM
    yield lambda **options: model(chat_engine(), batch_size=2, **options)
  del sys.modules["fnx.evaluation"]


def answer(model, context="a", **settings):
  return model.generate_until([types.SimpleNamespace(args=(context, settings))], True)[0]


@pytest.mark.parametrize(
  ("mark", "expected"), [(None, "So."), ("</think>", "12"), (260, "12"), ("<|im_start|>", "b")]
)
def test_the_answer_follows_think_end_token_and_until_applies_only_there(mark, expected, make):
  with reciting("So.\n\nNo.</think>\n\n12\n\na<|im_start|> b"):
    assert answer(make(think_end_token=mark), until=["\n\n"], max_gen_toks=60) == expected


def test_vllms_arguments_are_taken(make):
  speed = {"gpu_memory_utilization": 0.8, "trust_remote_code": True, "tensor_parallel_size": 1}
  model = make(max_model_len=12, max_gen_toks=8, truncation_side="middle", dtype="auto", **speed)
  task = {"num_beams": 1, "do_sample": False, "temperature": 0.7, "top_k": -1, "until": "\n"}
  with mock.patch.object(Batch, "submit", autospec=True, side_effect=Batch.submit) as submit:
    answer(model, "abcdefgh", **task)
  assert chat_engine().tokenizer.decode(submit.call_args.args[1]) == "abgh"
  chosen = {"max_tokens": 8, "temperature": 0.0, "top_k": 0, "stop": ["\n"]}
  assert chosen.items() <= submit.call_args.kwargs.items()
  without = make(enable_thinking=False, chat_template_args={"reasoning_effort": "low"})
  text = without.apply_chat_template(QUESTION)
  assert "Effort: low" in text and text.endswith("</think>\n\n")


@pytest.mark.parametrize(
  ("options", "task", "cause"),
  [
    ({"quantization": "awq"}, {}, "quantization"),
    ({"tokenizer": "other/model"}, {}, "tokenizer"),
    ({"enable_thinking": True}, {}, "think_end_token"),
    ({}, {"num_beams": 10}, "num_beams=10"),
  ],
)
def test_what_would_change_a_score_and_fnx_lacks_is_refused(options, task, cause, make):
  with pytest.raises(fnx.FnxError, match=cause):
    answer(make(**options), **task)
