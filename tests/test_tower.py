"""The vision tower: what it computes, and the layouts that it is read from."""

import dataclasses
import json
import shutil

import gguf
import jax
import numpy as np
import pytest

import fnx
from fnx.diagnostics.references import reference_for
from fnx.engine import Validator, plan
from fnx.model import Patches, VisionTower
from fnx.reference import ReferenceTower
from fnx.weights import Checkpoint, StoredTower, convert, random_weights, read, save, write_gguf
from tests import mmproj
from tests.pictures import PAD, TOWER, noise, seeing_weights
from tests.support import (
  FIXTURES,
  SHARED,
  assert_same_bits,
  needs_shared,
  tiny,
)

RECORDED = FIXTURES / "transformers_images"


def assert_same_tower(actual, expected):
  actual, expected = StoredTower(actual), StoredTower(expected)
  assert actual.config == expected.config
  assert actual.tensors.keys() == expected.tensors.keys()
  for name, tensor in expected.tensors.items():
    assert_same_bits(*(np.asarray(x, np.float32) for x in (actual.tensors[name], tensor)), name)


def test_one_and_two_images_give_the_logits_and_the_continuation_of_transformers():
  recorded = np.load(RECORDED / "expected.npz")
  engine = fnx.load(RECORDED, dtype="float32")
  for count in (1, 2):
    prompt, tokens, logits, greedy = (
      recorded[f"{name}{count}"] for name in ("prompt", "tokens", "logits", "greedy")
    )
    images = [recorded["picture1"], recorded["picture2"]][:count]
    np.testing.assert_array_equal(engine.encode(prompt, images=images), tokens)
    np.testing.assert_allclose(engine.score(prompt, images=images), logits, rtol=0, atol=1e-4)
    encoded = Validator(engine.weights).encode(prompt, images=images)
    reference = reference_for(engine.weights, encoded).score(tokens)
    np.testing.assert_allclose(reference, logits, rtol=0, atol=1e-4)
  reply = engine.generate(prompt, len(greedy), 0, images=images, temperature=0.0, stop_tokens=[])
  assert reply.tokens == greedy.tolist()


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_the_tower_is_the_reference_and_padding_changes_no_bit(backend):
  stored = StoredTower(seeing_weights())
  pixels = noise(44, 28) / 127.5 - 1
  run = jax.jit(VisionTower(TOWER, backend=backend).apply)
  plain, padded = (run({"params": stored.load()}, Patches.of(TOWER, pixels, n)) for n in (0, 70))
  expected = ReferenceTower(TOWER, stored.tensors).embed(pixels)
  np.testing.assert_allclose(plain, expected.reshape(77, -1), rtol=0, atol=1e-5)
  assert_same_bits(padded[:77], plain)


@pytest.mark.parametrize("layout", ["safetensors", "orbax"])
def test_a_save_keeps_the_tower(layout, tmp_path):
  save(seeing_weights(), tmp_path, layout=layout)
  assert_same_tower(Checkpoint(tmp_path), seeing_weights())
  assert Validator(Checkpoint(tmp_path)).marks.image_token_id == PAD


@needs_shared
def test_mlxs_tower_is_read_and_converted_into_the_published_layout(tmp_path):
  published = Checkpoint(SHARED / "packs/bf16")
  assert_same_tower(Checkpoint(SHARED / "packs/mlx4"), published)
  convert(Checkpoint(SHARED / "packs/mlx4"), tmp_path)
  written = Checkpoint(tmp_path).vision
  assert written.keys() == published.vision.keys()
  for name, tensor in published.vision.items():
    assert_same_bits(written[name], tensor, name)


