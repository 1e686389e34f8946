"""Sparse files with the headers of the published checkpoints. They take almost no disk."""

import itertools
import json
import math
import shutil

import gguf
import numpy as np

from fnx import Config
from fnx.ple import ngram_hashes
from fnx.weights.formats.gguf.metadata import KEYS
from tests.support import SHARED

FOLDER = SHARED / "flash-next"
_BYTES = {"BF16": 2, "F32": 4, "U32": 4, "I64": 8, "U8": 1, "F8_E4M3": 1}
_TENSORS_PER_FILE = 1500


def tensors_of(name):
  """Each tensor's name, dtype and shape."""
  for entry in json.loads((FOLDER / f"manifests/{name}.json").read_text())["patterns"]:
    layers = entry.get("layers", [None])
    for layer, index in itertools.product(layers, range(entry["count"] // len(layers))):
      yield (
        entry["pattern"].format(L=layer, E=index, S=index, B=index),
        entry["dtype"],
        entry["shape"],
      )


def write(name, folder):
  (_write_gguf if name.startswith("gguf") else _write_safetensors)(list(tensors_of(name)), folder)


def _write_safetensors(tensors, folder):
  shutil.copy(FOLDER / "config.json", folder)
  has_sidecars, headers, ends, listed = (
    any(name == "ngram.weight" for name, *_ in tensors),
    {},
    {},
    {},
  )
  for i, (name, dtype, shape) in enumerate(tensors):
    file = has_sidecars and {"ngram": "ngram-table", "mtp": "mtp"}.get(name.split(".")[0])
    if not file:
      file = f"model-{i // _TENSORS_PER_FILE}"
      listed[name] = f"{file}.safetensors"
    start = ends.get(file, 0)
    ends[file] = start + math.prod(shape) * _BYTES[dtype]
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [start, ends[file]]}
    headers.setdefault(file, {})[name] = entry
  for file, header in headers.items():
    text = json.dumps(header).encode()
    with (folder / f"{file}.safetensors").open("wb") as out:
      out.truncate(out.write(len(text).to_bytes(8, "little") + text) + ends[file])
  (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))


def _write_gguf(tensors, folder):
  """Four files, of which the first holds only metadata."""
  config = published_config()
  (hash_,) = ngram_hashes(config)
  writer = gguf.GGUFWriter(
    folder / "m.gguf", "qwen4exp", split_max_tensors=408, small_first_shard=True
  )
  metadata = {theirs: getattr(config, ours, 1e7) for ours, theirs in KEYS.items()} | {
    "block_count": 48,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.compress_ratios": [0, 0, 0, 4] * 12,
    "rope.dimension_count": 64,
    "ssm.inner_size": 6144,
    "embedding_length_per_layer_input": 160,
    "ple.layers": [1],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 8,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": 248_044,
    "ple.layer_multipliers": hash_.multipliers.tolist(),
    "ple.head_offsets": hash_.offsets.tolist(),
    "ple.head_vocab_sizes": hash_.sizes.tolist(),
  }
  for key, value in metadata.items():
    wide = gguf.GGUFValueType.UINT64 if isinstance(value, list) else None
    writer.add_key_value(f"qwen4exp.{key}", value, gguf.GGUFValueType.get_type(value), wide)
  for name, dtype, shape in tensors:
    kind = gguf.GGMLQuantizationType[dtype]
    stored = gguf.quant_shape_to_byte_shape(shape, kind)
    writer.add_tensor_info(name, stored, np.uint8, math.prod(stored), kind)
  writer.write_header_to_file()
  writer.write_kv_data_to_file()
  writer.write_ti_data_to_file()
  for file, infos in zip(writer.fout, writer.tensors, strict=True):
    file.truncate(file.tell() + 32 + sum(info.nbytes + 32 for info in infos.values()))
  writer.close()


def published_config():
  return Config.from_dict(json.loads((FOLDER / "config.json").read_text()))
