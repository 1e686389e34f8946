"""LoRA adapters, and an engine that takes new parameters."""

import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import fnx
from fnx.cli import main
from fnx.engine import plan
from fnx.ple import HostGather
from fnx.reference import ReferenceDecoder
from fnx.train import Recipe, token_logprobs, tune
from fnx.weights import Adapter, Checkpoint, convert, read, save
from fnx.weights.formats.peft.names import modules
from fnx.weights.tree import nbytes
from tests.quantised_packs import CONFIG, write_pack
from tests.support import TINY, assert_same_bits, some_tokens, tiny, tiny_engine, tiny_weights

TOKENS = some_tokens(30)
SAMPLED = {"max_tokens": 12, "temperature": 2.0, "stop_tokens": [], "logprobs": 0}
PREFIX = "base_model.model.model.language_model."
Q_PROJ = f"{PREFIX}layers.1.self_attn.q_proj"


def random_adapter(config, targets=None, seed=0):
  """By default on every matrix that can have one."""
  targets = targets or [name for name in modules(config) if "indexer" not in name]
  generator = np.random.default_rng(seed)
  adapter = Adapter.new(config, targets, rank=3, alpha=5)
  return jax.tree.map(lambda x: generator.normal(0, 0.1, x.shape).astype(np.float32), adapter)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
  root = tmp_path_factory.mktemp("adapters")
  save(tiny_weights(), root / "base")
  random_adapter(TINY).save(root / "lora")
  return root / "base", root / "lora"


@pytest.fixture(scope="module")
def engine(folders):
  return fnx.load(folders[0], adapter=folders[1])


def test_an_adapted_model_keeps_the_contract_and_computes_the_merged_function(engine):
  drafted, serial = (engine.generate(TOKENS[:14], depth=depth, **SAMPLED) for depth in (3, 0))
  assert (drafted.tokens, drafted.logprobs) == (serial.tokens, serial.logprobs)
  logits = engine.score(TOKENS)
  expected = ReferenceDecoder(TINY, engine.weights.tensors()).score(TOKENS)
  np.testing.assert_allclose(logits, expected, atol=1e-4)
  assert np.abs(logits - ReferenceDecoder(TINY, tiny_weights().tensors()).score(TOKENS)).max() > 0.1


def test_a_saved_adapter_reads_back_and_is_planned_for(folders):
  checkpoint = Checkpoint(folders[0], adapter=folders[1])
  expected = random_adapter(TINY)
  assert dict(checkpoint.adapter.scales) == dict(expected.scales)
  jax.tree.map(assert_same_bits, checkpoint.adapter.factors, expected.factors)
  assert checkpoint.sizes("resident")[0] == nbytes(checkpoint.load().params)
  assert plan(checkpoint, 16).weights - plan(Checkpoint(folders[0]), 16).weights == nbytes(expected)


def test_a_saved_adapter_names_the_class_whose_modules_it_has(folders):
  """`make parity` has PEFT's own loaders open one."""
  settings = json.loads((folders[1] / "adapter_config.json").read_text())
  assert settings["task_type"] is None and Q_PROJ.endswith(tuple(settings["target_modules"]))
  assert settings["auto_mapping"]["base_model_class"] == "Qwen4ExpForConditionalGeneration"


def test_convert_merges_an_adapter_and_save_refuses_to(engine, folders, tmp_path):
  main(["convert", f"--model={folders[0]}", f"--adapter={folders[1]}", f"--out={tmp_path}/merged"])
  adapted = engine.weights.tensors()
  for name, tensor in read(tmp_path / "merged").tensors().items():
    np.testing.assert_allclose(tensor, np.asarray(adapted[name]), atol=1e-6, err_msg=name)
  with pytest.raises(fnx.FnxError, match="merge it with `convert`"):
    engine.save(tmp_path / "saved")
  convert(Checkpoint(folders[0], adapter=folders[1]), tmp_path / "small", bits=8, layout="orbax")


def test_an_adapter_in_a_models_folder_must_be_named_or_ignored(folders, tmp_path):
  base = shutil.copytree(folders[0], tmp_path / "base")
  shutil.copytree(folders[1], base, dirs_exist_ok=True)
  assert Checkpoint(base, adapter=base).adapter and not Checkpoint(base, ignore="adapter").adapter
  with pytest.raises(fnx.FnxError, match=r"adapter_model.safetensors .* --ignore=adapter"):
    Checkpoint(base)
  with pytest.raises(fnx.FnxError, match="give it as --adapter"):
    Checkpoint(folders[1])


