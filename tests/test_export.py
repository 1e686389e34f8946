"""Writing GGUF, one's own codes, and fewer experts."""

import dataclasses
import json

import gguf
import jax
import numpy as np
import pytest
from flax import traverse_util

import fnx
from fnx import ops
from fnx.cli import main
from fnx.engine import Validator
from fnx.ops import Quantised
from fnx.storage import gguf_files
from fnx.weights import Adapter, Checkpoint, convert, random_weights, read, save, write_gguf
from tests import gguf_packs
from tests.chats import chat_engine
from tests.pictures import noise
from tests.support import SHARED, assert_same_bits, needs_shared, tiny, tiny_weights
from tests.test_tower import TOWER, assert_same_tower

WIDE = tiny(hidden_size=64, moe_intermediate_size=32, split_ngram_parts=128)


def stored(path):
  tensors = gguf_files.open_file(path).tensors
  return {name: (x.kind, x.shape, np.asarray(x.rows).tobytes()) for name, x in tensors.items()}


def values(weights):
  return {name: np.asarray(x) for name, x in weights.tensors().items() if "ple_emb" not in name}


def assert_same_values(found, expected):
  assert found.keys() == expected.keys()
  for name in expected:
    assert_same_bits(found[name], expected[name], name)


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
  path = tmp_path_factory.mktemp("blocks") / "m.gguf"
  gguf_packs.write(path)
  return path


@pytest.mark.parametrize("way", ["converted", "resident", "mapped"])
def test_blocks_are_copied_as_they_are(blocks, tmp_path, way):
  out = tmp_path / "copy.gguf"
  if way == "converted":
    convert(Checkpoint(blocks), out, layout="gguf")
  else:
    write_gguf(read(blocks, weights=way), out)
  for prefix in ("", "mtp-"):
    ours, theirs = (stored(x.with_name(prefix + x.name)) for x in (out, blocks))
    assert ours.keys() == theirs.keys()
    coded = {name: x for name, x in theirs.items() if x[0] not in ("F32", "F16", "BF16")}
    assert len(coded) > 10 and [name for name in coded if ours[name] != coded[name]] == []
  assert_same_values(values(read(out)), values(read(blocks)))


@needs_shared
def test_a_file_of_llama_cpps_keeps_its_size_and_its_bits(tmp_path):
  source = SHARED / "packs/gguf/q4_0.gguf"
  main(["convert", f"--model={source}", "--layout=gguf", f"--out={tmp_path}/out"])
  assert (tmp_path / "out/model.gguf").stat().st_size < 1.003 * source.stat().st_size
  ours, theirs = (read(x, dtype="float32") for x in (tmp_path / "out", source))
  assert_same_values(values(ours), values(theirs))


def test_the_bundled_model_comes_back_with_its_head_tokenizer_and_template(tmp_path):
  convert(Checkpoint(), tmp_path, layout="gguf")
  assert sorted(path.name for path in tmp_path.iterdir()) == ["model.gguf", "mtp-model.gguf"]
  ours, theirs = read(tmp_path), read()
  assert_same_values(values(ours), values(theirs))
  ours, theirs = Validator(ours), Validator(theirs)
  assert ours.defaults == theirs.defaults
  for prompt in ("def größe(x):\n\treturn  1024<|endoftext|>", [{"role": "user", "content": "Hi"}]):
    assert ours.encode(prompt).tokens.tolist() == theirs.encode(prompt).tokens.tolist()


def test_the_tower_and_the_sampling_settings_come_back(tmp_path):
  tower = dataclasses.replace(TOWER, out_hidden_size=WIDE.hidden_size)
  weights = random_weights(dataclasses.replace(WIDE, max_position_embeddings=9999), vision=tower)
  settings = {"do_sample": True, "top_k": 20, "presence_penalty": 1.5, "eos_token_id": [9, 5, 3, 4]}
  files = {**weights.files, "generation_config.json": json.dumps(settings).encode()}
  weights = dataclasses.replace(weights, files=files)
  save(weights, tmp_path, layout="gguf")
  assert_same_tower(Checkpoint(tmp_path), weights)
  ours, theirs = Validator(Checkpoint(tmp_path)), Validator(weights)
  assert ours.defaults.sampling == theirs.defaults.sampling
  assert sorted(ours.defaults.stop_tokens) == [3, 4, 5, 9]
  ours, theirs = (each.encode([65], images=[noise(300, 260)]) for each in (ours, theirs))
  assert ours.image_keys == theirs.image_keys


