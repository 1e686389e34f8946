import dataclasses
import json
import mmap
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from fnx import FnxError
from fnx.ple import pack
from fnx.storage import digests, tensor_files
from fnx.weights import Checkpoint, random_weights, read, save
from fnx.weights.formats import tuned
from tests.support import FIXTURES, TINY, largest_data_file, spoil, tiny_weights

both_layouts = pytest.mark.parametrize("layout", ["safetensors", "orbax"])
LAYER = "model.language_model.layers.0."
TABLE = LAYER + "ple.ple_embedding."


def stored():
  return tiny_weights("bfloat16").tensors()


def write(folder, tensors, config=None):
  (folder / "config.json").write_text(json.dumps(config or TINY.to_dict()))
  save_file(tensors, folder / "model.safetensors")
  return folder


def assert_holds(weights, expected):
  actual = weights.tensors()
  assert actual.keys() == expected.keys()
  for name, tensor in expected.items():
    assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
    assert actual[name].tobytes() == tensor.tobytes(), name


@both_layouts
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_saved_checkpoint_reads_back_whole(layout, dtype, tmp_path):
  extras = {
    "files": {"tokenizer.json": b"{}"},
    "vision": {"model.visual.x": np.ones(3, np.float32)},
  }
  save(dataclasses.replace(tiny_weights(dtype), **extras), tmp_path / "out", layout=layout)
  weights = read(tmp_path / "out")
  assert_holds(weights, tiny_weights(dtype).tensors())
  assert (weights.config, weights.files["tokenizer.json"]) == (TINY, b"{}")
  assert weights.vision["model.visual.x"][:].tolist() == [1, 1, 1]


def test_the_first_orbax_format_still_opens():
  assert_holds(read(FIXTURES / "orbax_v1"), read(FIXTURES / "transformers").tensors())


def test_a_later_format_is_refused(tmp_path):
  folder = shutil.copytree(FIXTURES / "orbax_v1", tmp_path / "copy")
  (folder / "fnx_format.json").write_text('{"version": 5}')
  with pytest.raises(FnxError, match="format version 5"):
    read(folder)


def test_a_damaged_orbax_checkpoint_is_refused(tmp_path):
  folder = shutil.copytree(FIXTURES / "orbax_v1", tmp_path / "copy")
  largest = max((folder / "params").rglob("d/*"), key=lambda path: path.stat().st_size)
  largest.write_bytes(largest.read_bytes()[:100])
  with pytest.raises(FnxError, match=f"{largest.name} is missing or cut off"):
    read(folder)


def test_the_table_is_mapped_from_shards_in_several_files(tmp_path, monkeypatch):
  monkeypatch.setattr(tensor_files, "_FILE_BYTES", 600)
  save(tiny_weights("bfloat16"), tmp_path)
  weights = read(tmp_path)
  assert_holds(weights, stored())
  for shard in weights.table.shards[0]:
    while isinstance(shard, np.ndarray):
      shard = shard.base
    assert isinstance(shard.obj, mmap.mmap)
  index = json.loads((tmp_path / tensor_files.INDEX).read_text())["weight_map"]
  (tmp_path / index[TABLE + "ngram_embedding.shard_1.weight"]).unlink()
  with pytest.raises(FnxError, match=r"is missing; it should hold .*shard_1"):
    read(tmp_path)


def test_a_text_only_fine_tune_with_a_tensor_per_expert_and_one_table(tmp_path):
  tensors = {}
  for name, tensor in stored().items():
    module, _, leaf = name.replace("model.language_model.", "model.").rpartition(".")
    if module.endswith("experts"):
      parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else ["down_proj"]
      for expert, matrix in enumerate(tensor):
        for part, rows in zip(parts, np.split(matrix, len(parts)), strict=True):
          tensors[f"{module}.{expert}.{part}.weight"] = rows
    elif ".shard_" not in name:
      tensors[f"{module}.{leaf}"] = tensor
  whole = np.concatenate(tiny_weights("bfloat16").table.shards[0])
  tensors["model.layers.0.ple.ple_embedding.ngram_embedding.weight"] = whole
  assert_holds(read(write(tmp_path, tensors, TINY.to_dict()["text_config"])), stored())
  del tensors["model.layers.0.mlp.experts.3.up_proj.weight"]
  with pytest.raises(FnxError, match=r"experts\.3\.up_proj\.weight is missing"):
    read(write(tmp_path, tensors))


def test_shards_may_be_cut_anywhere(tmp_path):
  shards = np.split(tiny_weights("bfloat16").table.shards[0][0], [1, 100])
  tensors = stored() | {f"{TABLE}ngram_embedding.shard_{i}.weight": s for i, s in enumerate(shards)}
  assert_holds(read(write(tmp_path, tensors)), tensors)


def test_the_tensors_decide_whether_there_is_a_draft_head(tmp_path):
  trunk = {name: tensor for name, tensor in stored().items() if not name.startswith("mtp.")}
  weights = read(write(tmp_path, trunk))
  assert weights.config.mtp_num_hidden_layers == 0
  assert_holds(weights, trunk)