def edited(folder, settings=None, tensors=None):
  """A small adapter with these changes. A tensor of None is left out."""
  random_adapter(TINY, ["q_proj", "o_proj"]).save(folder)
  stored = json.loads((folder / "adapter_config.json").read_text())
  (folder / "adapter_config.json").write_text(json.dumps(stored | (settings or {})))
  arrays = safetensors.numpy.load_file(folder / "adapter_model.safetensors") | (tensors or {})
  kept = {name: array for name, array in arrays.items() if array is not None}
  safetensors.numpy.save_file(kept, folder / "adapter_model.safetensors")
  return folder


@pytest.mark.parametrize(
  ("settings", "tensors", "cause"),
  [
    ({"use_dora": True}, {}, "use_dora"),
    ({"peft_type": "IA3"}, {}, "the kind IA3"),
    ({"init_lora_weights": "pissa_niter_4"}, {}, "init_lora_weights"),
    ({"lora_alpha": "16"}, {}, "damaged at lora_alpha"),
    ({"alpha_pattern": {"(": 1}}, {}, "broken alpha_pattern"),
    ({}, {f"{Q_PROJ}.lora_B.weight": None}, "must have two matrices"),
    ({}, {f"{Q_PROJ}.lora_A.weight": np.ones((3, 5), np.float32)}, "do not fit"),
    ({}, {f"{Q_PROJ}.lora_A.weight": np.full((3, 26), np.nan, np.float32)}, "NaN"),
    ({}, {f"{Q_PROJ}.lora_A.weight": np.ones((3, 26), np.int8)}, "not a float"),
    ({}, {f"{Q_PROJ}.bias": np.ones(3, np.float32)}, "q_proj.bias has no place"),
  ],
)
def test_an_adapter_that_fnx_would_misread_is_refused(settings, tensors, cause, folders, tmp_path):
  with pytest.raises(fnx.FnxError, match=cause):
    Checkpoint(folders[0], adapter=edited(tmp_path, settings, tensors))


def test_patterns_and_whole_tensors_are_honoured(folders, tmp_path):
  head = np.ones((TINY.vocab_size, TINY.hidden_size), np.float32)
  settings = {"use_rslora": True, "alpha_pattern": {"o_proj": 9}}
  edited(tmp_path, settings, {"base_model.model.lm_head.weight": head})
  checkpoint = Checkpoint(folders[0], adapter=tmp_path)
  assert dict(checkpoint.adapter.scales) == {
    "layers.1.self_attn.q_proj": 5 / 3**0.5,
    "layers.1.self_attn.o_proj": 9 / 3**0.5,
  }
  assert_same_bits(checkpoint.load().params["lm_head"]["weight"], head)


def test_targets_are_the_ends_of_names_and_experts_are_asked_for_by_name():
  assert set(Adapter.new(TINY, ["down_proj"]).factors) == {
    f"layers.{i}.mlp.shared_expert.down_proj" for i in (0, 1)
  }
  stacks = Adapter.new(TINY, ["layers.0.mlp.experts.down_proj"], rank=2).factors
  assert [pair["up"].shape for pair in stacks.values()] == [(5, 26, 2)]
  assert len(Adapter.new(tiny(layer_types=("linear_attention",))).factors) == 3
  for targets in (["qproj"], ["index_qk_proj"], []):
    with pytest.raises(fnx.FnxError, match=r"this model has .*, q_proj"):
      Adapter.new(TINY, targets)


def test_what_is_sampled_from_mapped_quantised_experts_is_what_is_trained(tmp_path):
  write_pack(tmp_path, "mlx", dataclasses.replace(CONFIG, mtp_num_hidden_layers=0))
  engine = fnx.load(tmp_path, weights="mapped")
  adapter = random_adapter(engine.config, ["in_proj_qkv", "v_proj", "experts.down_proj"])
  frozen = engine.weights.params
  engine.use_params(adapter.apply(frozen))
  reply = engine.generate(TOKENS[:6], depth=0, **SAMPLED)
  tokens = np.array([[*TOKENS[:6], *reply.tokens]])

  @jax.jit
  @functools.partial(jax.grad, has_aux=True)
  def gradients(adapter, frozen):
    gather = HostGather(engine.weights.table)
    each = token_logprobs(engine.model, adapter.apply(frozen), tokens, gather)
    return each.sum(), each

  mapped, each = gradients(adapter, frozen)
  assert_same_bits(each[0, 5:], np.float32(reply.logprobs))
  resident, _ = gradients(adapter, read(tmp_path, weights="resident").params)
  for ours, theirs in zip(*map(jax.tree.leaves, (mapped, resident)), strict=True):
    assert np.abs(ours - theirs).max() < 1e-4 * np.abs(theirs).max()


