"""Stop tokens and YaRN from wherever other engines keep them, and warnings of what is left out."""

import dataclasses
import json
import math
import re

import pytest
from tokenizers import Tokenizer, models

from fnx import Config, FnxError
from fnx.cli import main
from fnx.engine import Settings, Validator
from fnx.weights import Checkpoint, read, save
from tests import stored_packs as packs
from tests.quantised_packs import CONFIG
from tests.support import TINY, tiny_weights

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 200}
STRETCHED = dataclasses.replace(TINY.rope_parameters, **YARN)
GGUF_YARN = {
  "qwen4exp.rope.scaling.type": "yarn",
  "qwen4exp.rope.scaling.factor": 4.0,
  "qwen4exp.rope.scaling.original_context_length": 200,
}


def with_files(vocabulary=(), **contents):
  files = {f"{name}.json": json.dumps(content).encode() for name, content in contents.items()}
  if vocabulary:
    words = models.WordLevel({word: 20 + i for i, word in enumerate(vocabulary)}, vocabulary[0])
    files["tokenizer.json"] = Tokenizer(words).to_str().encode()
  return dataclasses.replace(tiny_weights(), files=files)


def defaults(weights):
  return Validator(weights).defaults


def config_with(inner=None, **outer):
  published = TINY.to_dict() | outer
  published["text_config"] |= inner or {}
  return published


def gguf_with(folder, keys):
  return Checkpoint(packs.write_gguf_file(folder / "m.gguf", packs.gguf_tensors(), keys))


@pytest.mark.parametrize(
  ("files", "stops"),
  [
    ({"config": config_with(eos_token_id=[7, 8])}, {5, 7, 8}),
    (
      {"config": config_with({"eos_token_id": [5, 6]}), "generation_config": {"eos_token_id": 9}},
      {5, 6, 9},
    ),
    ({"config": config_with(generation_config={"eos_token_id": 9})}, {5, 9}),
    ({"generation_config": {"eos_token_id": 5, "stop_token_ids": [9, 999]}}, {5, 9}),
    ({"vocabulary": ["a", "<|im_end|>"]}, {5, 21}),
    ({"vocabulary": ["a", "<end>"], "tokenizer_config": {"eos_token": "<end>"}}, {5, 21}),
    ({"vocabulary": ["<end>"], "special_tokens_map": {"eos_token": {"content": "<end>"}}}, {5, 20}),
    ({"vocabulary": ["a"], "tokenizer_config": {"eos_token": "<unknown>"}}, {5}),
  ],
)
def test_stop_tokens_come_from_every_file_that_names_one(files, stops):
  assert set(defaults(with_files(**files)).stop_tokens) == stops


def test_stop_tokens_and_sampling_come_from_gguf_metadata(tmp_path):
  keys = {f"tokenizer.ggml.{name}_token_id": 7 + i for i, name in enumerate(("eos", "eot", "eom"))}
  keys |= {
    "general.sampling.temp": 0.5,
    "general.sampling.penalty_repeat": 1.5,
    "general.sampling.penalty_last_n": 64,
  }
  checkpoint = gguf_with(tmp_path, keys)
  assert defaults(checkpoint).stop_tokens == [5, 7, 8, 9]
  assert defaults(checkpoint).sampling == {"temperature": 0.5, "repetition_penalty": 1.5}
  assert list(defaults(checkpoint).lacking) == ["penalty_last_n"]


def test_a_generation_setting_that_fnx_lacks_refuses_the_requests_that_it_would_change():
  def request(stored, ignored=(), **settings):
    weights = dataclasses.replace(with_files(generation_config=stored), ignored=ignored)
    return Validator(weights).completed(Settings(**settings))

  neutral = {"typical_p": 1.0, "bad_words_ids": None, "pad_token_id": 3, "max_new_tokens": 9}
  lacking = {"typical_p": 0.9, "suppress_tokens": [1]}
  assert request(neutral, temperature=1.0) and request(lacking, lacking, temperature=1.0)
  with pytest.raises(FnxError, match=r"typical_p = 0\.9 .* --ignore=typical_p,suppress_tokens"):
    request(lacking, temperature=1.0)
  with pytest.raises(FnxError, match="--ignore=suppress_tokens runs without it"):
    request(lacking, temperature=0.0)


def test_without_a_file_of_their_own_generation_settings_come_from_the_config():
  config = config_with(do_sample=True, top_k=7)
  assert defaults(with_files(config=config)).sampling == {"temperature": 1.0, "top_k": 7}
  assert not defaults(with_files(config=config, generation_config={})).sampling


ROPE = TINY.to_dict()["text_config"]["rope_parameters"]


