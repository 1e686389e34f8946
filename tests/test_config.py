import pytest

from fnx import Config, FnxError
from fnx.config import Rope
from tests.support import TINY, tiny


def edited(**changes):
  published = TINY.to_dict()
  published["text_config"].update(changes)
  return published


@pytest.mark.parametrize(
  "config",
  [TINY, tiny(rope_parameters=Rope(rope_type="yarn", factor=4, partial_rotary_factor=0.2))],
)
def test_a_config_survives_the_published_form(config):
  assert Config.from_dict(config.to_dict()) == config
  assert Config.from_dict(config.to_dict()["text_config"]) == config


@pytest.mark.parametrize(
  "changes",
  [
    {"layer_types": ["linear_attention", "indexed_attention"]},
    {"layer_types": ["linear_attention", "qwen_sparse_attention"]},
    {"layer_types": None, "full_attention_interval": 2},
    {"eos_token_id": [5, 9]},
    {"rope_parameters": None, "rope_theta": 5000, "partial_rotary_factor": 0.3},
  ],
)
def test_other_spellings_mean_the_same(changes):
  assert Config.from_dict(edited(**changes)) == TINY


def test_yarn_stretches_the_context_limit():
  scaling = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 300}
  assert Config.from_dict(edited(rope_scaling=scaling)).context_limit == 600


@pytest.mark.parametrize(
  ("changes", "cause"),
  [
    ({"hidden_size": None}, "lacks hidden_size"),
    ({"hidden_size": "26"}, "hidden_size must be an integer"),
    ({"num_experts_per_tok": 6}, "num_experts_per_tok"),
    ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
    ({"num_hidden_layers": 3}, "layer_types lists 2"),
    ({"layer_types": ["mamba", "full_attention"]}, "mamba"),
    ({"ple_layer_ids": [3]}, "ple_layer_ids"),
    ({"ple_layer_ids": 1}, "ple_layer_ids"),
    ({"hidden_act": "gelu"}, "hidden_act"),
    ({"rope_parameters": {"rope_type": "llama3"}}, "llama3"),
  ],
)
def test_a_bad_config_is_refused_by_name(changes, cause):
  with pytest.raises(FnxError, match=cause):
    Config.from_dict(edited(**changes))
