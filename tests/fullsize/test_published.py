"""The published model without its weights: every layout's headers, and its programs for CUDA."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax import traverse_util

from experiments.support import published
from fnx import FnxError
from fnx.model import FlashNext, initial_params
from fnx.speculative import Cursor, Decoder, MtpDrafter, Sampler
from fnx.weights import Checkpoint, StoredTower, VisionConfig
from tests.fullsize import manifests
from tests.support import needs_shared

pytestmark = needs_shared
NAMES = sorted(path.stem for path in manifests.FOLDER.glob("manifests/*.json"))


@functools.cache
def shapes_of_all_48_layers():
  model = FlashNext(manifests.published_config())
  tree = jax.eval_shape(functools.partial(initial_params, model), jax.random.key(0))
  return {path: leaf.shape for path, leaf in traverse_util.flatten_dict(tree).items()}


@pytest.mark.parametrize("name", NAMES)
def test_every_text_tensor_has_its_place_in_the_tree(name, tmp_path):
  manifests.write(name, tmp_path)
  checkpoint, config = Checkpoint(tmp_path), manifests.published_config()
  has_head = any(tensor.startswith("mtp.") for tensor, *_ in manifests.tensors_of(name))
  base = 20_000_003 if "gguf" in name else 20_000_000  # GGUF holds the first prime above it
  expected = dataclasses.replace(
    config, mtp_num_hidden_layers=int(has_head), ngram_vocab_size_base=base
  )
  assert checkpoint.config == expected
  shapes = {path: x.shape for path, x in traverse_util.flatten_dict(checkpoint.shapes()).items()}
  assert shapes == {p: x for p, x in shapes_of_all_48_layers().items() if has_head or p[0] != "mtp"}
  (table,) = checkpoint.found.rows
  assert (len(table), table.codec.width) == (320_001_536, 160)


@pytest.mark.parametrize("name", NAMES)
def test_the_towers_333_tensors_have_their_places(name, tmp_path):
  manifests.write(name, tmp_path)
  checkpoint = Checkpoint(tmp_path)
  if not any("vis" in tensor for tensor, *_ in manifests.tensors_of(name)):
    with pytest.raises(FnxError, match="no vision tower"):
      StoredTower(checkpoint)
    return
  tower = StoredTower(checkpoint)
  expected = {x: tuple(shape) for x, _, shape in manifests.tensors_of("bf16") if "visual" in x}
  assert {x: tensor.shape for x, tensor in tower.tensors.items()} == expected
  assert (len(expected), tower.config) == (333, VisionConfig())


@pytest.mark.parametrize(("name", "layout"), [("mlx_4bit_g64", "mlx"), ("fp8", "fp8")])
def test_the_gpu_plan_has_the_arrays_of_the_published_layout(name, layout, tmp_path):
  manifests.write(name, tmp_path)
  checkpoint = Checkpoint(tmp_path)
  found, planned = (
    [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]
    for tree in (checkpoint.shapes(), published.shapes(checkpoint.config, layout))
  )
  assert found == planned


@pytest.mark.parametrize("program", ["prefill", "decode", "verify"])
def test_the_programs_lower_for_cuda(program, tmp_path):
  manifests.write("mtplx_optimized_speed", tmp_path)
  checkpoint = Checkpoint(tmp_path)
  config, width = checkpoint.config, {"prefill": 512, "decode": 1, "verify": 4}[program]
  model = FlashNext(config, checkpoint.dtype, backend="xla")

  def step(params, context, cursor, rows):
    """A host callback cannot be lowered without a GPU, so the table's rows are passed in."""
    decoder = Decoder(model, lambda *_: (rows, np.ones(1, bool)), MtpDrafter(model))
    if program == "prefill":
      tokens = jax.numpy.tile(cursor.token, (1, width))
      return decoder.prefill(params, context, tokens, cursor.depth)[0]
    return decoder.round(params, context, cursor, width - 1)[0]

  context = jax.eval_shape(lambda: Decoder(model, drafter=MtpDrafter(model)).start(1, 2**18))
  cursor = Cursor.of(Sampler.of(config.vocab_size), 9, 3)
  rows = jax.ShapeDtypeStruct((1, width, 1, config.ple_embed_dim), np.float32)
  traced = jax.jit(step, donate_argnums=1).trace(checkpoint.shapes(), context, cursor, rows)
  lowered = traced.lower(lowering_platforms=("cuda",))
  assert lowered.out_info.logits.shape == (1, 248_320)
  text = lowered.as_text()
  assert "tensor<512x1280x1280xui8>" in text and "custom_call @fnx" not in text
  products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
  assert products and all("HIGHEST" in line for line in products)  # or float32 would be TF32
