"""Quantised safetensors layouts, norms, conversion, and folders as people have them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import fnx
from fnx import FnxError
from fnx.cli import main
from fnx.ops import Quantised
from fnx.storage import tensor_files
from fnx.weights import Checkpoint, convert, random_weights, read, save
from fnx.weights.tree import nbytes
from tests.quantised_packs import CONFIG, assert_values, mlx_name, write_pack
from tests.support import FIXTURES, TINY, tiny_weights
from tests.tables import BF16

every_layout = pytest.mark.parametrize("layout", ["fp8", "nvfp4", "mlx"])
LAYER = "model.language_model.layers.0."


def tensors_in(folder):
  stored = tensor_files.merged(tensor_files.open_folder(folder))
  return {name: np.asarray(tensor) for name, tensor in stored.items()}


def rewrite(folder, tensors):
  save_file(tensors, folder / "new")
  (folder / "new").replace(folder / "model.safetensors")
  return folder


def is_offset_norm(name):
  return "norm" in name and "linear_attn" not in name


@every_layout
def test_a_pack_loads_without_loss_stays_quantised_and_survives_orbax(layout, tmp_path):
  expected = write_pack(tmp_path / "a pack", layout)
  checkpoint = Checkpoint(tmp_path / "a pack", dtype="float32")
  weights = checkpoint.load()
  assert_values(weights, expected)
  experts = weights.params["mtp"]["layers_0"]["mlp"]["experts"]["gate_up_proj"]
  assert isinstance(experts, Quantised) and nbytes(experts) < 1.4 * np.prod(experts.shape)
  assert nbytes(checkpoint.shapes()) == nbytes(weights.params)
  convert(checkpoint, tmp_path / "converted", layout="orbax")
  save(weights, tmp_path / "saved", layout="orbax")
  for folder in ("converted", "saved"):
    again = read(tmp_path / folder, dtype="float32")
    assert_values(again, expected)
    assert nbytes(again.params) == nbytes(weights.params)


@every_layout
def test_the_published_layout_holds_the_values_in_bfloat16(layout, tmp_path):
  expected = write_pack(tmp_path / "pack", layout)
  main(["convert", f"--model={tmp_path}/pack", f"--out={tmp_path}/out"])
  stored = tensors_in(tmp_path / "out")
  assert stored.keys() == expected.keys()
  for name, values in expected.items():
    np.testing.assert_array_equal(
      stored[name], values.astype(BF16) if values.dtype == "f4" else values, strict=True
    )
  assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


@pytest.mark.parametrize("bits", [4, 8])
def test_converting_with_bits_gives_the_same_codes_in_both_layouts(bits, tmp_path):
  save(source := random_weights(CONFIG), tmp_path / "source")
  for layout in ("safetensors", "orbax"):
    convert(Checkpoint(tmp_path / "source"), tmp_path / layout, layout=layout, bits=bits)
  weights = read(tmp_path / "safetensors")
  values = {name: np.asarray(tensor) for name, tensor in weights.tensors().items()}
  assert_values(read(tmp_path / "orbax"), values)
  assert (
    weights.params["lm_head"]["weight"].format.bits == weights.table.stored[0].codec.bits == bits
  )
  for name, tensor in source.tensors().items():
    tensor = tensor.astype(float)
    assert np.abs(values[name] - tensor).max() <= np.ptp(tensor) * (0.5 / (2**bits - 1) + 2**-8)


def test_the_second_orbax_format_still_opens():
  ours, source = (read(FIXTURES / name).tensors() for name in ("orbax_v2", "orbax_v2_values"))
  assert any(isinstance(tensor, Quantised) for tensor in ours.values())
  for name, values in source.items():
    np.testing.assert_array_equal(np.asarray(ours[name]).astype(values.dtype), values, name)


@pytest.mark.parametrize("draft", ["raw", "folded", "mixed"])
@pytest.mark.parametrize("trunk", ["raw", "folded"])
def test_the_norms_of_trunk_and_head_are_judged_apart(trunk, draft, tmp_path):
  expected, tensors = write_pack(tmp_path, "mlx"), tensors_in(tmp_path)
  for name in filter(is_offset_norm, expected):
    in_head = draft == "folded" or (draft == "mixed" and "pre_fc" not in name)
    expected[name] = np.round(expected[name] * 64) / 64  # so that adding 1 is exact
    expected[name] += 2.75 * ("hyper_connection_mixer" in name)
    folded = in_head if name.startswith("mtp.") else trunk == "folded"
    tensors[mlx_name(name)] = (expected[name] + folded).astype(BF16)
  checkpoint = Checkpoint(rewrite(tmp_path, tensors), dtype="float32")
  assert checkpoint.norms == (trunk, draft)
  loaded = checkpoint.load().tensors()
  for name in filter(is_offset_norm, expected):
    np.testing.assert_allclose(loaded[name], expected[name], atol=2**-6)


def test_trunk_norms_in_doubt_are_refused_with_the_flag_that_settles_it(tmp_path):
  write_pack(tmp_path, "mlx")
  tensors = tensors_in(tmp_path)
  for name in (name for name in tensors if is_offset_norm(name) and name.startswith("language")):
    tensors[name] += BF16(0.6)
  with pytest.raises(FnxError, match="give --norms=raw"):
    read(rewrite(tmp_path, tensors))
  save(read(tmp_path, norms="raw"), tmp_path / "saved")
  assert Checkpoint(tmp_path / "saved").norms == ("raw", "raw")


def test_a_head_in_a_sibling_folder_is_found_and_another_can_be_named(tmp_path):
  expected, tensors = write_pack(tmp_path / "pack", "mlx"), tensors_in(tmp_path / "pack")
  head = {name[4:]: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
  assert read(rewrite(tmp_path / "pack", tensors)).config.mtp_num_hidden_layers == 0
  (tmp_path / "elsewhere").mkdir()
  assert_values(read(tmp_path / "pack", draft_head=rewrite(tmp_path / "elsewhere", head)), expected)
  (tmp_path / "elsewhere").rename(tmp_path / "pack-mtp")
  assert_values(read(tmp_path / "pack"), expected)


def test_transposed_experts_appended_injects_and_a_table_per_head(tmp_path):
  source = tiny_weights("bfloat16")
  tensors, table = source.tensors(), LAYER + "ple.ple_embedding.ngram_embedding."
  for name in list(tensors):
    if "experts." in name:
      tensors[name] = tensors[name].swapaxes(1, 2).copy() if "down" in name else tensors[name]
    elif "block_inject" in name:
      down = name.replace("block_inject_weight", "input_mix_weight_down")
      tensors[down] = np.concatenate([tensors[down], tensors.pop(name)])
    elif "ple_embedding" in name:
      del tensors[name]
  hash_, rows = source.table.hashes[0], source.table.shards[0][0]
  for head, (start, size) in enumerate(zip(hash_.offsets, hash_.sizes, strict=True)):
    tensors[f"{table}{head}.weight"] = rows[start : start + size]
  (tmp_path / "config.json").write_text(json.dumps(TINY.to_dict()))
  save(read(rewrite(tmp_path, tensors)), tmp_path / "saved")
  weights, tokens = read(tmp_path / "saved"), np.arange(60)
  np.testing.assert_array_equal(weights.table.gather(tokens), source.table.gather(tokens))
  assert all(
    np.array_equal(x, source.tensors()[name])
    for name, x in weights.tensors().items()
    if "shard" not in name
  )


@pytest.mark.parametrize(
  ("layout", "suffix", "change", "cause"),
  [
    ("fp8", "1.up_proj.weight_scale_inv", None, "weight_scale_inv is missing"),
    ("fp8", "1.up_proj.weight_scale_inv", lambda x: x.repeat(7, 1), "14 scales along"),
    ("nvfp4", "1.up_proj.weight_scale_2", None, "no weight_scale_2"),
    ("nvfp4", "1.up_proj.weight_scale", lambda x: x[:, 1:].copy(), "weight_scale has shape"),
    ("mlx", "lm_head.biases", None, "lm_head.biases is missing"),
    ("mlx", "lm_head.weight", lambda x: x[:, 1:].copy(), "no affine code"),
    ("mlx", "lm_head.weight", lambda x: x.view(np.int32), "lm_head.weight has shape"),
  ],
)
def test_a_bad_quantised_tensor_is_refused_by_name(layout, suffix, change, cause, tmp_path):
  write_pack(tmp_path, layout)
  tensors = tensors_in(tmp_path)
  name = next(name for name in tensors if name.endswith(suffix))
  original = tensors.pop(name)
  with pytest.raises(FnxError, match=cause):
    Checkpoint(rewrite(tmp_path, tensors | ({name: change(original)} if change else {})))


def test_the_hub_caches_links_are_followed_from_a_snapshot_or_its_root(tmp_path):
  save(tiny_weights(), tmp_path / "blobs")
  (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
  for i, path in enumerate(sorted((tmp_path / "blobs").iterdir())):
    (snapshot / path.name).symlink_to(f"../../blobs/{i}")
    path.rename(path.with_name(str(i)))
  (tmp_path / "refs").mkdir()
  (tmp_path / "refs/main").write_text("abc")
  for folder in (snapshot, tmp_path):
    assert_values(read(folder), tiny_weights().tensors())
  next(snapshot.glob("*.safetensors")).resolve().unlink()
  with pytest.raises(FnxError, match="is its download finished"):
    read(snapshot)


@pytest.mark.parametrize(
  ("files", "cause"),
  [
    ({"tokenizer.json": b"version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointer"),
    ({"pytorch_model.bin": b"\x80"}, "unpickles nothing"),
    ({"model-00001-of-00002.safetensors": b""}, r"00002-of-00002.* is its download finished"),
    ({"model.safetensors": (2**60).to_bytes(8, "little")}, "claims a header"),
    (
      {
        "config.json": json.dumps({"model_type": "qwen4_exp", "num_hidden_layers": 10**12}).encode()
      },
      "to 1024",
    ),
  ],
)
def test_a_folder_that_is_not_whole_says_why(files, cause, tmp_path):
  shutil.copy(FIXTURES / "transformers/config.json", tmp_path)
  for name, content in files.items():
    (tmp_path / name).write_bytes(content)
  with pytest.raises(FnxError, match=cause):
    fnx.load(tmp_path)


def test_inspect_says_what_a_pack_is(tmp_path, capsys):
  write_pack(tmp_path, "nvfp4")
  main(["inspect", f"--model={tmp_path}", "--json"])
  facts = json.loads(capsys.readouterr().out)
  assert (facts["layout"], facts["norms"]) == ("NVFP4", {"trunk": "raw", "draft_head": "raw"})
  assert facts["in_memory"][0]["format"] == "4-bit fp4, groups of 16"
  assert facts["memory_bytes"] == nbytes(read(tmp_path).params)
  main(["inspect", f"--model={tmp_path}"])
  assert "float8_e4m3fn" in capsys.readouterr().out
