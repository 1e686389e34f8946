"""Adapters as other tools write them. Each is compared with the change that it stands for."""

import json

import numpy as np
import pytest
import safetensors.numpy

import fnx
from fnx.weights import StoredTower, save
from fnx.weights.adapter import open_adapter
from tests.pictures import seeing_weights
from tests.support import TINY, tiny

RANK = 2
TEXT_CLASS, FULL_CLASS = "model.", "model.language_model."
EXPERTS = "layers.1.mlp.experts"
SHAPES = {"gate_up_proj": (26, 26), "down_proj": (26, 13)}  # the first is square


def drawn(*shape):
  return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def factors(outputs, inputs):
  return drawn(TINY.num_experts, RANK, inputs), drawn(TINY.num_experts, outputs, RANK)


def write(folder, pairs, prefix=FULL_CLASS, **settings):
  tensors = {
    f"base_model.model.{prefix}{module}.lora_{letter}.weight": np.array(factor, order="C")
    for module, pair in pairs.items()
    for letter, factor in zip("AB", pair, strict=True)
  }
  folder.mkdir(exist_ok=True)
  safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
  usual = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
  (folder / "adapter_config.json").write_text(json.dumps(usual | settings))
  return folder


def changes(folder, config=TINY):
  adapter, _ = open_adapter(folder, config)
  pairs = adapter.factors
  return {name: scale * pairs[name]["up"] @ pairs[name]["down"] for name, scale in adapter.scales}


@pytest.mark.parametrize("prefix", [TEXT_CLASS, FULL_CLASS])
def test_patterns_match_the_names_of_the_class_that_the_adapter_was_made_for(prefix, tmp_path):
  a, b = drawn(RANK, 26), drawn(40, RANK)
  patterns = {f"^{TEXT_CLASS}layers.1.self_attn.v_proj": 6, f"{FULL_CLASS}layers.1.*v_proj": 10}
  write(tmp_path, {"layers.1.self_attn.v_proj": (a, b)}, prefix, alpha_pattern=patterns)
  (change,) = changes(tmp_path).values()
  np.testing.assert_allclose(change, {TEXT_CLASS: 3, FULL_CLASS: 5}[prefix] * b @ a, atol=1e-5)


GROUPED = {"lora_B_layout": "grouped_by_expert"}
DETAIL = {"unsloth_fused_expert_lora": {"parameters": dict.fromkeys(SHAPES, GROUPED)}}


@pytest.mark.parametrize("stacks", [list(SHAPES), ["gate_up_proj"]], ids=len)
@pytest.mark.parametrize(
  ("order", "is_transposed", "settings"),
  [
    ("ORE", False, {"peft_version": "0.22.0", "inference_mode": True}),
    ("ORE", False, {}),
    ("ORE", True, {"peft_version": "0.18.1"}),
    ("ORE", True, {"inference_mode": True}),
    ("OER", False, GROUPED),
    ("OER", False, DETAIL),
    ("OER", False, {"auto_mapping": DETAIL}),
    ("OER", True, {"auto_mapping": {"unsloth_fixed": True}, "peft_version": "0.18.1"}),
    ("ORE", False, {"auto_mapping": {"unsloth_fixed": True}, "lora_B_layout": "rank_major"}),
    ("OER, unflattened", False, {}),
  ],
  ids=str,
)
def test_stacks_are_read_in_every_order(order, is_transposed, settings, stacks, tmp_path):
  pairs = {}
  for depth, stack in enumerate(reversed(stacks)):
    down, up = factors(*SHAPES[stack])
    a, b = (up.swapaxes(1, 2), down.swapaxes(1, 2)) if is_transposed else (down, up)
    b = np.einsum(f"EOR->{order[:3]}", b)
    b = b if "unflattened" in order else b.reshape(len(b), -1)
    pairs[EXPERTS + ".base_layer" * depth] = a.reshape(-1, a.shape[2]), b
  found = changes(write(tmp_path, pairs, **settings))
  for stack in stacks:
    down, up = factors(*SHAPES[stack])
    np.testing.assert_allclose(found[f"{EXPERTS}.{stack}"], up @ down, atol=1e-5)


def test_a_pair_for_each_experts_projection_may_have_its_own_rank_or_be_absent(tmp_path):
  gate = drawn(2, 26), drawn(13, 2)
  up = drawn(3, 26), drawn(13, 3)
  down = drawn(2, 13), drawn(26, 2)
  pairs = {"1.gate_proj": gate, "1.up_proj": up, "4.up_proj": gate, "0.down_proj": down}
  write(tmp_path, {f"{EXPERTS}.{x}": pairs[x] for x in pairs}, alpha_pattern={"down_proj": 8})
  first, second = np.zeros((5, 26, 26)), np.zeros((5, 26, 13))
  first[1, :13] = first[4, 13:] = gate[1] @ gate[0]
  first[1, 13:] = 2 / 3 * up[1] @ up[0]
  second[0] = 4 * down[1] @ down[0]
  found = changes(tmp_path)
  np.testing.assert_allclose(found[f"{EXPERTS}.gate_up_proj"], first, atol=1e-5)
  np.testing.assert_allclose(found[f"{EXPERTS}.down_proj"], second, atol=1e-5)
  with pytest.raises(fnx.FnxError, match=r"expert 4 of .* do not fit"):
    changes(tmp_path, tiny(num_experts=4))


@pytest.mark.parametrize(
  ("settings", "cause"),
  [
    ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
    ({"use_something_new": True}, "use_something_new"),
    ({"scaling": 0}, "scaling"),
    ({"init_lora_weights": "something_new"}, "init_lora_weights"),
    ({"task_type": "SEQ_CLS"}, "task_type"),
    ({"lora_B_layout": "mixed"}, "lora_B_layout"),
  ],
)
def test_a_key_that_is_not_known_to_be_harmless_is_refused_unless_it_is_off(
  settings, cause, tmp_path
):
  pairs = {"layers.1.self_attn.v_proj": (drawn(RANK, 26), drawn(40, RANK))}
  assert changes(write(tmp_path, pairs, **dict.fromkeys(settings), use_dora=False, eva_config={}))
  with pytest.raises(fnx.FnxError, match=cause):
    changes(write(tmp_path, pairs, **settings))


def test_changes_to_the_vision_tower_are_applied(tmp_path):
  weights = seeing_weights()
  save(weights, tmp_path / "base")
  before = StoredTower(weights).tensors
  pairs = {"language_model.layers.0.mlp.gate": (drawn(RANK, 26), drawn(5, RANK))}
  names = "visual.blocks.0.attn.qkv", "visual.patch_embed.proj"
  for name in names:
    outputs, *inputs = before[f"model.{name}.weight"].shape
    pairs[name] = drawn(RANK, *inputs), drawn(outputs, RANK, *[1] * (len(inputs) - 1))
  write(tmp_path / "lora", pairs, "model.", lora_alpha=3 * RANK)
  after = StoredTower(fnx.weights.read(tmp_path / "base", adapter=tmp_path / "lora")).tensors
  for name in names:
    a, b = (factor.reshape(len(factor), -1) for factor in pairs[name])
    change = np.asarray(after[f"model.{name}.weight"]) - np.asarray(before[f"model.{name}.weight"])
    np.testing.assert_allclose(change.reshape(len(b), -1), 3 * b @ a, atol=1e-5)