def test_training_an_adapter_lowers_the_loss_that_the_engine_then_shows(folders, tmp_path, capsys):
  text = np.tile(some_tokens(9), 50)
  np.save(tmp_path / "text.npy", text)
  recipe = ["--steps=6", "--batch=1", "--window=13", "--learning_rate=0.03", "--save_every=4"]
  lora = ["--only=lora", "--targets=out_proj,lm_head", "--rank=2", f"--out={tmp_path}/run"]
  command = ["train", f"--model={folders[0]}", f"--tokens={tmp_path}/text.npy", *lora, *recipe]
  main(command)
  report = json.loads(capsys.readouterr().out)
  assert report["tuned_weights"] == 2 * (66 + 26 + 26 + 67)
  assert report["held_out"]["next_token"] < report["held_out_before"]["next_token"] - 0.3
  trained = read(folders[0], adapter=tmp_path / "run/adapter").tensors()
  logits = ReferenceDecoder(TINY, trained).score(text[-14:-1])
  losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(13), text[-13:]]
  assert losses.mean() == pytest.approx(report["held_out"]["next_token"], abs=1e-4)

  written = (tmp_path / "run/adapter/adapter_model.safetensors").read_bytes()
  shutil.rmtree(tmp_path / "run/checkpoints/6")
  main(command)
  assert (tmp_path / "run/adapter/adapter_model.safetensors").read_bytes() == written
  with pytest.raises(SystemExit):
    main([*command, "--alpha=1"])
  assert "another alpha" in capsys.readouterr().err
  with pytest.raises(fnx.FnxError, match="rank is for --only=lora"):
    tune(folders[0], "mtp", text, tmp_path / "other", Recipe(), rank=2)


def test_new_parameters_compile_nothing_and_spare_the_requests_under_way(folders):
  engine = fnx.load(folders[0], prefix_budget=2**30)
  old = engine.weights.params
  new = jax.tree.map(lambda x: np.asarray(x, np.float64) * 1.25, old)
  batch = engine.batch(2, draft_vocab=40)
  before = batch.submit(TOKENS[:14], **SAMPLED).result()
  engine.prefixes.clear()
  running = batch.submit(TOKENS[:14], **SAMPLED)
  batch.step()
  compilations = engine.compilations

  engine.use_params(new)
  waiting = batch.submit(TOKENS[:14], **SAMPLED)
  assert running.result().logprobs == before.logprobs and not len(engine.prefixes)
  after = waiting.result()
  assert after.cached_tokens == 0 and engine.compilations == compilations
  expected = ReferenceDecoder(TINY, engine.weights.tensors()).score(TOKENS[:14])[-1]
  expected = expected[after.tokens[0]] - np.logaddexp.reduce(expected)
  assert after.logprobs[0] == pytest.approx(expected, abs=1e-4) != before.logprobs[0]
  assert batch.submit(TOKENS[:14], **SAMPLED).result().cached_tokens == 14


def test_parameters_of_another_model_are_refused():
  engine = tiny_engine()
  params = engine.weights.params
  for wrong, cause in (
    ({**params, "lm_head": {}}, "differ at lm_head.weight"),
    ({**params, "lm_head": {"weight": np.zeros(3)}}, r"lm_head.weight must have the shape \[67"),
    ({**params, "lm_head": {"weight": np.zeros((67, 26), int)}}, "must hold floats"),
  ):
    with pytest.raises(fnx.FnxError, match=cause):
      engine.use_params(wrong)
  assert engine.weights.params is params


def test_a_loaded_adapter_is_the_saved_one_and_a_run_goes_on_from_it(folders, tmp_path):
  loaded, saved = Adapter.load(folders[1], TINY), random_adapter(TINY)
  assert dict(loaded.scales) == dict(saved.scales)
  jax.tree.map(assert_same_bits, loaded.factors, saved.factors)
  small = random_adapter(TINY, ["q_proj", "out_proj", "lm_head"])
  small.save(tmp_path / "first")
  assert jax.tree.structure(Adapter.load(tmp_path / "first", TINY)) == jax.tree.structure(small)
  recipe = Recipe(steps=1, batch=1, window=8, learning_rate=1e-6)
  tune(folders[0], "lora", some_tokens(400), tmp_path / "run", recipe, adapter=tmp_path / "first")
  further = Adapter.load(tmp_path / "run/adapter", TINY)
  moves = jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), further, small))
  assert min(moves) > 0 and max(moves) < 2e-6
