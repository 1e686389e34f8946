"""Random weights in the files, shapes and types of a download, with a draft head.

Only the last experts of each layer are written, and the routers never choose the others. Those,
and all of the n-gram table but its last rows, are holes in the files.
"""

import dataclasses
import functools
import itertools
import math
import os
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel
from tqdm import tqdm

from experiments.support.downloads import HEAD, Download
from fnx import Config
from fnx.ple import ngram_hashes
from fnx.storage import gguf_blocks
from fnx.weights.formats.gguf import names as gguf_names
from fnx.weights.formats.gguf.writing.config_keys import add_config
from fnx.weights.formats.gguf.writing.tensors import of_parameters
from fnx.weights.formats.matrices import Matrix, flat_shape
from fnx.weights.tree import param_shapes

TABLE_ROWS = 2**21  # that are written, which is all those of `slice`
_SCALE_AT = {"Q3_K": 108, "Q6_K": 208}  # in other types, a block begins with its float16 scale
# In these a second float16 follows it. This multiple of the scale gives random codes a mean of 0.
_OFFSETS = {"Q5_1": -15.5, "Q4_K": 7.5, "Q5_K": 15.5}
_POOL_VALUES = 2**26
_PIECE_VALUES = 2**24
# Of the published head's norms, with the 1 that GGUF adds. The rest are 1.
_MEANS = {"enorm": 0.236, "hnorm": 0.672, "hc_head_norm": 4.79, "ssm_a": -1.0, "ssm_dt": -2.0}


@dataclasses.dataclass(frozen=True)
class Tensor:
  name: str
  gguf_type: str
  shape: tuple[int, ...]

  def bytes_of(self, rows: int) -> int:
    values, size = gguf_blocks.block_size(self.gguf_type)
    return rows * self.shape[-1] // values * size

  @property
  def rows(self) -> int:
    return math.prod(self.shape[:-1])

  def first_written(self, experts: int) -> int:
    if self.name == gguf_names.TABLE:
      return max(self.rows - TABLE_ROWS, 0)
    if "_exps" in self.name or self.name.endswith("ffn_gate_inp.weight"):
      return self.rows // self.shape[0] * (self.shape[0] - experts)
    return 0


def written_bytes(config: Config, download: Download, experts: int) -> int:
  trunk, head = tensors(config, download)
  return sum(x.bytes_of(x.rows - x.first_written(experts)) for x in (*trunk, *head))


