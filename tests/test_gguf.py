"""GGUF: blocks against the `gguf` library, and files written with its writer."""

import gguf
import numpy as np
import pytest

from fnx import FnxError
from fnx.text.tokenizer import Tokenizer
from fnx.weights import Checkpoint, random_weights, read, save, write_gguf
from fnx.weights.formats.gguf.layout import _merged, _open_parts
from fnx.weights.formats.gguf.small_files import SmallFiles
from tests.gguf_packs import library_values
from tests.support import SHARED, TINY, needs_shared, tiny

PACK = SHARED / "packs/gguf"


def write(path, metadata, tensors, **splitting):
  writer = gguf.GGUFWriter(path, "qwen4exp", **splitting)
  for key, value in metadata.items():
    if key.startswith("qwen4exp."):
      is_list, wide = isinstance(value, list), "multipliers" in key
      kind = gguf.GGUFValueType.ARRAY if is_list else gguf.GGUFValueType.get_type(value)
      writer.add_key_value(key, value, kind, gguf.GGUFValueType.UINT64 if wide else None)
  for name, (kind, data) in tensors.items():
    writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
  for step in (
    writer.write_header_to_file,
    writer.write_kv_data_to_file,
    writer.write_tensors_to_file,
  ):
    step()
  writer.close()


def parts_of(path):
  opened = _open_parts(path)
  metadata, stored = opened[0].metadata, _merged(opened)
  data = {
    name: np.asarray(x.rows).view(np.uint8).reshape(*x.shape[:-1], -1) for name, x in stored.items()
  }
  return metadata, {name: (stored[name].kind, data[name]) for name in stored}


def values(weights):
  return {name: np.asarray(tensor) for name, tensor in weights.tensors().items()}


@needs_shared
def test_split_files_with_a_head_beside_them(tmp_path, caplog):
  metadata, tensors = parts_of(PACK / "q4_0.gguf")
  metadata["qwen4exp.attention.compress_ratios"] = [0] * 4
  write(tmp_path / "m.gguf", metadata, tensors, split_max_tensors=50, small_first_shard=True)
  head = {name.replace("blk.3.", "blk.4."): x for name, x in tensors.items() if "blk.3." in name}
  head |= {
    f"blk.4.nextn.hc_head_{x}.weight": tensors[f"output_hc_{x}.weight"]
    for x in ("norm", "down", "up")
  }
  joined = np.random.default_rng(0).normal(size=(128, 256)).astype(np.float32)
  for name, array in {"enorm": np.full(128, 1.25), "hnorm": np.ones(512)}.items():
    head[f"blk.4.nextn.{name}.weight"] = "F32", array.astype(np.float32)
  head["blk.4.nextn.eh_proj.weight"] = "Q8_0", gguf.quantize(joined, gguf.GGMLQuantizationType.Q8_0)
  write(tmp_path / "mtp-m.gguf", {}, head)

  ours, whole = values(read(tmp_path)), values(read(PACK / "q4_0.gguf"))
  assert "dense attention" in caplog.text
  for name, expected in whole.items():
    np.testing.assert_array_equal(ours[name], expected, name)
    if ".layers.3." in name:
      np.testing.assert_array_equal(
        ours[name.replace("model.language_model.layers.3", "mtp.layers.0")], expected
      )
  np.testing.assert_allclose(ours["mtp.fc_embedding.weight"], joined[:, :128], atol=0.02)
  assert (ours["mtp.pre_fc_norm_embedding.weight"] == 0.25).all()
  (tmp_path / "m-00003-of-00004.gguf").unlink()
  with pytest.raises(FnxError, match=r"00003-of-00004\.gguf is missing; is its download"):
    Checkpoint(tmp_path / "m-00002-of-00004.gguf")