def test_types_are_chosen_by_tensor(tmp_path, caplog):
  weights = random_weights(WIDE)
  save(weights, tmp_path / "source")
  types = "--types=blk.0.ffn_down_exps=q5_1,ffn_*_exps=Q4_0,Q8_0"
  main(
    ["convert", f"--model={tmp_path}/source", "--layout=gguf", types, f"--out={tmp_path}/m.gguf"]
  )
  found = stored(tmp_path / "m.gguf") | stored(tmp_path / "mtp-m.gguf")
  expected = {
    "blk.0.ffn_down_exps": "Q5_1",
    "blk.1.ffn_down_exps": "Q4_0",
    "blk.2.ffn_up_exps": "Q4_0",
    "token_embd": "Q8_0",
    "blk.0.ffn_gate_inp": "F32",
    "blk.0.hc_ffn_up": "BF16",
  }
  assert {name: found[f"{name}.weight"][0] for name in expected} == expected
  assert "their rows are not whole blocks" in caplog.text
  up = np.asarray(weights.params["layers_1"]["mlp"]["experts"]["gate_up_proj"], "f4")[:, 32:]
  assert (
    found["blk.1.ffn_up_exps.weight"][2]
    == gguf.quantize(up, gguf.GGMLQuantizationType.Q4_0).tobytes()
  )


def test_an_adapter_changes_only_its_own_tensors(blocks, tmp_path):
  adapter = Adapter.new(Checkpoint(blocks).config, ["o_proj"])
  jax.tree.map(lambda x: x + 0.01, adapter).save(tmp_path / "adapter")
  convert(Checkpoint(blocks), tmp_path / "plain.gguf", layout="gguf")
  convert(Checkpoint(blocks, adapter=tmp_path / "adapter"), tmp_path / "tuned.gguf", layout="gguf")
  plain, tuned = (stored(tmp_path / f"{name}.gguf") for name in ("plain", "tuned"))
  assert {x: tuned[x][0] for x in plain if plain[x] != tuned[x]} == {
    "blk.1.attn_output.weight": "BF16"
  }


def test_what_gguf_cannot_hold_is_refused_and_leaves_no_file(tmp_path):
  weights = random_weights(WIDE)
  head = jax.tree.map(lambda x: 1e9 * x, weights.params["mtp"])
  huge = dataclasses.replace(weights, params=weights.params | {"mtp": head})
  biased = {"generation_config.json": b'{"logit_bias": {"3": 1}}'}
  (tmp_path / "mtp-taken.gguf").touch()
  for source, name, types, cause in (
    (weights, "m.gguf", {"*": "Q4_K"}, "a GGUF type to write must be"),
    (weights, "m.gguf", {"ffn_exps": "Q4_0"}, "ffn_exps=Q4_0 applies to no tensor"),
    (huge, "m.gguf", {"blk.2.*": "F16"}, "too large for F16"),
    (weights, "taken.gguf", {}, "mtp-taken.gguf exists already"),
    (chat_engine().weights, "m.gguf", {}, "byte-level BPE"),
    (dataclasses.replace(weights, files=biased), "m.gguf", {}, "logit_bias"),
    (random_weights(tiny(norm_topk_prob=False)), "m.gguf", {}, "norm_topk_prob"),
  ):
    with pytest.raises(fnx.FnxError, match=cause):
      write_gguf(source, tmp_path / name, types=types)
  assert [path.name for path in tmp_path.iterdir()] == ["mtp-taken.gguf"]
  for options in ({"layout": "gguf", "bits": 4}, {"types": {"*": "Q8_0"}}):
    with pytest.raises(fnx.FnxError, match="types are for the gguf layout"):
      convert(Checkpoint(), tmp_path / "out", **options)


