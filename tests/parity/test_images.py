"""Prompts with images, in fnx and in transformers, both running now."""

import numpy as np
import pytest
from PIL import Image

import fnx
from examples import trace_transformers
from fnx.diagnostics import compare_traces, record_trace
from fnx.images.processor import Processor
from fnx.model import Patches
from fnx.weights import Checkpoint, VisionConfig, convert
from tests.parity import peer, peer_images
from tests.pictures import noise
from tests.support import FIXTURES, SHARED, needs_shared

FIXTURE = FIXTURES / "transformers_images"
TOWER = peer_images.TOWER
PUBLISHED_HEADS = "the published patches and heads, and the default sections"
SHAPES = {
  "the fixture's": {},
  PUBLISHED_HEADS: {
    "tower": TOWER | {"patch_size": 16, "hidden_size": 144, "num_position_embeddings": 2304},
    "processor": {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}},
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "rope_type": "default"},
    "head_dim": 256,
    "indexer_head_dim": 64,
    "indexer_compress_ratio": 4,
    "indexer_budget": 32,
  },
  "merges of three, one frame, one position, and YaRN": {
    "tower": TOWER
    | {
      "spatial_merge_size": 3,
      "temporal_patch_size": 1,
      "num_position_embeddings": 1,
      "hidden_act": "silu",
    },
    "processor": {"resample": 2, "do_normalize": False},
    "rope_parameters": peer_images.ROPE
    | {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 190},
    "max_position_embeddings": 570,
  },
  "no merging, and blocks of one key": {
    "tower": TOWER | {"spatial_merge_size": 1, "patch_size": 7, "num_heads": 1, "depth": 1},
    "indexer_compress_ratio": 1,
    "ple_layer_ids": [],
  },
}


def assert_agrees(folder, prompt, pictures, engine=None):
  engine = engine or fnx.load(folder, dtype="float32")
  tokens, logits, greedy = peer_images.answers(folder, prompt, pictures)
  np.testing.assert_array_equal(engine.encode(prompt, images=pictures), tokens)
  np.testing.assert_allclose(engine.score(prompt, images=pictures), logits, rtol=0, atol=1e-4)
  reply = engine.generate(prompt, len(greedy), images=pictures, temperature=0.0, stop_tokens=[])
  assert reply.tokens == greedy.tolist()


def test_the_recording_is_what_transformers_computes():
  recorded = np.load(FIXTURE / "expected.npz")
  pictures = [recorded["picture1"], recorded["picture2"]]
  _, logits, greedy = peer_images.answers(FIXTURE, recorded["prompt2"], pictures)
  np.testing.assert_allclose(logits, recorded["logits2"], atol=1e-5)
  np.testing.assert_array_equal(greedy, recorded["greedy2"])


@pytest.mark.parametrize("shape", SHAPES)
def test_one_and_two_images_give_its_logits_and_its_continuation(shape, tmp_path):
  peer_images.write_random_checkpoint(tmp_path, **SHAPES[shape])
  engine = fnx.load(tmp_path, dtype="float32")
  for pictures in ([noise(23, 301)], [noise(95, 41), noise(9, 13)]):
    assert_agrees(tmp_path, peer_images.prompt(len(pictures)), pictures, engine)


def test_patches_have_the_bits_of_its_processor_at_any_size():
  settings = {"size": {"shortest_edge": 4096, "longest_edge": 90_000}, "patch_size": 16}
  theirs = peer_images.Qwen2VLImageProcessorPil(**settings)
  ours = Processor({"preprocessor_config.json": theirs.to_json_string().encode()}, VisionConfig())
  sizes = np.random.default_rng(0).integers(3, 600, size=(60, 2)).tolist()
  for size in (*sizes, (1, 1), (1, 200), (48, 80), (16, 2000), (300, 300), (4000, 21)):
    picture = noise(*size)
    patches = Patches.of(VisionConfig(), ours.normalised(ours.resized(picture)))
    expected = theirs(images=[Image.fromarray(picture)], return_tensors="np")["pixel_values"]
    np.testing.assert_array_equal(patches.values, expected, strict=True)


@needs_shared
def test_transformers_reads_the_tower_of_a_converted_mlx_pack(tmp_path):
  convert(Checkpoint(SHARED / "packs/mlx4"), tmp_path)
  tower = peer.load(tmp_path).model.visual.state_dict()
  for name, expected in peer.load(SHARED / "packs/bf16").model.visual.state_dict().items():
    np.testing.assert_array_equal(tower[name], expected, err_msg=name)


def test_the_example_trace_agrees_with_fnx_in_every_module_of_the_tower():
  prompt, pictures = peer_images.prompt(2), [noise(37, 71), noise(29, 17)]
  ours = record_trace(fnx.load(FIXTURE, dtype="float32"), prompt, images=pictures)
  theirs = trace_transformers.trace(FIXTURE, prompt, list(map(Image.fromarray, pictures)))
  comparison = compare_traces(ours, theirs)
  assert comparison.first is None
  assert {name for name in ours if name.startswith("model.visual.")} <= set(comparison.compared)


def test_bfloat16_moves_the_towers_vectors_no_more_than_in_transformers(tmp_path):
  peer_images.write_random_checkpoint(tmp_path, **SHAPES[PUBLISHED_HEADS])
  picture = noise(301, 350)
  ours = record_trace(fnx.load(tmp_path, dtype="bfloat16"), peer_images.prompt(1), images=[picture])
  exact, rounded = (peer_images.vectors(tmp_path, picture, x) for x in ("float32", "bfloat16"))
  assert np.abs(ours["model.visual.merger"] - exact).mean() <= np.abs(rounded - exact).mean()