def write(folder: Path, config: Config, download: Download, experts: int, only: str = "") -> Path:
  """Writes `experts` experts in each layer, and returns the model's first file.

  A tensor whose name does not match the pattern `only` is all a hole.
  """
  trunk, head = tensors(config, download)
  path = folder / download.quant / f"Random-{download.quant}.gguf"
  each = len(trunk) - 1 if download.table_apart else -(-len(trunk) // 3)
  splitting = {"split_max_tensors": each, "small_first_shard": not download.table_apart}
  total = written_bytes(config, download, experts)
  with tqdm(desc="writing", total=total, unit="B", unit_scale=True, leave=False) as bar:
    writer = gguf.GGUFWriter(path, "qwen4exp", **splitting)  # type: ignore[arg-type]
    _add_tokenizer(writer, config)
    _write_files(writer, config, trunk, experts, only, bar)
    writer = gguf.GGUFWriter(folder / f"MTP/mtp-Random-{HEAD.quant}.gguf", "qwen4exp")
    _write_files(writer, config, head, experts, only, bar)
  return min(path.parent.glob("*.gguf"))


@functools.cache
def tensors(config: Config, download: Download) -> tuple[list[Tensor], list[Tensor]]:
  """The trunk's and the head's."""
  blanks = {path: _blank(*flat_shape(shape)) for path, shape in param_shapes(config).items()}
  trunk, head = (
    {tensor.name: tensor.shape for tensor in of_parameters(config, blanks, of_head)}
    for of_head in (False, True)
  )
  trunk = dict(sorted(trunk.items(), key=lambda item: _layer(item[0])))
  trunk[gguf_names.TABLE] = ngram_hashes(config)[0].table_shape
  return _typed(trunk, download), _typed(head, HEAD)


def _layer(name: str) -> int:
  return int(name.split(".")[1]) if name.startswith("blk.") else -1


def _typed(shapes: dict[str, tuple[int, ...]], download: Download) -> list[Tensor]:
  """A small model's rows may be too narrow for a type's blocks."""
  found = []
  for (name, shape), wanted in zip(shapes.items(), download.types_of(list(shapes)), strict=True):
    fitting = (x for x in (wanted, "Q8_0", "F32") if not shape[-1] % gguf_blocks.block_size(x)[0])
    found.append(Tensor(name, next(fitting), shape))
  return found


def _blank(rows: int, columns: int) -> Matrix:
  return Matrix(rows, columns, lambda first, stop: np.zeros((stop - first, columns), np.float32))


def _add_tokenizer(writer: gguf.GGUFWriter, config: Config) -> None:
  """Every byte, and then merges of them until the vocabulary is full."""
  alphabet = sorted(ByteLevel.alphabet())
  letters = [letter for letter in alphabet if letter.isascii()]
  pairs = list(itertools.product(letters, repeat=2))
  triples = ((a + b, c) for (a, b), c in itertools.product(pairs, letters))
  merges = list(itertools.islice(itertools.chain(pairs, triples), config.vocab_size - 257))
  tokens = alphabet + ["".join(merge) for merge in merges]
  types = [gguf.TokenType.NORMAL] * len(tokens)
  tokens.insert(config.eos_token_id, "<|endoftext|>")
  types.insert(config.eos_token_id, gguf.TokenType.CONTROL)
  writer.add_tokenizer_model("gpt2")
  writer.add_tokenizer_pre("qwen35")
  writer.add_token_list(tokens)
  writer.add_token_types(types)
  writer.add_token_merges([" ".join(merge) for merge in merges])
  writer.add_eos_token_id(config.eos_token_id)
  writer.add_sampling_temp(1.0)
  writer.add_sampling_top_k(20)
  writer.add_sampling_top_p(0.95)


def _write_files(
  writer: gguf.GGUFWriter, config: Config, listed: list[Tensor], experts: int, only: str, bar: tqdm
) -> None:
  assert writer.path
  writer.path.parent.mkdir(parents=True, exist_ok=True)
  add_config(writer, config)
  for tensor in listed:
    # By its number and its size, since the library does not know every type.
    number: Any = gguf_blocks.NUMBERS[tensor.gguf_type]
    size = tensor.bytes_of(tensor.rows)
    writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, number)
  writer.write_header_to_file()
  writer.write_kv_data_to_file()
  writer.write_ti_data_to_file()
  by_name = {tensor.name: tensor for tensor in listed}
  generator = np.random.default_rng(0)
  for file, names in zip(writer.fout or (), writer.tensors, strict=True):
    start = writer.ggml_pad(file.tell(), writer.data_alignment)
    for tensor in (by_name[name] for name in names):
      step = max(1, _PIECE_VALUES // tensor.shape[-1])
      written = tensor.first_written(experts) if re.search(only, tensor.name) else tensor.rows
      for first in range(written, tensor.rows, step):
        file.seek(start + tensor.bytes_of(first))
        bar.update(file.write(_random_rows(tensor, min(step, tensor.rows - first), generator).data))
      start += writer.ggml_pad(tensor.bytes_of(tensor.rows), writer.data_alignment)
    file.truncate(start)
    os.fsync(file.fileno())
  writer.close()


def _random_rows(tensor: Tensor, rows: int, generator: np.random.Generator) -> np.ndarray:
  columns = tensor.shape[-1]
  spread = 1.0 if tensor.name == gguf_names.TABLE or "token_embd" in tensor.name else columns**-0.5
  if tensor.gguf_type not in gguf_blocks.FLOATS:
    pool = _blocks(tensor.gguf_type, spread)
    count = tensor.bytes_of(rows) // pool.shape[1]
    return pool[generator.integers(len(pool) - count) :][:count]
  values: np.ndarray = generator.standard_normal((rows, columns), np.float32)
  if "norm" in tensor.name or re.search(r"ssm_(a$|dt)", tensor.name):
    values = values / 20 + next((mean for part, mean in _MEANS.items() if part in tensor.name), 1)
  else:
    values *= spread
  return values.astype(gguf_blocks.FLOATS[tensor.gguf_type]).view(np.uint8)


@functools.cache
def _blocks(gguf_type: str, spread: float) -> np.ndarray:
  """Tensors are cut from these at random places, since drawing 50 GB anew would take long."""
  values, size = gguf_blocks.block_size(gguf_type)
  generator = np.random.default_rng(1)
  blocks = generator.integers(256, size=(_POOL_VALUES // values, size), dtype=np.uint8)
  at = _SCALE_AT.get(gguf_type, 0)
  factors = np.array([1, _OFFSETS[gguf_type]] if gguf_type in _OFFSETS else [1])
  place = slice(at, at + 2 * len(factors))
  blocks[:, place] = factors.astype(np.float16).view(np.uint8)
  unit = np.sqrt(np.mean(gguf_blocks.decode(gguf_type, blocks[:4096]) ** 2))
  signs = generator.choice([-1, 1], (len(blocks), 1))  # since not all codes have a mean of 0
  blocks[:, place] = (signs * factors * spread / unit).astype(np.float16).view(np.uint8)
  return blocks
