"""llama.cpp's GGUF files: their names, and undoing what its converter did to the tensors."""

import dataclasses
import functools
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from fnx.config import Config
from fnx.errors import FnxError
from fnx.ple.codecs import GgufBlocks
from fnx.ple.stored import StoredRows, Strip
from fnx.storage import gguf_blocks, gguf_files
from fnx.storage.block_quantised import BlockQuantised, of_gguf
from fnx.storage.files import unfinished
from fnx.storage.gguf_files import Blocks
from fnx.storage.quantised import Quantised, joined
from fnx.weights import gguf_metadata, gguf_names
from fnx.weights.found import Found
from fnx.weights.matrices import Matrix, Tensors, flat_shape, peek, stacked
from fnx.weights.tree import TRUNK

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def models_in(folder: Path) -> list[Path]:
  """The first file of each model, without draft heads and vision towers."""
  paths = sorted(folder.glob("[!.]*.gguf"))
  return list(
    dict.fromkeys(_parts(p)[0] for p in paths if not p.name.startswith(("mtp-", "mmproj")))
  )


def head_beside(path: Path) -> Path | None:
  """Each quantisation of a model often has a folder of its own, with the heads one level up."""
  patterns = ["mtp-*.gguf", *(["../mtp-*.gguf"] if path.parent.name in path.name else [])]
  heads = [head for pattern in patterns for head in sorted(path.parent.glob(pattern))]
  return heads[0] if heads else None


def find(path: Path) -> Found:
  metadata, stored = _open_parts(path)
  config = gguf_metadata.config(metadata, stored)
  rows = [_table(peek(stored, gguf_names.TABLE))] if config.ple_layer_ids else []
  stored.pop(gguf_names.TABLE, None)
  return Found(
    path=path,
    layout="GGUF",
    config=config,
    files=gguf_metadata.small_files(metadata, config),
    tensors=_published(config, stored, is_sidecar=False),
    rows=rows,
    stores_float32=stored["token_embd.weight"].kind == "F32",
  )


def find_head(path: Path, config: Config) -> Tensors:
  """A sidecar may repeat the trunk's embedding and output matrix, which are not needed."""
  tensors = _published(config, _open_parts(path)[1], is_sidecar=True)
  if "mtp.fc_hidden.weight" not in tensors:
    raise FnxError(f"{path} holds no draft head for a model of {len(config.layer_types)} layers")
  return {name: x for name, x in tensors.items() if not name.startswith((TRUNK, "lm_head."))}


def _parts(path: Path) -> list[Path]:
  if not (match := _PART.fullmatch(path.name)):
    return [path]
  numbers = range(1, max(int(match[3]), 1) + 1)
  return [path.with_name(f"{match[1]}-{i:05}-of-{match[3]}.gguf") for i in numbers]


def _open_parts(path: Path) -> tuple[dict[str, Any], dict[str, Blocks]]:
  """The first part has the metadata, and may have no tensor."""
  for part in (parts := _parts(path)):
    if not part.is_file():
      raise unfinished(f"{part} is missing")
  opened = list(map(gguf_files.open_file, parts))
  if (count := opened[0].metadata.get("split.count") or len(parts)) != len(parts):
    raise FnxError(f"{path} is one of {count} parts, which must keep their numbered names")
  stored = {name: tensor for file in opened for name, tensor in file.tensors.items()}
  kinds = {blocks.kind for name, blocks in stored.items() if name != gguf_names.TABLE}
  if lossy := kinds - {*gguf_blocks.FLOATS, *gguf_blocks.LOSSLESS}:
    logging.getLogger("fnx").warning(
      "%s weights are held as 8-bit codes, which is larger and not exact.", ", ".join(sorted(lossy))
    )
  return opened[0].metadata, stored


def _table(blocks: Blocks) -> StoredRows:
  if blocks.kind in gguf_blocks.FLOATS:
    return StoredRows.of_floats([blocks.rows])
  return StoredRows(GgufBlocks(blocks.shape[-1], blocks.kind), [[Strip.of(blocks.rows)]])


def _published(config: Config, stored: dict[str, Blocks], is_sidecar: bool) -> Tensors:
  """A name that is not known is kept, for the error about unused tensors."""
  tensors: Tensors = {}
  for name, blocks in stored.items():
    matrix = _matrix(blocks)
    stem = name.removesuffix(".weight")
    tensors[gguf_names.published(config, stem, is_sidecar) + name[len(stem) :]] = matrix

  for name in list(tensors):
    if ".linear_attn." in name:
      tensors[name] = _in_published_head_order(config, name, tensors[name])
    elif name.endswith("indexer.q_proj.weight"):
      keys = peek(tensors, name.replace("q_proj", "k_proj"))
      del tensors[name.replace("q_proj", "k_proj")]
      tensors[name.replace("q_proj", "index_qk_proj")] = stacked([tensors.pop(name), keys])
    elif name == "mtp.eh_proj.weight":
      both = tensors.pop(name)
      for half, part in enumerate(("embedding", "hidden")):
        tensors[f"mtp.fc_{part}.weight"] = _columns(both, [half], both.columns // 2)
  return tensors


def _matrix(blocks: Blocks) -> Matrix:
  rows, columns = flat_shape(blocks.shape)
  stored = Matrix.of(blocks.rows, rows, blocks.rows.shape[1])
  if blocks.kind in gguf_blocks.FLOATS:
    return stored
  matrix = stored.map(functools.partial(of_gguf, blocks.kind), columns)
  is_as_stored = blocks.kind in gguf_blocks.LOSSLESS
  return dataclasses.replace(matrix, extents=stored.extents if is_as_stored else ())


def _in_published_head_order(config: Config, name: str, matrix: Matrix) -> Matrix:
  part = name.split(".linear_attn.")[1].removesuffix(".weight")
  order, size = gguf_names.head_order(config), gguf_names.head_size(config, part)
  heads = len(order)
  if part in ("A_log", "dt_bias", "out_proj"):
    matrix = _columns(matrix, order, size) if matrix.columns == heads * size else matrix
    return matrix.floats().map(lambda rates: np.log(-rates)) if part == "A_log" else matrix
  if part == "norm" or (start := matrix.rows - heads * size) < 0:
    return matrix
  values = [matrix.cut(start + head * size, size) for head in order]
  return stacked([matrix.cut(0, start), *values] if start else values)


def _columns(matrix: Matrix, order: list[int], size: int) -> Matrix:
  """Picks runs of `size` columns. Where that would cut through groups, the values are decoded."""
  if isinstance(matrix.empty, Quantised) and size % matrix.empty.format.group:
    matrix = matrix.floats()
  empty = matrix.empty
  if isinstance(empty, BlockQuantised) and size % gguf_blocks.block_size(empty.gguf_type)[0]:
    if len(order) * size == matrix.columns:
      return matrix.map(lambda x: BlockQuantised(x.blocks, x.gguf_type, tuple(order)))
    matrix = matrix.map(BlockQuantised.unpacked)

  def pick(leaf: np.ndarray) -> Any:
    step = leaf.shape[1] * size // matrix.columns
    return joined([leaf[:, run * step : (run + 1) * step] for run in order], axis=1)

  return matrix.map(
    lambda x: x.map(pick) if isinstance(x, Quantised) else pick(x), len(order) * size
  )
