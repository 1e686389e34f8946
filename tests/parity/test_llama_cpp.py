"""Files that llama.cpp's own quantiser wrote, against llama.cpp's own decoding of them."""

import dataclasses

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp

import fnx
from experiments.support.runners import llama_api, quantise_with_llama_cpp
from fnx.config import Rope
from fnx.storage import gguf_files
from fnx.weights import Checkpoint, convert, random_weights, write_gguf
from tests.support import assert_same_bits, some_tokens, tiny
from tests.test_low_bits import NEW_TYPES
from tests.test_tower import TOWER

TEMPLATE = "chat_template.jinja"
CONFIG = tiny(
  hidden_size=256,
  hc_count=2,
  hc_lowrank=32,
  linear_key_head_dim=64,
  linear_num_value_heads=4,
  linear_value_head_dim=64,
  num_attention_heads=4,
  head_dim=64,
  indexer_head_dim=32,
  rope_parameters=Rope(rope_theta=5000, partial_rotary_factor=0.25),
  num_experts=4,
  moe_intermediate_size=256,
  shared_expert_intermediate_size=256,
  ple_embed_dim=256,
  heads_per_ngram=4,
  mtp_num_hidden_layers=0,
  split_ngram_parts=128,
)
QUANTISED = r"_exps|(gate|up|down)_shexp|attn_(qkv|gate|q|k|v|output)\.|ssm_out"


def widened_by_llama_cpp(source, target):
  params = llama_api().llama_model_quantize_default_params()
  params.ftype = llama_api().LLAMA_FTYPE_ALL_F32
  params.allow_requantize = True
  assert not llama_api().llama_model_quantize(bytes(source), bytes(target), params)


@pytest.mark.parametrize("name", NEW_TYPES)
def test_values_and_logits_are_those_of_the_same_file_in_f32(name, tmp_path, caplog):
  plain, small, wide = (tmp_path / f"{each}.gguf" for each in ("plain", "small", "wide"))
  write_gguf(random_weights(CONFIG), plain)
  quantise_with_llama_cpp(plain, small, "Q8_0", {QUANTISED: name})
  widened_by_llama_cpp(small, wide)
  assert sum(x.kind == name for x in gguf_files.open_file(small).tensors.values()) == 19
  assert {x.kind for x in gguf_files.open_file(wide).tensors.values()} <= {"F32", "BF16"}
  ours, theirs = (fnx.load(x, dtype="float32", weights="mapped") for x in (small, wide))
  expected = theirs.weights.tensors()
  for tensor, values in ours.weights.tensors().items():
    assert_same_bits(np.asarray(values), np.asarray(expected[tensor]))
  tokens = some_tokens(24)
  np.testing.assert_allclose(ours.score(tokens), theirs.score(tokens), rtol=0, atol=1e-4)
  assert not caplog.text


@pytest.mark.parametrize("types", [{}, {"ffn_*_exps": "Q5_1", "*": "Q8_0"}])
def test_llama_cpp_runs_an_export_with_its_tokenizer_and_template(types, tmp_path):
  convert(Checkpoint(), tmp_path, layout="gguf", types=types)
  ours = fnx.load(tmp_path)
  theirs = llama_cpp.Llama(str(tmp_path / "model.gguf"), logits_all=True, verbose=False)
  text = "def größe(self):\n\t return  1024 # it's<|endoftext|>import os"
  tokens = theirs.tokenize(text.encode(), special=True)
  assert tokens == ours.encode(text).tolist() == fnx.load().encode(text).tolist()
  assert theirs.metadata["tokenizer.chat_template"].encode() == Checkpoint().files[TEMPLATE]
  theirs.eval(tokens)
  assert np.abs(theirs.scores[: len(tokens)] - ours.score(tokens)).mean() < 0.05


def test_llama_cpp_opens_an_exported_tower(tmp_path):
  tower = dataclasses.replace(TOWER, hidden_size=64, patch_size=16, out_hidden_size=128)
  vision = random_weights(Checkpoint().config, vision=tower)
  files = {**Checkpoint().files, **vision.files}
  write_gguf(dataclasses.replace(vision, files=files), tmp_path / "m.gguf")
  model = llama_cpp.Llama(str(tmp_path / "m.gguf"), verbose=False)
  options = mtmd_cpp.mtmd_context_params_default()
  options.use_gpu = options.warmup = False
  opened = mtmd_cpp.mtmd_init_from_file(bytes(tmp_path / "mmproj-m.gguf"), model.model, options)
  assert opened and mtmd_cpp.mtmd_support_vision(opened)
  mtmd_cpp.mtmd_free(opened)