@pytest.mark.parametrize(
  "published",
  [
    config_with({"rope_parameters": ROPE | YARN}),
    config_with({"rope_parameters": {"full_attention": ROPE | YARN, "linear_attention": None}}),
    config_with({"rope_parameters": ROPE | YARN | {"rope_type": None, "type": "yarn"}}),
    config_with({"rope_parameters": ROPE | YARN, "rope_scaling": {"type": "mrope"}}),
    config_with(
      {"rope_scaling": {"type": "yarn", "factor": 4}, "original_max_position_embeddings": 200}
    ),
    config_with(rope_scaling=YARN),
    config_with(rope_parameters=YARN),
  ],
)
def test_yarn_is_found_wherever_a_config_keeps_it(published):
  assert Config.from_dict(published).rope_parameters == STRETCHED


def test_yarns_amplitude_and_betas_under_the_names_of_vllm_and_gguf(tmp_path, caplog):
  doubled = dataclasses.replace(STRETCHED, attention_factor=2 * (1 + 0.1 * math.log(4)))
  assert (
    Config.from_dict(config_with(rope_scaling=YARN | {"attn_factor": 2})).rope_parameters == doubled
  )
  for keys, expected in (
    ({"attn_factor": 2.0}, doubled),
    (
      {
        "yarn_attn_factor": 1.1,
        "yarn_beta_fast": 16.0,
        "yarn_beta_slow": 2.0,
        "yarn_ext_factor": 1.0,
      },
      dataclasses.replace(STRETCHED, attention_factor=1.1, beta_fast=16, beta_slow=2),
    ),
  ):
    keys = GGUF_YARN | {f"qwen4exp.rope.scaling.{key}": value for key, value in keys.items()}
    rope = gguf_with(tmp_path, keys).config.rope_parameters
    assert dataclasses.replace(rope, partial_rotary_factor=0.3) == expected
  assert not caplog.text
  with pytest.raises(FnxError, match=r"yarn_log_multiplier = 0\.1"):
    gguf_with(tmp_path, GGUF_YARN | {"qwen4exp.rope.scaling.yarn_log_multiplier": 0.1})
  with pytest.raises(FnxError, match="not 'linear'"):
    gguf_with(tmp_path, {"qwen4exp.rope.scaling.factor": 4.0})


def test_the_yarn_option_replaces_the_checkpoints_factor_and_is_saved(tmp_path, capsys):
  config = CONFIG.to_dict()
  config["text_config"]["rope_parameters"]["mrope_section"] = [2, 1, 1]
  plain = packs.write_folder(tmp_path / "plain", packs.published_tensors(), **config)
  save(read(plain, yarn=4), tmp_path / "long")
  assert "mrope_section" in (tmp_path / "long/config.json").read_text()  # images need it
  expected = dataclasses.replace(
    STRETCHED, original_max_position_embeddings=300, mrope_section=(2, 1, 1)
  )
  assert Checkpoint(tmp_path / "long").config.rope_parameters == expected
  assert Checkpoint(plain, yarn=1).config == Checkpoint(plain).config
  main(["inspect", f"--model={tmp_path}/long", "--yarn=2", "--json"])
  assert json.loads(capsys.readouterr().out)["context_limit"] == 600
  main(["plan", f"--config={plain}/config.json", "--yarn=2", "--context=600"])
  for factor in (0.5, math.nan, "2"):
    with pytest.raises(FnxError, match="yarn must be"):
      Checkpoint(plain, yarn=factor)


@pytest.mark.parametrize(
  ("settings", "file", "named"),
  [
    ({}, "adapter_model.safetensors", "the adapter adapter_model.safetensors"),
    ({}, "adapters.safetensors", "the adapter adapters.safetensors"),
    ({"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, None, "extrapolation_factor = 0.5"),
    ({"rope_scaling": {"factor": 4}}, None, "factor = 4"),
    ({"auto_map": {"AutoModel": "own.Model"}}, None, "auto_map"),
  ],
)
def test_a_file_or_setting_that_is_not_applied_is_refused_unless_ignored(
  settings, file, named, tmp_path
):
  packs.write_folder(tmp_path, packs.published_tensors(), **settings)
  if file:
    (tmp_path / file).write_bytes(b"not to be read")
  with pytest.raises(FnxError, match=named) as refusal:
    Checkpoint(tmp_path)
  (flag,) = re.findall(r"--ignore=\S+", str(refusal.value))
  main(["inspect", f"--model={tmp_path}", flag])


@pytest.mark.parametrize(
  "key",
  [
    "ple_conv_kernel_size",
    "linear_conv_kernel_dim",
    "hc_count",
    "split_ngram_parts",
    "indexer_n_heads",
  ],
)
def test_a_size_that_would_hang_the_loader_is_refused(key):
  with pytest.raises(FnxError, match=f"{key} must be from"):
    Config.from_dict(config_with({key: 2**31 - 1}))
