"""llama.cpp's GGUF files: their names, and undoing what its converter did to the tensors."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from fnx.config import Config
from fnx.errors import FnxError
from fnx.ple.formats.codecs import GgufBlocks
from fnx.ple.formats.stored import StoredRows, Strip
from fnx.storage import gguf_blocks, gguf_files
from fnx.storage.files import OpenFile, unfinished
from fnx.storage.gguf_blocks import BlockQuantised
from fnx.storage.gguf_files import Blocks, GgufFile
from fnx.storage.quantised import Quantised, joined
from fnx.storage.remote import Location, on_disk, read_each
from fnx.system import decimals
from fnx.weights.formats import aliases, foreign
from fnx.weights.formats.contents import Contents, Head, HeadPlace
from fnx.weights.formats.gguf import metadata as gguf_metadata
from fnx.weights.formats.gguf import names as gguf_names
from fnx.weights.formats.gguf import places as gguf_places
from fnx.weights.formats.gguf.earlier import earlier_log_rates
from fnx.weights.formats.gguf.small_files import SmallFiles
from fnx.weights.formats.matrices import Matrix, Tensors, concatenated, flat_shape, peek, stacked


def find(path: Location) -> Contents:
  opened = _open_parts(path)
  metadata = opened[0].metadata  # the first part has it, and may have no tensor
  stored = _merged(opened)
  config, unapplied = gguf_metadata.config(metadata, stored)
  in_head = f"blk.{len(config.layer_types)}."
  head = {name: stored.pop(name) for name in list(stored) if name.startswith(in_head)}
  _check_types(stored)
  rows = [_table(peek(stored, gguf_names.TABLE))] if config.ple_layer_ids else []
  stored.pop(gguf_names.TABLE, None)
  tensors = _published(config, stored, of_head=False)
  rates: Any = {name: x for name, x in tensors.items() if name.endswith("linear_attn.A_log")}
  return Contents(
    path=on_disk(path),
    layout="GGUF",
    config=config,
    files=SmallFiles(metadata, config),
    tensors=tensors | {name: x.floats().map(_log_rates) for name, x in rates.items()},
    earlier={name: x.floats().map(earlier_log_rates) for name, x in rates.items()},
    rows=rows,
    opened=[part.file for part in opened],
    head=HeadPlace(str(path), functools.partial(_head, config, head, [])) if head else None,
    vision_tokens=gguf_metadata.vision_tokens(metadata),
    unapplied=unapplied,
    stores_float32=stored["token_embd.weight"].kind == "F32",
  )


def _log_rates(negated: np.ndarray) -> np.ndarray:
  return np.vectorize(decimals.log, [np.float32])(-negated)


def open_head(path: Location, config: Config) -> Head:
  """Its file may repeat tensors of the trunk, which are not needed."""
  opened = _open_parts(path)
  stored = _merged(opened)
  in_head = f"blk.{len(config.layer_types)}."
  if not any(name.startswith(f"{in_head}nextn.") for name in stored):
    raise FnxError(f"{path} holds no draft head for a model of {len(config.layer_types)} layers")
  own = {name: x for name, x in stored.items() if name.startswith((in_head, "output_hc_"))}
  return _head(config, own, [part.file for part in opened])


def _head(config: Config, stored: dict[str, Blocks], opened: list[OpenFile]) -> Head:
  own = gguf_names.without_trunk_copies(stored)
  _check_types(own)
  return Head(_published(config, own, of_head=True), opened, usual_norms="folded")


def _open_parts(path: Location) -> list[GgufFile]:
  for part in (parts := gguf_places.parts(path)):
    if isinstance(part, Path) and part.is_symlink() and not part.exists():
      raise FnxError(f"{part} is a link to {part.readlink()}, which is gone")
    if not part.exists():
      raise unfinished(f"{part} is missing")
  opened = read_each(gguf_files.open_file, parts, "reading headers")
  if (count := opened[0].metadata.get("split.count") or len(parts)) != len(parts):
    raise FnxError(f"{path} is one of {count} parts, which must keep their numbered names")
  return opened


def _merged(opened: list[GgufFile]) -> dict[str, Blocks]:
  stored: dict[str, Blocks] = {}
  for part in opened:
    if repeated := part.tensors.keys() & stored.keys():
      raise FnxError(f"tensor {min(repeated)} is stored twice, the second time in {part.file.path}")
    stored.update(part.tensors)
  return stored


def _check_types(stored: dict[str, Blocks]) -> None:
  for name, blocks in sorted(stored.items()):
    if not gguf_blocks.is_readable(blocks.kind):
      foreign.refuse(name, f"GGUF {blocks.kind}")
    if name.endswith(".scale") and (scaled := stored.get(name.removesuffix("scale") + "weight")):
      foreign.refuse(name, f"GGUF {scaled.kind} with a second scale")


def _table(blocks: Blocks) -> StoredRows:
  if blocks.kind in gguf_blocks.FLOATS:
    return StoredRows.of_floats([blocks.rows])
  return StoredRows(GgufBlocks(blocks.shape[-1], blocks.kind), [[Strip.of(blocks.rows)]])


def _published(config: Config, stored: dict[str, Blocks], of_head: bool) -> Tensors:
  """A name that is not known is kept, for the error about unused tensors."""
  matrices = {name: _matrix(blocks) for name, blocks in stored.items()}
  published = functools.partial(gguf_names.published, config, of_head=of_head)
  tensors: Tensors = aliases.renamed(matrices, published)
  for name in list(tensors):
    if ".linear_attn." in name:
      tensors[name] = _in_published_head_order(config, name, tensors[name])
    elif name.endswith("self_attn.qkv_proj.weight"):
      _split_qkv(config, tensors, name)
    elif name.endswith("indexer.q_proj.weight"):
      keys = peek(tensors, name.replace("q_proj", "k_proj"))
      del tensors[name.replace("q_proj", "k_proj")]
      tensors[name.replace("q_proj", "index_qk_proj")] = concatenated([tensors.pop(name), keys])
    elif name == "mtp.eh_proj.weight":
      both = tensors.pop(name)
      for half, part in enumerate(("embedding", "hidden")):
        tensors[f"mtp.fc_{part}.weight"] = picked_columns(both, [half], both.columns // 2)
  return tensors


def _split_qkv(config: Config, tensors: Tensors, name: str) -> None:
  """The rows of the queries with their gates, then of the keys, then of the values."""
  keys = config.num_key_value_heads * config.head_dim
  sizes = {"q": 2 * config.num_attention_heads * config.head_dim, "k": keys, "v": keys}
  fused = tensors.pop(name)
  if fused.rows != (needed := sum(sizes.values())):
    raise FnxError(f"tensor {name} has {fused.rows} rows, but its config implies {needed}")
  start = 0
  for part, rows in sizes.items():
    if (own := name.replace("qkv_proj", f"{part}_proj")) in tensors:
      raise FnxError(f"tensor {own} is stored twice: by itself, and in attn_qkv")
    tensors[own] = fused.cut(start, rows)
    start += rows


def _matrix(blocks: Blocks) -> Matrix:
  rows, columns = flat_shape(blocks.shape)
  stored = Matrix.of(blocks.rows, rows, blocks.rows.shape[1])
  if blocks.kind in gguf_blocks.FLOATS:
    return stored
  matrix = stored.map(functools.partial(BlockQuantised, gguf_type=blocks.kind), columns)
  return dataclasses.replace(matrix, extents=stored.extents)


def _in_published_head_order(config: Config, name: str, matrix: Matrix) -> Matrix:
  part = name.split(".linear_attn.")[1].removesuffix(".weight")
  order = gguf_names.head_order(config)
  size = gguf_names.head_size(config, part)
  heads = len(order)
  if part in ("A_log", "dt_bias", "out_proj"):
    return picked_columns(matrix, order, size) if matrix.columns == heads * size else matrix
  if part == "norm" or (start := matrix.rows - heads * size) < 0:
    return matrix
  values = [matrix.cut(start + head * size, size) for head in order]
  return stacked([matrix.cut(0, start), *values] if start else values)


def picked_columns(matrix: Matrix, order: list[int], size: int) -> Matrix:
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