@needs_shared
def test_a_quantised_table_is_read_in_place_and_saved_whole(tmp_path):
  metadata, tensors = parts_of(PACK / "bf16.gguf")
  metadata["qwen4exp.embedding_length_per_layer_input"] = 32
  for name in ("blk.1.ple_key.weight", "blk.1.ple_value.weight"):
    tensors[name] = "BF16", np.tile(tensors[name][1], 4)
  blocks = np.random.default_rng(0).integers(60, size=(16_768, 18), dtype=np.uint8)
  write(
    tmp_path / "m.gguf", metadata, tensors | {"per_layer_token_embd.weight": ("IQ4_NL", blocks)}
  )
  save(weights := read(tmp_path), tmp_path / "saved")
  for table in (weights.table, read(tmp_path / "saved").table):
    np.testing.assert_array_equal(
      table.values([9, 16_000]), library_values("IQ4_NL", blocks[[9, 16_000]])
    )


@needs_shared
def test_a_folder_of_several_models_and_an_unused_tensor_are_refused(tmp_path):
  with pytest.raises(FnxError, match=r"name one: bf16\.gguf, q4_0\.gguf"):
    Checkpoint(PACK)
  metadata, tensors = parts_of(PACK / "bf16.gguf")
  write(tmp_path / "m.gguf", metadata, tensors | {"blk.0.extra.weight": tensors["blk.0.ssm_a"]})
  with pytest.raises(FnxError, match=r"blk\.0\.extra\.weight has no place"):
    Checkpoint(tmp_path)


def test_written_weights_read_back(tmp_path):
  source = random_weights(tiny(mtp_num_hidden_layers=0, split_ngram_parts=128), dtype="float32")
  write_gguf(source, tmp_path / "m.gguf")
  weights = read(tmp_path, dtype="float32")
  assert weights.config.layer_types == TINY.layer_types
  np.testing.assert_array_equal(
    weights.table.gather(np.arange(9)), source.table.gather(np.arange(9))
  )
  for name, expected in values(source).items():
    np.testing.assert_allclose(values(weights)[name], expected, rtol=0, atol=2e-7, err_msg=name)


@needs_shared
def test_written_tensors_are_those_of_llama_cpps_converter(tmp_path):
  write_gguf(read(PACK / "bf16.gguf", dtype="float32"), tmp_path / "m.gguf")
  (_, ours), (_, theirs) = parts_of(tmp_path / "m.gguf"), parts_of(PACK / "bf16.gguf")
  assert ours.keys() == theirs.keys()
  for name in ours:
    np.testing.assert_allclose(
      *(library_values(*x[name]).ravel() for x in (ours, theirs)), rtol=1e-6, err_msg=name
    )


def number(value, size=8):
  return value.to_bytes(size, "little")


START = b"GGUF" + number(3, 4)


@pytest.mark.parametrize(
  ("data", "cause"),
  [
    (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    (b"", "not a GGUF file"),
    (START + number(0) + number(1), "is its download finished"),
    (START + number(2**60) + number(0), "claims a size"),
    (START + number(0) + number(1) + number(2**50), "claims a size"),
    (
      START + number(0) + number(1) + number(0) + number(9, 4) + number(0, 4) + number(2**40),
      "claims",
    ),
    (START + number(0) + number(0), "architecture is None"),
  ],
)
def test_a_bad_header_is_refused_at_once(data, cause, tmp_path):
  (tmp_path / "m.gguf").write_bytes(data)
  with pytest.raises(FnxError, match=cause):
    Checkpoint(tmp_path / "m.gguf")


def test_the_tokenizer_is_rebuilt_from_the_metadata():
  tokens = ["a", "b", "Ġ", "1", "ab", "Ġab", "11", "<|end|>", "<think>", "[PAD9]"]
  stored = {
    "model": "gpt2",
    "pre": "qwen35",
    "tokens": tokens,
    "token_type": [1] * 7 + [3, 4, 5],
    "merges": ["a b", "Ġ ab", "1 1"],
    "eos_token_id": 7,
  }
  metadata = {f"tokenizer.ggml.{key}": value for key, value in stored.items()}
  files = SmallFiles(metadata | {"tokenizer.chat_template": "{{ 1 }}"}, TINY)
  tokenizer = Tokenizer(files)
  assert tokenizer.encode("ab ab11<think><|end|>") == [4, 5, 3, 3, 8, 7]  # digits stand alone
  assert (tokenizer.decode([5, 8, 7]), tokenizer.encode_chat([])) == (" ab<think>", [3])
  assert b"[5, 7]" in files["generation_config.json"]
