"""Gradients against transformers' autograd, and adapters against `peft`, in both directions."""

import json
import os
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers

import fnx
from fnx.weights import Checkpoint
from tests.parity import peer
from tests.test_adapters import random_adapter
from tests.test_gradients import assert_close, by_name, summed_gradients

TOKENS = peer.example_tokens()
PARAMETERS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"]
LOADING = {"dtype": torch.float32, "experts_implementation": "eager"}
THEIRS = {
  "linear modules": {"target_modules": "all-linear"},
  "experts, router and vocabulary": {
    "target_modules": ["embed_tokens", "lm_head"],
    "target_parameters": PARAMETERS,
  },
  "patterns and a whole module": {
    "target_modules": ["q_proj", "in_proj_z"],
    "target_parameters": PARAMETERS[:1],
    "rank_pattern": {"q_proj": 5},
    "alpha_pattern": {"layers.2.linear_attn.in_proj_z": 1, "gate_up_proj": 2},
    "use_rslora": True,
    "modules_to_save": ["lm_head"],
  },
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
  folder = tmp_path_factory.mktemp("base")
  peer.write_random_checkpoint(folder)
  return folder


def test_gradients_are_those_of_transformers_autograd(base):
  model = peer.load(base)
  logprobs = peer.run(model, TOKENS[:-1]).log_softmax(-1)
  logprobs[np.arange(len(logprobs)), TOKENS[1:]].sum().backward()
  engine = fnx.load(base, dtype="float32")
  ours = by_name(summed_gradients(engine, engine.weights.params, TOKENS)[0])
  theirs = {name: x.grad for name, x in model.named_parameters() if name in ours}
  assert_close(ours, {name: 0 if x is None else x.numpy() for name, x in theirs.items()}, 1e-3)


@pytest.mark.parametrize("kind", THEIRS)
def test_an_adapter_that_peft_wrote_gives_its_logits(kind, base, tmp_path):
  model = peft.get_peft_model(peer.load(base), peft.LoraConfig(r=3, lora_alpha=5, **THEIRS[kind]))
  with torch.no_grad():
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
      weight.normal_(0, 0.1)
    expected = peer.run(model, TOKENS).numpy()
  model.save_pretrained(tmp_path)
  ours = fnx.load(base, dtype="float32", adapter=tmp_path).score(TOKENS)
  np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)
  assert np.abs(expected - peer.logits(base, TOKENS)).max() > 0.1

  if (adapter := Checkpoint(base, adapter=tmp_path).adapter) and "whole" in kind:
    adapter.save(tmp_path / "again")  # ranks and scales that differ must survive fnx's writing too
    assert_peft_reads(base, tmp_path / "again")


@pytest.mark.parametrize("targets", [None, ["v_proj"], ["experts.down_proj"]], ids=str)
def test_peft_reads_an_adapter_that_fnx_wrote(targets, base, tmp_path):
  random_adapter(Checkpoint(base).config, targets).save(tmp_path, base_model=str(base))
  assert_peft_reads(base, tmp_path)
  for auto in (peft.AutoPeftModel, peft.AutoPeftModelForCausalLM):
    assert_peft_reads(base, tmp_path, auto.from_pretrained(tmp_path, **LOADING))


def test_an_adapter_for_the_class_without_a_tower_gives_its_logits(base, tmp_path):
  patterns = {"^model.layers.1.self_attn.v_proj": 20, "model.layers.0.mlp.experts.down_proj": 1}
  patterns["language_model.layers.1.self_attn.q_proj"] = 50  # which names nothing in this class
  targets = {"target_modules": ["q_proj", "v_proj"], "target_parameters": PARAMETERS}
  config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, alpha_pattern=patterns, **targets)
  text_only = transformers.AutoModelForCausalLM.from_pretrained(base, **LOADING)
  model = peft.get_peft_model(text_only, config)
  with torch.no_grad():
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
      weight.normal_(0, 0.1)
  model.save_pretrained(tmp_path)
  assert_peft_reads(base, tmp_path, model)


@pytest.mark.parametrize("layout", ["rank_major", "grouped_by_expert"])
def test_an_adapter_that_unsloth_wrote_gives_its_logits(layout, base, tmp_path):
  settings = {
    "UNSLOTH_MOE_LORA_B_LAYOUT": layout,
    "UNSLOTH_IS_PRESENT": "1",
    "UNSLOTH_ALLOW_CPU": "1",
    "UNSLOTH_MOE_BACKEND": "native_torch",
    "UNSLOTH_FROZEN_TABLE": "gpu",  # an ordinary embedding
    "UNSLOTH_COMPILE_DISABLE": "1",
    "UNSLOTH_COMPILE_LOCATION": str(tmp_path / "compiled"),
    "TORCHDYNAMO_DISABLE": "1",
  }
  command = [sys.executable, "-m", "tests.parity.unsloth_adapter", base, tmp_path]
  subprocess.run(command, env=os.environ | settings, check=True)
  assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_B_layout"] == layout
  ours = fnx.load(base, dtype="float32", adapter=tmp_path).score(TOKENS)
  np.testing.assert_allclose(ours, np.load(tmp_path / "logits.npy"), rtol=0, atol=1e-4)


def assert_peft_reads(base, adapter, model=None):
  model = model or peft.PeftModel.from_pretrained(peer.load(base), adapter)
  with torch.no_grad():
    theirs = peer.run(model, TOKENS).numpy()
  ours = fnx.load(base, dtype="float32", adapter=adapter).score(TOKENS)
  np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
  assert np.abs(theirs - peer.logits(base, TOKENS)).max() > 0.01
