"""The files of one export. They are written a piece at a time, and appear only when whole."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tqdm import tqdm

from fnx.config import Config
from fnx.errors import FnxError
from fnx.ple import Table
from fnx.storage import gguf_blocks, staging
from fnx.weights.formats.gguf import metadata as gguf_metadata
from fnx.weights.formats.gguf.writing import config_keys, encoding, tensors, text_keys, tower
from fnx.weights.formats.gguf.writing.tensors import Stored
from fnx.weights.formats.matrices import Matrix
from fnx.weights.tower import StoredTower, vision_tokens
from fnx.weights.tree import TreePath

_NAME = "model.gguf"
_PREFIXES = "", "mtp-", "mmproj-"

File = tuple[gguf.GGUFWriter, list[Stored]]


def model_path(out: Path) -> Path:
  """`out` is that file, or its folder."""
  return out if out.suffix == ".gguf" and not out.is_dir() else out / _NAME


def write(
  path: Path,
  source: Any,
  config: Config,
  matrices: Mapping[TreePath, Matrix],
  table: Table,
  types: Mapping[str, str],
) -> None:
  """`source` is a `Checkpoint` or its `Weights`, for their small files and their tower."""
  for prefix in _PREFIXES:  # an old head or tower would be taken for this model's
    if (taken := path.with_name(prefix + path.name)).exists():
      raise FnxError(f"{taken} exists already")
  files = dict(_planned(source, config, matrices, table))
  listed = [tensor for _, own in files.values() for tensor in own]
  kinds = encoding.types_of(listed, types, source.dtype)
  size = sum(encoding.nbytes(tensor, kinds[tensor.name]) for tensor in listed)
  bar = tqdm(desc="writing", total=size, unit="B", unit_scale=True, delay=2, leave=False)
  path.parent.mkdir(parents=True, exist_ok=True)
  with bar, contextlib.ExitStack() as unfinished:  # so the model's own file appears last
    for prefix, (writer, own) in files.items():
      target = path.with_name(prefix + path.name)
      partial = unfinished.enter_context(staging.replacing_by_path(target, size))
      size -= sum(encoding.nbytes(tensor, kinds[tensor.name]) for tensor in own)
      _write_file(partial, writer, own, kinds, bar)


def _planned(
  source: Any, config: Config, matrices: Mapping[TreePath, Matrix], table: Table
) -> Iterator[tuple[str, File]]:
  """By the prefix of each file's name."""

  def with_config() -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, gguf_metadata.ARCHITECTURE)
    config_keys.add_config(writer, config)
    return writer

  writer = with_config()
  text_keys.add_text_keys(writer, config, source.files, source.ignored)
  if (pad := vision_tokens(source.files).image_token_id) < config.vocab_size:
    writer.add_uint32(f"{gguf_metadata.ARCHITECTURE}.ple.image_token_id", pad)
  rows = [tensors.of_table(layer, source.dtype) for layer in table.to_save]
  yield "", (writer, [*rows, *tensors.of_parameters(config, matrices, of_head=False)])
  if config.mtp_num_hidden_layers:
    yield "mtp-", (with_config(), tensors.of_parameters(config, matrices, of_head=True))
  if source.vision:
    stored = StoredTower(source)
    tower.add_keys(writer := gguf.GGUFWriter(None, tower.ARCHITECTURE), stored)
    yield "mmproj-", (writer, list(tower.tensors(stored)))


def _write_file(
  path: Path, writer: gguf.GGUFWriter, listed: list[Stored], kinds: Mapping[str, str], bar: tqdm
) -> None:
  writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
  for tensor in listed:
    kind = kinds[tensor.name]
    number: Any = gguf_blocks.NUMBERS[kind]  # since the library does not know every type
    size = encoding.nbytes(tensor, kind)
    writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, number)
  with contextlib.closing(writer):
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    assert writer.fout
    file = writer.fout[0]
    writer.write_padding(file, file.tell())
    for tensor in listed:
      for piece in encoding.pieces(tensor, kinds[tensor.name]):
        bar.update(file.write(piece.data))
      writer.write_padding(file, file.tell())
