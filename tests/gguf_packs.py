"""A tiny GGUF model with a draft head, in the types that quantised downloads mix."""

import re

import gguf
import numpy as np

from fnx.storage import gguf_blocks, gguf_files
from fnx.weights import random_weights, write_gguf
from tests.support import tiny

CONFIG = tiny(
  hidden_size=256,
  hc_count=2,
  hc_lowrank=32,
  linear_num_value_heads=4,
  linear_value_head_dim=64,
  head_dim=32,
  num_experts=4,
  moe_intermediate_size=32,
  shared_expert_intermediate_size=32,
  mtp_num_hidden_layers=0,
  split_ngram_parts=128,
)
# A DeltaNet head is a quarter of a Q6_K block, so the columns of ssm_out cannot be put in order.
TYPES = {
  "ffn_(gate|up)_exps": "Q4_K",
  "ffn_down_exps": "Q5_1",
  "ssm_out": "Q6_K",
  "attn_qkv": "Q5_K",
  r"attn_q\.": "IQ4_XS",
  r"^token_embd|^output\.|_up\.|_down\.": "Q8_0",
}


def random_blocks(gguf_type, shape, peak=0.2):
  """Any bytes, but for scales that would make a block huge, tiny or not finite."""
  values, size = gguf_blocks.block_size(gguf_type)
  generator = np.random.default_rng(0)
  blocks = generator.integers(256, size=(2000, size), dtype=np.uint8)
  with np.errstate(all="ignore"):
    peaks = np.abs(gguf_blocks.decode(gguf_type, blocks)).max(1)
  usable = blocks[(peaks > peak / 16) & (peaks < peak)]
  return generator.choice(usable, np.prod(shape) // values).reshape(*shape[:-1], -1)


def write(path):
  """Also writes the head, beside it."""
  plain = path.with_name("plain")
  write_gguf(random_weights(CONFIG), plain)
  opened, fields = gguf_files.open_file(plain), gguf.GGUFReader(plain).fields
  plain.unlink()
  tensors = {name: _stored(name, blocks) for name, blocks in opened.tensors.items()}
  own = {key: field for key, field in fields.items() if key.startswith("qwen4exp.")}
  _write_file(path, own, tensors)

  head = {n.replace("blk.1.", "blk.2."): x for n, x in tensors.items() if n.startswith("blk.1.")}
  for part in ("norm", "down", "up"):
    head[f"blk.2.nextn.hc_head_{part}.weight"] = tensors[f"output_hc_{part}.weight"]
  for name, width in (("enorm", 256), ("hnorm", 512)):
    head[f"blk.2.nextn.{name}.weight"] = "F32", np.ones(width, np.float32)
  head["blk.2.nextn.eh_proj.weight"] = "Q4_K", random_blocks("Q4_K", (256, 512))
  _write_file(path.with_name(f"mtp-{path.name}"), {}, head)


def _stored(name, blocks):
  for pattern, gguf_type in TYPES.items():
    if re.search(pattern, name):
      return gguf_type, random_blocks(gguf_type, blocks.shape)
  return blocks.kind, np.asarray(blocks.rows).view(np.uint8).reshape(*blocks.shape[:-1], -1)


def _write_file(path, fields, tensors):
  writer = gguf.GGUFWriter(path, "qwen4exp")
  for key, field in fields.items():
    writer.add_key_value(key, field.contents(), *field.types)
  for name, (gguf_type, data) in tensors.items():
    writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[gguf_type])
  writer.write_header_to_file()
  writer.write_kv_data_to_file()
  writer.write_tensors_to_file()
  writer.close()
