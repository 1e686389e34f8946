"""Small checkpoints on disk, and their parts, for tests of loading. No model is compiled."""

import functools
import json
import tempfile
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from fnx.storage import gguf_blocks, gguf_files
from fnx.weights import Checkpoint, random_weights, write_gguf
from fnx.weights.tree import published_name
from tests.quantised_packs import CONFIG

TRUNK = "model.language_model."
LAYER = f"{TRUNK}layers.0."
ATTENTION = f"{TRUNK}layers.1.self_attn."
TABLE = f"{LAYER}ple.ple_embedding.ngram_embedding."


@functools.cache
def _source():
  return random_weights(CONFIG, dtype="float32")


def published_tensors(head=True):
  return {name: x for name, x in _source().tensors().items() if head or "mtp." not in name}


def head_tensors():
  return {name: x for name, x in published_tensors().items() if name.startswith("mtp.")}


def write_folder(folder, tensors, file="model.safetensors", **settings):
  """`settings` go into the top level of the config."""
  folder.mkdir(exist_ok=True, parents=True)
  (folder / "config.json").write_text(json.dumps(CONFIG.to_dict() | settings))
  (folder / file).unlink(missing_ok=True)  # an open checkpoint keeps the old one
  save_file({name: np.array(x, order="C") for name, x in tensors.items()}, folder / file)
  return folder


def write_index(folder, files):
  """`files` gives the tensors of each file."""
  for file, tensors in files.items():
    write_folder(folder, tensors, file)
  homes = {name: file for file, tensors in files.items() for name in tensors}
  (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
  return folder


def values(source, **options):
  """Every parameter in float32, under its published name."""
  checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source, **options)
  matrices = checkpoint.matrices().items()
  return {published_name(p): np.asarray(x.read(0, x.rows), np.float32) for p, x in matrices}


def assert_same(actual, expected):
  """`expected` may hold a table, which is not among the parameters."""
  assert actual.keys() == {name for name in expected if "ple_embedding" not in name}
  for name, found in actual.items():
    np.testing.assert_array_equal(found, expected[name].reshape(found.shape), name)


@functools.cache
def _gguf_source():
  with tempfile.TemporaryDirectory() as folder:
    write_gguf(_source(), Path(folder, "m.gguf"))
    opened = gguf_files.open_file(Path(folder, "m.gguf"))
  tensors = {
    name: gguf_blocks.decode(x.kind, np.asarray(x.rows).view(np.uint8)).reshape(x.shape)
    for name, x in opened.tensors.items()
  }
  return opened.metadata, tensors


def gguf_tensors():
  return dict(_gguf_source()[1])


def gguf_head():
  """The attention layer again, with inputs and a mixer of its own. Its norms are folded."""
  trunk = gguf_tensors()
  head = {name.replace("blk.1.", "blk.2."): x for name, x in trunk.items() if "blk.1." in name}
  for part in ("norm", "down", "up"):
    head[f"blk.2.nextn.hc_head_{part}.weight"] = trunk[f"output_hc_{part}.weight"][::-1]
  head["blk.2.nextn.enorm.weight"] = np.ones(160, np.float32)
  head["blk.2.nextn.hnorm.weight"] = np.ones(320, np.float32)
  head["blk.2.nextn.eh_proj.weight"] = np.tile(trunk["blk.1.attn_output.weight"][:, :160], 2)
  return head


def write_gguf_file(path, tensors, keys=None, quantised=(), **splitting):
  """Tensors whose names hold any of `quantised` become Q8_0. `keys` are added to the metadata."""
  path.parent.mkdir(exist_ok=True, parents=True)
  writer = gguf.GGUFWriter(path, "qwen4exp", **splitting)
  for key, value in (_gguf_source()[0] | (keys or {})).items():
    wide = gguf.GGUFValueType.UINT64 if "multipliers" in key else None
    if key != "general.architecture":
      writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), wide)
  for name, x in tensors.items():
    kind = gguf.GGMLQuantizationType["Q8_0" if any(part in name for part in quantised) else "F32"]
    writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(x), kind), raw_dtype=kind)
  writer.write_header_to_file()
  writer.write_kv_data_to_file()
  writer.write_tensors_to_file()
  writer.close()
  return path


def retype(path, name, number):
  """Gives a tensor a type that the library cannot write."""
  data = bytearray(path.read_bytes())
  axes = data.index(name.encode()) + len(name)
  data[axes + 4 + 8 * data[axes]] = number
  path.write_bytes(data)
