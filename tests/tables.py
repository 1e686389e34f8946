"""Checkpoint folders that hold only a table, in each layout, with its values worked out by hand."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from fnx.ple import ngram_hashes
from tests.support import tiny

CONFIG = tiny(ple_embed_dim=6 * 32, ngram_vocab_size_base=200)
((ROWS, WIDTH),) = [hash_.table_shape for hash_ in ngram_hashes(CONFIG)]
MODULE = "model.language_model.layers.0.ple.ple_embedding.ngram_embedding"
LAYOUTS = ["bf16", "fp8", "regions", "nvfp4", *(f"affine{bits}" for bits in (2, 3, 4, 5, 6, 8))]
BF16 = ml_dtypes.bfloat16
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def packed_codes(codes, bits):
  """Each row as one little-endian integer, cut into 32-bit words."""
  numbers = (sum(int(code) << bits * i for i, code in enumerate(row)) for row in codes)
  data = b"".join(number.to_bytes(codes.shape[1] * bits // 8, "little") for number in numbers)
  return np.frombuffer(data, np.uint32).reshape(len(codes), -1)


def write_table(folder, layout, seed=0):
  """Returns the float32 values. Shards lie in three files, and an FP8 scale in the last."""
  generator = np.random.default_rng(seed)
  folder.mkdir(exist_ok=True)
  (folder / "config.json").write_text(json.dumps(CONFIG.to_dict()))
  extra = {}
  if layout in ("bf16", "fp8"):
    weight = generator.normal(size=(ROWS, WIDTH))
    parts = {"weight": weight.astype(BF16 if layout == "bf16" else ml_dtypes.float8_e4m3fn)}
    values = parts["weight"].astype(np.float32)
    if layout == "fp8":
      extra[f"{MODULE}.weight_scale"] = np.array([1.9931793e-4], BF16)
      values *= np.float32(1.9931793e-4)
  elif layout == "nvfp4":
    codes, overall = generator.integers(16, size=(ROWS, WIDTH), dtype=np.uint8), np.float32(0.013)
    scales = generator.uniform(1, 4, (ROWS, WIDTH // 16)).astype(ml_dtypes.float8_e4m3fn)
    parts = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    extra[f"{MODULE}.weight_scale_2"] = np.array(overall)
    values = (FP4_VALUES[codes] * scales.astype(float).repeat(16, 1)).astype(np.float32) * overall
  else:
    bits = int(layout.removeprefix("affine").replace("regions", "4"))
    codes = generator.integers(2**bits, size=(ROWS, WIDTH))
    scales, biases = generator.normal(size=(2, ROWS, 2)).astype(BF16)
    parts = {"weight": packed_codes(codes, bits), "scales": scales, "biases": biases}
    scale, bias = (part.astype(np.float64).repeat(WIDTH // 2, 1) for part in (scales, biases))
    values = (scale * codes + bias).astype(np.float32)
  if layout == "regions":
    save_file({f"ngram.{name}": x for name, x in parts.items()}, folder / "ngram-table.safetensors")
    return ((scale * codes).astype(BF16).astype(float) + bias).astype(BF16).astype(np.float32)
  for i, rows in enumerate(np.array_split(np.arange(ROWS), 3)):
    shard = {f"{MODULE}.shard_{i}.{name}": part[rows] for name, part in parts.items()}
    save_file(shard | (extra if i == 2 else {}), folder / f"part{i}.safetensors")
  return values


def expected_rows(values, tokens):
  ids = ngram_hashes(CONFIG)[0].row_ids(tokens)
  return values[ids].reshape(len(ids), 1, -1)


def assert_balanced(counters):
  parts = counters.ngram_dedup_rows + counters.ngram_cache_hits + counters.ngram_disk_reads
  assert counters.ngram_rows == parts
