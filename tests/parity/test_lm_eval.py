"""lm-evaluation-harness on local tasks: the adapter, the server and transformers must agree."""

import dataclasses
import json

import lm_eval
import numpy as np
import pytest
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

import fnx
import fnx.evaluation
from fnx.weights import Checkpoint, read, save
from tests.chats import serving

LINES = [
  ("import ", ["os", "banana", "sys, re"]),
  ("def __init__(", ["self", "42"]),
  ("for i in ", ["range(n):", "while", "é"]),
  ("    raise ", ["ValueError", "import"]),
  ("if __name__ == ", ["'__main__':", "None"]),
]
TASKS = {
  "choice": {
    "output_type": "multiple_choice",
    "doc_to_choice": "choices",
    "doc_to_target": 0,
    "target_delimiter": "",
    "metric_list": [{"metric": "acc"}],
  },
  "greedy": {
    "output_type": "loglikelihood",
    "doc_to_target": "{{ choices[0] }}",
    "target_delimiter": "",
    "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
  },
  "rolling": {
    "output_type": "loglikelihood_rolling",
    "doc_to_target": "{{ (text + choices | join(' ') + '\n') * 9 }}",
    "metric_list": [{"metric": "bits_per_byte"}],
  },
  "reply": {
    "output_type": "generate_until",
    "doc_to_target": "{{ choices[0] }}",
    "generation_kwargs": {"until": ["\n", ","], "max_gen_toks": 12, "do_sample": False},
    "metric_list": [{"metric": "exact_match"}],
  },
}
LENGTH = 48  # so that the rolling task takes several windows, none past the selection budget


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  root = tmp_path_factory.mktemp("lm_eval")
  named = json.dumps({"eos_token": "<|endoftext|>", "tokenizer_class": "PreTrainedTokenizerFast"})
  files = Checkpoint().files | {"tokenizer_config.json": named.encode()}
  save(dataclasses.replace(read(dtype="float32"), files=files), root / "model")
  (root / "tokenizer").mkdir()  # beside a config, transformers would split text in Qwen's way
  for name in ("tokenizer.json", "tokenizer_config.json"):
    (root / "tokenizer" / name).write_bytes(files[name])
  rows = (json.dumps({"text": text, "choices": choices}) for text, choices in LINES)
  (root / "rows.jsonl").write_text("\n".join(rows))
  data = {"data_files": {"test": str(root / "rows.jsonl")}, "cache_dir": str(root / "cache")}
  common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
  (root / "tasks").mkdir()
  for name, task in TASKS.items():
    described = {"task": name, **common, "doc_to_text": "text", **task}
    (root / f"tasks/{name}.yaml").write_text(json.dumps(described))
  return root


def evaluate(folder, **model):
  manager = TaskManager(include_path=str(folder / "tasks"), include_defaults=False)
  run = lm_eval.simple_evaluate(**model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)
  scores = {
    f"{task} {name}": value
    for task, metrics in run["results"].items()
    for name, value in metrics.items()
    if name.endswith(",none") and "stderr" not in name
  }
  replies = {task: [row["filtered_resps"] for row in run["samples"][task]] for task in TASKS}
  return scores, replies


@pytest.fixture(scope="module")
def through_the_adapter(folder):
  return evaluate(folder, model="fnx", model_args=f"pretrained={folder}/model,max_length={LENGTH}")


def test_the_server_gives_the_same_scores(folder, through_the_adapter):
  with serving(fnx.load(folder / "model", prefix_budget=2**28), width=4, chunk=512) as url:
    client = LocalCompletionsAPI(
      base_url=f"{url}/completions",
      model="tiny",
      tokenizer=str(folder / "tokenizer"),
      batch_size=4,
      max_length=LENGTH + 2,  # this client keeps 2 positions spare
    )
    assert evaluate(folder, model=client) == through_the_adapter


def test_transformers_gives_them_within_1e_4(folder, through_the_adapter):
  model = transformers.Qwen4ExpForConditionalGeneration.from_pretrained(folder / "model").eval()
  tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
  peer = HFLM(model, backend="causal", tokenizer=tokenizer, max_length=LENGTH, device="cpu")
  scores, replies = evaluate(folder, model=peer)
  assert scores == pytest.approx(through_the_adapter[0], rel=1e-4, abs=1e-4)
  assert replies["reply"] == through_the_adapter[1]["reply"]
  theirs, ours = (np.concatenate(each["choice"]) for each in (replies, through_the_adapter[1]))
  np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
