"""Checkpoints and answers that other projects made. Skipped where the packs are absent."""

import collections
import dataclasses
import functools
import json
import re

import jax
import numpy as np
import pytest

import fnx
from fnx.config import Config
from fnx.model import FlashNext, commit, forward, forward_draft, initial_draft_state, initial_state
from fnx.ple import HostGather, ngram_hashes
from fnx.reference import ReferenceDecoder
from fnx.weights import PRESETS, read
from fnx.weights.tree import param_shapes, published_name
from tests.support import SHARED, needs_shared

pytestmark = needs_shared


@functools.cache
def pack():
  return read(SHARED / "packs/bf16", dtype="float32"), dict(
    np.load(SHARED / "packs/bf16/expected.npz")
  )


def published(name):
  return json.loads((SHARED / "flash-next" / name).read_text())


def assert_close(actual, expected):
  np.testing.assert_allclose(np.reshape(actual, expected.shape), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("key", ["logits", "logits_yarn"])
def test_logits_and_streams(key):
  weights, expected = pack()
  source = json.loads(weights.files["config.json"])
  if key == "logits_yarn":
    yarn = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 262144}
    source["text_config"]["rope_parameters"].update(yarn)
  model, gather = FlashNext(Config.from_dict(source)), HostGather(weights.table)
  run = jax.jit(
    lambda params, tokens: forward(model, params, initial_state(model, 1, 150), tokens, gather)
  )
  logits, trail = run(weights.params, expected["tokens"][None])
  assert_close(logits, expected[key])
  assert_close(
    ReferenceDecoder(model.config, weights.tensors()).score(expected["tokens"]), expected[key]
  )
  if key == "logits":
    assert_close(np.stack(trail.streams), expected["streams"])


@pytest.mark.parametrize("norm", ["joint", "stream"])
def test_both_draft_depths(norm):
  weights, expected = pack()
  model = FlashNext(dataclasses.replace(weights.config, mtp_hidden_norm=norm))
  streams, tokens = expected["streams"][-1, :64].reshape(64, 4, -1), expected["tokens"]

  @jax.jit
  def run(params):
    """Batch row i keeps the head's rows up to i, and then takes one more step."""
    state = initial_draft_state(model, 64, 65)
    inputs = np.tile(streams, (64, 1, 1, 1)), np.tile(tokens[1:65], (64, 1))
    first, trail = forward_draft(model, params, state, *inputs)
    state, own = commit(state, trail, np.arange(1, 65)), trail.streams[-1][0, :, None]
    return first[0], forward_draft(model, params, state, own, tokens[2:66, None])[0]

  first, second = run(weights.params)
  assert_close(first, expected[f"draft1_{norm}"])
  assert_close(second, expected[f"draft2_{norm}"])
  reference = ReferenceDecoder(model.config, weights.tensors())
  for i in range(64):
    logits, own = reference.draft_step(streams[i].astype(np.float64), tokens[i + 1])
    assert_close(logits, expected[f"draft1_{norm}"][i])
  assert_close(reference.draft_step(own, tokens[65])[0], expected[f"draft2_{norm}"][63])


def test_row_ids_and_greedy_continuation():
  weights, expected = pack()
  started = np.concatenate([[weights.config.eos_token_id] * 2, expected["tokens"]])
  np.testing.assert_array_equal(weights.table.hashes[0].row_ids(started), expected["ngram_rows"][0])
  result = fnx.Engine(weights).generate(expected["tokens"], max_tokens=48, depth=0)
  assert result.tokens == expected["greedy"].tolist()


def test_the_hash_at_the_published_size():
  (hash_,), expected = (
    ngram_hashes(Config.from_dict(published("config.json"))),
    published("ple_hash.json"),
  )
  assert hash_.multipliers.tolist() == expected["layer_multipliers"]
  assert hash_.sizes.tolist() == expected["ngram_heads_vocab_sizes"]
  assert hash_.offsets.tolist() == expected["ngram_heads_offsets"]
  assert hash_.table_shape == (expected["padded_rows"], 160)


def test_the_benchmark_shape_is_the_published_config_cut_down():
  full = Config.from_dict(published("config.json"))
  cut = ("vocab_size", "eos_token_id", "num_experts", "ngram_vocab_size_base", "split_ngram_parts")
  changes = {name: getattr(PRESETS["slice"], name) for name in cut}
  assert dataclasses.replace(full, layer_types=full.layer_types[:4], **changes) == PRESETS["slice"]


def test_the_published_tensors_are_the_parameters_of_the_full_model():
  shapes = param_shapes(Config.from_dict(published("config.json")))
  ours = collections.Counter(
    (re.sub(r"model\.layers\.\d+", "model.layers.N", published_name(path)), shape)
    for path, shape in shapes.items()
  )
  theirs = collections.Counter()
  for entry in published("manifests/bf16.json")["patterns"]:
    if "visual" not in entry["pattern"] and "ple_embedding" not in entry["pattern"]:
      name = re.sub(r"model\.layers\.[^.]+", "model.layers.N", entry["pattern"])
      theirs[name, tuple(entry["shape"])] += entry["count"]
  assert ours == theirs


@pytest.mark.parametrize("name", ["mlx4", "mtplx", "gguf/bf16.gguf", "gguf/q4_0.gguf"])
def test_other_tools_packs_give_their_logits(name):
  """Past position 34, the other tools break ties at a score of zero their own way."""
  weights = read(SHARED / "packs" / name, dtype="float32")
  expected = np.load(SHARED / "packs" / name.split("/")[0] / "expected.npz")
  reference, logits, streams = ReferenceDecoder(weights.config, weights.tensors()), [], []
  for token in expected["tokens"]:
    logits.append(reference.step(token))
    streams.append(reference.streams[-1])
  if "q4_0" in name:  # llama.cpp also rounds activations
    assert np.median(np.abs(np.array(logits) - expected["logits_q4_0"])) < 0.02
    return
  is_close = np.abs(np.array(logits) - expected["logits"]).max(1) < 1e-4
  assert is_close[:35].all() and (~is_close).sum() <= 4
  assert weights.config.mtp_num_hidden_layers == ("gguf" not in name)
  if name == "mtplx":
    drafts = [reference.draft_step(streams[i], expected["tokens"][i + 1])[0] for i in range(35)]
    assert_close(drafts, expected["draft1_joint"][:35])
    assert_close(
      fnx.Engine(weights).score(expected["tokens"])[is_close], expected["logits"][is_close]
    )


def test_the_head_beside_the_mlx_pack_is_the_published_one_quantised():
  ours, source = read(SHARED / "packs/mlx4", dtype="float32").tensors(), pack()[0].tensors()
  for name in (name for name in source if name.startswith("mtp.")):
    assert np.abs(np.asarray(ours[name]) - source[name]).max() <= np.ptp(source[name]) / 14, name