@pytest.mark.parametrize(
  ("name", "change", "cause"),
  [
    (LAYER + "mlp.gate.weight", None, "is missing"),
    (LAYER + "mlp.experts.down_proj", None, "is missing"),
    (TABLE + "ngram_embedding.shard_2.weight", None, "is missing"),
    (TABLE + "ngram_embedding.shard_0.weight", lambda x: x[1:], "has shape"),
    ("lm_head.weight", lambda x: x.T.copy(), r"has shape \[26, 67\]"),
    ("lm_head.weight", lambda x: x.astype(np.uint8), "is uint8"),
    (TABLE + "layer_multipliers", lambda x: x + 2, "differs from the hash"),
    (TABLE + "ngram_heads_offsets", lambda x: x[::-1].copy(), "differs from the hash"),
    (LAYER + "mlp.gate.bias", lambda _: np.ones(5, np.float32), "has no place"),
  ],
)
def test_a_bad_tensor_is_refused_by_name(name, change, cause, tmp_path):
  tensors = stored()
  original = tensors.pop(name, None)
  if change:
    tensors[name] = change(original)
  with pytest.raises(FnxError, match=f"{name} {cause}"):
    read(write(tmp_path, tensors))


@pytest.mark.parametrize(
  ("damage", "cause"),
  [
    (lambda data: data[:-1], "is cut off: tensor m"),
    (lambda data: data[:50], "cut off inside its header"),
    (lambda data: b"", "cut off inside its header"),
    (lambda data: b"version https://git-lfs.github.com/spec/v1", "LFS"),
    (lambda data: data.replace(b'"dtype"', b'"dtyp_"'), "is damaged"),
    (lambda data: data.replace(b"[67,26]", b"[67,27]"), "bytes for BF16"),
  ],
)
def test_a_damaged_file_is_refused(damage, cause, tmp_path):
  file = write(tmp_path, stored()) / "model.safetensors"
  file.write_bytes(damage(file.read_bytes()))
  with pytest.raises(FnxError, match=cause):
    read(tmp_path)


def test_saving_over_the_source_keeps_unknown_keys_and_other_files(tmp_path):
  write(tmp_path, stored(), {**TINY.to_dict(), "image_token_id": 3})
  (tmp_path / "NOTES.md").write_text("mine")
  save(read(tmp_path, mtp_hidden_norm="stream"), tmp_path, layout="orbax")
  assert_holds(read(tmp_path), stored())
  assert read(tmp_path).config.mtp_hidden_norm == "stream"
  assert json.loads((tmp_path / "config.json").read_text())["image_token_id"] == 3
  assert (tmp_path / "NOTES.md").read_text() == "mine"


def test_a_folder_that_is_no_checkpoint_is_not_replaced(tmp_path):
  (tmp_path / "config.json").write_text('{"mine": 1}')
  with pytest.raises(FnxError, match="not a Flash-Next checkpoint"):
    save(tiny_weights(), tmp_path)
  assert (tmp_path / "config.json").read_text() == '{"mine": 1}'


@both_layouts
def test_a_save_that_fails_leaves_the_previous_checkpoint(layout, tmp_path, monkeypatch):
  def full_disk(_, path, **__):
    path.write_bytes(b"half")
    raise OSError("No space left on device")

  save(tiny_weights("bfloat16"), tmp_path / "out", layout=layout)
  monkeypatch.setattr("safetensors.numpy.save_file", full_disk)
  with pytest.raises(FnxError, match="No space left"):
    save(random_weights(TINY, seed=1), tmp_path / "out", layout=layout)
  assert_holds(read(tmp_path / "out"), stored())
  assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("damage", ["a bit", "a page"])
@pytest.mark.parametrize("part", ["parameters", "table"])
def test_damage_that_keeps_a_files_size_is_refused_too(part, damage, tmp_path):
  save(tiny_weights(), tmp_path, layout="orbax")
  table = next(tmp_path.glob("*.safetensors"))
  spoil(table if part == "table" else largest_data_file(tmp_path), damage)
  with pytest.raises(FnxError, match="is damaged"):
    read(tmp_path)


def test_a_large_file_is_hashed_once_after_a_copy_or_a_change(tmp_path, monkeypatch):
  monkeypatch.setattr(digests, "_ALWAYS_READ_BYTES", 0)
  save(tiny_weights(), tmp_path / "first", layout="orbax")
  copy, hashed, real = shutil.copytree(tmp_path / "first", tmp_path / "copy"), [], digests.of_file
  monkeypatch.setattr(
    digests, "of_file", lambda file, *x: hashed.append(file.path) or real(file, *x)
  )
  for folder in (tmp_path / "first", copy, copy):
    read(folder)
  assert [path.parent for path in hashed] == [copy]
  spoil(hashed[0], "a bit")
  with pytest.raises(FnxError, match="other bytes than were saved"):
    read(copy)


def test_a_damaged_packed_table_or_tuned_model_is_refused(tmp_path):
  pack(read().table, tmp_path / "rows")
  spoil(tmp_path / "rows", "a bit")
  with pytest.raises(FnxError, match="other bytes than were saved"):
    read(table_file=tmp_path / "rows")
  changed = {"lm_head.weight": np.ones((1024, 128), np.float32)}
  tuned.write(tmp_path / "tuned", Checkpoint().found, None, {}, changed, [])
  spoil(next(tmp_path.glob("tuned/*.safetensors")), "a bit")
  with pytest.raises(FnxError, match="other bytes than were saved"):
    read(tmp_path / "tuned")