@pytest.mark.parametrize(
  ("bits", "has_biases", "group", "kind"),
  [(4, False, 32, "Q4_0"), (8, False, 64, "Q8_0"), (4, True, 64, "Q4_1"), (3, False, 8, "F32")],
)
def test_ones_own_codes_run_and_are_saved_as_they_are(tmp_path, bits, has_biases, group, kind):
  generator = np.random.default_rng(bits)
  codes = generator.integers(2**bits, size=(67, 64)) - (0 if has_biases else 2 ** (bits - 1))
  scales, biases = generator.normal(0, 0.1, (2, 67, 64 // group)).astype(np.float16)
  own = Quantised.from_codes(codes, scales, biases if has_biases else None, bits=bits)
  expected = codes.astype("f4") * scales.repeat(group, 1) + has_biases * biases.repeat(group, 1)
  np.testing.assert_array_equal(np.asarray(own), expected)
  x = generator.normal(size=(1, 2, 64)).astype(np.float32)
  np.testing.assert_allclose(ops.matmul(x, own), x @ expected.T, atol=1e-3)
  engine = fnx.Engine(random_weights(WIDE, dtype="float32"))
  engine.use_params(engine.weights.params | {"lm_head": {"weight": own}})
  for layout in ("gguf", "orbax"):
    engine.save(tmp_path / layout, layout=layout)
    np.testing.assert_array_equal(
      np.asarray(read(tmp_path / layout).tensors()["lm_head.weight"]), expected
    )
  assert stored(tmp_path / "gguf/model.gguf")["output.weight"][0] == kind


@pytest.mark.parametrize(
  ("codes", "scales", "cause"),
  [
    (np.full((2, 8), 8), np.ones((2, 1)), "from -8 to 7"),
    (np.full((2, 8), 0.5), np.ones((2, 1)), "whole numbers"),
    (np.ones((2, 8)), np.ones((2, 3)), "equal groups"),
    (np.ones((2, 8)), np.full((2, 1), np.inf), "finite"),
    (np.ones(8), np.ones(1), "rows of a multiple of 8"),
  ],
)
def test_bad_codes_are_refused(codes, scales, cause):
  with pytest.raises(fnx.FnxError, match=cause):
    Quantised.from_codes(codes, scales, bits=4)


@pytest.mark.parametrize("layout", ["gguf", "orbax", "safetensors"])
def test_pruning_keeps_the_named_experts_and_all_else(blocks, tmp_path, layout):
  kept = [[3, 0, 1], [1, 2, 3]]
  (tmp_path / "kept.json").write_text(json.dumps(kept))
  flags = f"--model={blocks}", f"--experts={tmp_path}/kept.json", "--dtype=float32"
  main(["convert", *flags, f"--layout={layout}", f"--out={tmp_path}/out"])
  pruned, whole = (read(source, dtype="float32") for source in (tmp_path / "out", blocks))
  assert (pruned.config.num_experts, pruned.config.mtp_num_experts) == (3, whole.config.num_experts)
  found = traverse_util.flatten_dict(pruned.params)
  for path, expected in traverse_util.flatten_dict(whole.params).items():
    is_pruned = path[0] != "mtp" and path[-2] in ("gate", "experts")
    rows = kept[int(path[0][-1])] if is_pruned else slice(None)
    assert_same_bits(np.asarray(found[path]), np.asarray(expected)[rows], str(path))


@pytest.mark.parametrize(
  "kept", [[[0, 1]], [[0], [1]], [[0, 0], [1, 2]], [[0, 5], [1, 2]], [[0, 1], [1]]]
)
def test_bad_experts_are_refused(tmp_path, kept):
  save(tiny_weights(), tmp_path / "source")
  with pytest.raises(fnx.FnxError, match="experts must"):
    convert(Checkpoint(tmp_path / "source"), tmp_path / "out", experts=kept)
