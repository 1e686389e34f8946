"""fnx against transformers, both running now. `make parity` installs what this needs."""

from pathlib import Path

import numpy as np
import pytest

import fnx
from examples import trace_transformers
from fnx.diagnostics import compare_traces, record_trace
from fnx.reference import ReferenceDecoder
from fnx.weights import random_weights, save
from tests.parity import peer

FIXTURE = Path(__file__).parents[1] / "fixtures/transformers"
YARN = {
  **peer.TEXT_CONFIG["rope_parameters"],
  "rope_type": "yarn",
  "factor": 3.0,
  "original_max_position_embeddings": 190,
}
SHAPES = {
  "two PLE layers": {},
  "no PLE, YaRN, tied, SiLU gate, raw routing": {
    "ple_layer_ids": [],
    "rope_parameters": YARN,
    "max_position_embeddings": 570,
    "tie_word_embeddings": True,
    "output_gate_type": None,
    "norm_topk_prob": False,
  },
  "the smallest counts": {
    "ngram_size": 2,
    "heads_per_ngram": 1,
    "hc_count": 2,
    "hc_lowrank": 1,
    "linear_num_key_heads": 1,
    "num_key_value_heads": 6,
    "indexer_n_heads": 1,
    "indexer_compress_ratio": 1,
    "num_experts_per_tok": 1,
    "split_ngram_parts": 1,
  },
}


def test_the_recorded_fixture_is_what_transformers_computes():
  recorded = np.load(FIXTURE / "expected.npz")
  np.testing.assert_allclose(
    peer.logits(FIXTURE, recorded["tokens"]), recorded["logits"], atol=1e-5
  )


@pytest.mark.parametrize("shape", SHAPES)
def test_a_checkpoint_that_transformers_wrote_gives_its_logits(shape, tmp_path):
  peer.write_random_checkpoint(tmp_path, **SHAPES[shape])
  tokens, engine = peer.example_tokens(150), fnx.load(tmp_path, dtype="float32")
  expected, ours = peer.logits(tmp_path, tokens), engine.score(tokens)
  reference = ReferenceDecoder(engine.config, engine.weights.tensors()).score(tokens)
  np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)
  np.testing.assert_allclose(reference, expected, rtol=0, atol=1e-4)
  np.testing.assert_array_equal(engine.score(tokens, chunk=1), ours)


def test_rope_at_the_published_width_stays_within_the_bound_past_4k_tokens(tmp_path):
  """Every expert and block is chosen here, so no near-tie can part the two."""
  rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
  wide = {
    "head_dim": 256,
    "indexer_head_dim": 64,
    "rope_parameters": rope,
    "num_experts_per_tok": 7,
  }
  peer.write_random_checkpoint(tmp_path, **wide, indexer_budget=4200)
  tokens = peer.example_tokens(4100)
  ours = fnx.load(tmp_path, dtype="float32").score(tokens)
  np.testing.assert_allclose(ours, peer.logits(tmp_path, tokens), rtol=0, atol=1e-4)


@pytest.mark.parametrize("source", ["bundled", "fixture", "random"])
def test_transformers_loads_what_fnx_saves(source, tmp_path):
  engine = fnx.load(None if source == "bundled" else FIXTURE, dtype="float32")
  if source == "random":
    engine = fnx.Engine(random_weights(engine.config, dtype="float32"))
  save(engine.weights, tmp_path)
  tokens = peer.example_tokens(90)
  np.testing.assert_allclose(engine.score(tokens), peer.logits(tmp_path, tokens), rtol=0, atol=1e-4)


def test_bfloat16_strays_from_float32_no_further_than_in_transformers(tmp_path):
  engine = fnx.load(dtype="bfloat16")
  engine.save(tmp_path)
  tokens = engine.encode(Path(peer.__file__).read_text())[:400]
  truth = peer.logits(tmp_path, tokens)
  theirs = np.abs(peer.logits(tmp_path, tokens, "bfloat16") - truth).mean()
  assert np.abs(engine.score(tokens) - truth).mean() <= theirs


def test_the_example_trace_of_transformers_agrees_with_fnx_in_every_module():
  tokens = peer.example_tokens(60)
  ours = record_trace(fnx.load(FIXTURE, dtype="float32"), tokens, chunk=16)
  comparison = compare_traces(ours, trace_transformers.trace(FIXTURE, tokens))
  assert comparison.first is None
  assert {name.split(".")[-1] for name in set(ours) - set(comparison.compared)} == {
    "tokens",
    "conv1d",
    "scores",
  }
