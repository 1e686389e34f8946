"""A tiny GGUF model with a draft head, in the types that quantised downloads mix."""

import re

import gguf
import numpy as np

from fnx.storage import gguf_blocks, gguf_files
from fnx.weights import random_weights, write_gguf
from fnx.weights.formats.gguf.names import TABLE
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


# As in GSQ-RCO's files, projections of one input differ in type, and so do the layers.
LOW_BIT_TYPES = {
  r"blk\.0\.ffn_gate_exps": "IQ1_S",
  r"blk\.0\.ffn_up_exps": "IQ2_XXS",
  "ffn_(gate|up)_exps": "IQ3_XXS",
  "ffn_down_exps": "MXFP4",
  "ssm_out": "IQ2_XS",
  "attn_qkv": "IQ2_S",
  "attn_gate|^output\\.": "Q2_0",
  r"attn_q\.|ffn_up_shexp": "IQ1_M",
  r"attn_k\.|^token_embd|indexer.q_proj": "IQ3_S",
  r"attn_v\.|indexer.k_proj": "IQ4_XS",
  "ssm_alpha": "BF16",
  "ple_conv1d": "F16",
}
Q2_0 = 42


def library_values(gguf_type, blocks):
  """By the `gguf` library. It lacks Q2_0, where weight 4 b + j is d (bits 2 j and up of b - 1)."""
  if gguf_type != "Q2_0":
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[gguf_type]).astype(np.float32)
  each = blocks.reshape(-1, 18)
  bits = np.unpackbits(each[:, 2:], axis=1, bitorder="little").astype(np.float32)
  values = (bits[:, 0::2] + 2 * bits[:, 1::2] - 1) * each[:, :2].copy().view(np.float16)
  return values.reshape(*blocks.shape[:-1], -1)


def random_blocks(gguf_type, shape, peak=0.2, seed=0):
  """Any bytes, but for scales that would make a block huge, tiny or not finite."""
  values, size = gguf_blocks.block_size(gguf_type)
  generator = np.random.default_rng(seed)
  blocks = generator.integers(256, size=(2000, size), dtype=np.uint8)
  if gguf_type == "NVFP4":  # all four of its scales must be small
    blocks[:, :4] %= 16
  with np.errstate(all="ignore"):
    peaks = np.abs(library_values(gguf_type, blocks)).max(1)
  usable = blocks[(peaks > peak / 16) & (peaks < peak)]
  return generator.choice(usable, np.prod(shape) // values).reshape(*shape[:-1], -1)


def write(path, types=TYPES, as_f32=False, table_apart=False):
  """Also writes the head, beside it. `as_f32` stores the same values, by the library, as F32."""
  plain = path.with_name("plain")
  write_gguf(random_weights(CONFIG), plain)
  opened, fields = gguf_files.open_file(plain), gguf.GGUFReader(plain).fields
  plain.unlink()
  tensors = {name: _stored(name, blocks, types) for name, blocks in opened.tensors.items()}
  tensors[TABLE] = tensors.pop(TABLE)  # last, so that it can have a shard of its own
  if as_f32:
    tensors = {name: ("F32", library_values(*stored)) for name, stored in tensors.items()}
  own = {key: field for key, field in fields.items() if key.startswith("qwen4exp.")}
  _write_file(path, own, tensors, split_max_tensors=table_apart * (len(tensors) - 1))

  head = {n.replace("blk.1.", "blk.2."): x for n, x in tensors.items() if n.startswith("blk.1.")}
  for part in ("norm", "down", "up"):
    head[f"blk.2.nextn.hc_head_{part}.weight"] = tensors[f"output_hc_{part}.weight"]
  for name, width in (("enorm", 256), ("hnorm", 512)):
    head[f"blk.2.nextn.{name}.weight"] = "F32", np.ones(width, np.float32)
  head["blk.2.nextn.eh_proj.weight"] = "Q4_K", random_blocks("Q4_K", (256, 512))
  _write_file(path.with_name(f"mtp-{path.name}"), {}, head)


def _stored(name, blocks, types):
  own = np.asarray(blocks.rows).reshape(*blocks.shape[:-1], -1)
  gguf_type = next((x for pattern, x in types.items() if re.search(pattern, name)), blocks.kind)
  if gguf_type in gguf_blocks.FLOATS:
    return gguf_type, own.astype(gguf_blocks.FLOATS[gguf_type]).view(np.uint8)
  return gguf_type, random_blocks(gguf_type, blocks.shape, seed=len(name) * (types != TYPES))


def _write_file(path, fields, tensors, **splitting):
  writer = gguf.GGUFWriter(path, "qwen4exp", **splitting)
  for key, field in fields.items():
    writer.add_key_value(key, field.contents(), *field.types)
  for name, (gguf_type, data) in tensors.items():
    if gguf_type == "Q2_0":  # given bytes, the library would ask for its block's size
      shape = *data.shape[:-1], data.shape[-1] // 18 * 64
      writer.add_tensor(name, data.view(np.int8), shape, Q2_0)
    else:
      writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[gguf_type])
  writer.write_header_to_file()
  writer.write_kv_data_to_file()
  writer.write_tensors_to_file()
  writer.close()