@pytest.mark.parametrize(
  ("change", "cause"),
  [
    ({"depth": 3}, "blocks.2"),
    ({"depth": 1}, "blocks.1.* has no place"),
    ({"num_heads": 4}, "multiple of 4 times"),
    ({"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes"),
    ({"hidden_act": "relu"}, "hidden_act"),
    ({"patch_size": "3"}, "patch_size"),
  ],
)
def test_a_tower_that_misfits_its_config_fails_only_images_and_is_still_saved(
  change, cause, tmp_path
):
  folder = shutil.copytree(RECORDED, tmp_path / "model")
  config = json.loads((folder / "config.json").read_text())
  config["vision_config"] |= change
  (folder / "config.json").write_text(json.dumps(config))
  weights = read(folder)
  with pytest.raises(fnx.FnxError, match=cause):
    Validator(weights).encode([config["image_token_id"]], images=[noise(9, 9)])
  save(weights, tmp_path / "copy")
  assert Checkpoint(tmp_path / "copy").vision.keys() == weights.vision.keys()


def test_a_plan_counts_the_tower_only_for_an_image():
  checkpoint = Checkpoint(RECORDED)
  text, small, large = (plan(checkpoint, 99, image_tokens=count) for count in (0, 16, 64))
  stored = sum(np.asarray(tensor).nbytes for tensor in checkpoint.vision.values())
  assert text.tower == 0 and large.tower - stored == 4 * (small.tower - stored) > 0
  assert large.total == text.total + large.tower


@pytest.fixture(scope="module")
def for_gguf():
  """Its rows are whole blocks of Q8_0."""
  config = tiny(
    mtp_num_hidden_layers=0, split_ngram_parts=128, hidden_size=32, max_position_embeddings=9999
  )
  tower = dataclasses.replace(TOWER, hidden_size=32, intermediate_size=64, out_hidden_size=32)
  return random_weights(config, vision=tower)


@pytest.fixture
def model(for_gguf, tmp_path):
  write_gguf(dataclasses.replace(for_gguf, vision={}), tmp_path / "Flash-BF16.gguf")
  return tmp_path / "Flash-BF16.gguf"


def test_the_most_faithful_mmproj_beside_a_gguf_is_its_tower(for_gguf, model, tmp_path):
  mmproj.write(tmp_path / "mmproj-Q8_0.gguf", for_gguf, "Q8_0")
  mmproj.write(tmp_path / "mmproj-F32.gguf", for_gguf, "F32")
  mmproj.write(tmp_path / "mmproj-BF16.gguf", for_gguf, "BF16", projector="gemma3")
  for source in (model, tmp_path):
    assert_same_tower(Checkpoint(source), for_gguf)
  ours, theirs = (
    Validator(each).encode([65], images=[noise(300, 260)]) for each in (Checkpoint(model), for_gguf)
  )
  assert (ours.tokens.tolist(), ours.image_keys) == (theirs.tokens.tolist(), theirs.image_keys)
  convert(Checkpoint(model), tmp_path / "converted")
  assert_same_tower(Checkpoint(tmp_path / "converted"), for_gguf)


def test_a_named_mmproj_may_be_quantised(for_gguf, model, tmp_path):
  mmproj.write(tmp_path / "eyes.gguf", for_gguf, "Q8_0")
  found = StoredTower(Checkpoint(model, dtype="float32", mmproj=tmp_path / "eyes.gguf")).load()
  exact = np.asarray(for_gguf.vision["model.visual.blocks.1.attn.qkv.weight"], np.float32)
  kind = gguf.GGMLQuantizationType.Q8_0
  expected = gguf.dequantize(gguf.quantize(exact, kind), kind)
  assert_same_bits(found["blocks_1"]["attn"]["qkv"]["weight"], expected)


def test_a_bad_mmproj_is_refused_if_named_and_left_out_if_found(for_gguf, model, tmp_path, caplog):
  path = tmp_path / "mmproj-F16.gguf"
  mmproj.write(path, for_gguf, "F16", projector="gemma3")
  with pytest.raises(fnx.FnxError, match="its projector is 'gemma3'"):
    Checkpoint(model, mmproj=path)
  mmproj.write(path, for_gguf, "F16")
  path.write_bytes(path.read_bytes()[:9000])
  with pytest.raises(fnx.FnxError, match=path.name):
    Checkpoint(model, mmproj=path)
  with pytest.raises(fnx.FnxError, match="no vision tower"):
    Validator(Checkpoint(model)).encode([65], images=[noise(9, 9)])
  assert f"{path} is left out" in caplog.text
