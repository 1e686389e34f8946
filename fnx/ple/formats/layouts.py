"""A table among a checkpoint's tensors: shards of floats or of codes, or MTPLX's sidecar."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from fnx.config import Config
from fnx.errors import FnxError
from fnx.ple.formats.codecs import Affine, Floats, GgufBlocks, Nvfp4, RowFormat, SmallFloats
from fnx.ple.formats.stored import Overlay, StoredRows, Strip
from fnx.ple.hashing import NgramHash, ngram_hashes
from fnx.storage import small_floats
from fnx.storage.lazy import Lazy, Tensor

_FLOATS = ("bfloat16", "float16", "float32")
# fnx's own tensors, so that a saved table decodes to the bits that it had.
_ROUNDED = "rounds_to_bfloat16"
_GGUF = "gguf_blocks"
_TUNED = ("ngram_embedding.tuned_ids", "ngram_embedding.tuned_rows")
_ENCODED_ROWS = 2**15

Tensors = dict[str, Tensor]


def take_hash_buffers(config: Config, tensors: Tensors, prefixes: list[str]) -> Tensors:
  layers = zip(prefixes, ngram_hashes(config), strict=True)
  names = [prefix + name for prefix, hash_ in layers for name in hash_buffers(hash_)]
  return {name: tensors.pop(name) for name in names if name in tensors}


def check_hash_buffers(config: Config, stored: Mapping[str, Tensor], prefixes: list[str]) -> None:
  for prefix, hash_ in zip(prefixes, ngram_hashes(config), strict=True):
    for name, derived in hash_buffers(hash_).items():
      buffer = stored.get(prefix + name, derived)
      if buffer.shape != derived.shape or not np.array_equal(buffer, derived):
        raise FnxError(
          f"tensor {prefix}{name} differs from the hash that config.json implies;"
          " check seed, vocab_size and ngram_vocab_size_base"
        )


def take_tables(config: Config, tensors: Tensors, prefixes: list[str]) -> list[StoredRows]:
  """Removes each PLE layer's tensors, whose names begin with its prefix, from `tensors`."""
  layers = []
  for prefix, hash_ in zip(prefixes, ngram_hashes(config), strict=True):
    module = "ngram" if "ngram.weight" in tensors else f"{prefix}ngram_embedding"
    layers.append(take_overlay(tensors, prefix, _take_table(tensors, module, hash_)))
  return layers


def take_overlay(tensors: Tensors, prefix: str, stored: StoredRows) -> StoredRows:
  if prefix + _TUNED[0] not in tensors:
    return stored
  ids, values = (np.asarray(_get(tensors, prefix + name)) for name in _TUNED)
  if values.shape != (*ids.shape, stored.codec.width) or (np.diff(ids) <= 0).any():
    raise FnxError(f"tensor {prefix}{_TUNED[0]} must list, in order, the ids of {_TUNED[1]}")
  for name in _TUNED:
    del tensors[prefix + name]
  return stored.overlaid(Overlay(ids, values.astype(np.float32)))


def overlay_tensors(overlay: Overlay | None, prefix: str) -> dict[str, Any]:
  return {prefix + _TUNED[0]: overlay.ids, prefix + _TUNED[1]: overlay.values} if overlay else {}


def as_tensors(
  stored: StoredRows, hash_: NgramHash, prefix: str, target: RowFormat | None
) -> Tensors:
  """The inverse: without loss, or encoded by `target`. Shards are cut as transformers cuts them."""
  codec = target or stored.codec
  module = f"{prefix}ngram_embedding"
  tensors: Tensors = {prefix + name: buffer for name, buffer in hash_buffers(hash_).items()}
  tensors |= {} if target else overlay_tensors(stored.overlay, prefix)
  scale = np.array([getattr(codec, "scale", 1)], np.float32)
  if isinstance(codec, Nvfp4):
    tensors[f"{module}.weight_scale_2"] = scale
  elif scale != 1 or getattr(codec, "dtype", None) == "float8_e4m3fn":
    short = scale.astype(ml_dtypes.bfloat16)
    tensors[f"{module}.weight_scale"] = short if short == scale else scale
  if isinstance(codec, GgufBlocks):
    tensors[f"{module}.{_GGUF}"] = np.frombuffer(codec.blocks.encode(), np.uint8)
  elif isinstance(codec, Affine) and codec.rounded:
    tensors[f"{module}.{_ROUNDED}"] = np.ones(1, np.uint8)

  @functools.lru_cache(maxsize=1)  # a shard's parts are asked for one after another
  def records(first: int, stop: int) -> np.ndarray:
    if not target:
      return stored.records(first, stop)
    spans = ((at, min(at + _ENCODED_ROWS, stop)) for at in range(first, stop, _ENCODED_ROWS))
    return np.concatenate([target.encode(stored.decoded(*span)) for span in spans])

  def part(name: str, start: int, size: int) -> Lazy:
    def rows(first: int, stop: int) -> np.ndarray:
      return codec.split(records(start + first, start + stop))[name]

    return Lazy((size, codec.parts[name][1]), codec.parts[name][0], rows)

  sizes = published_sizes(hash_)
  for i, (start, size) in enumerate(zip(itertools.accumulate([0, *sizes]), sizes, strict=False)):
    tensors.update({f"{module}.shard_{i}.{name}": part(name, start, size) for name in codec.parts})
  return tensors


def hash_buffers(hash_: NgramHash) -> dict[str, np.ndarray]:
  return {
    "layer_multipliers": hash_.multipliers,
    "ngram_heads_vocab_sizes": hash_.sizes,
    "ngram_heads_offsets": hash_.offsets,
  }


def published_sizes(hash_: NgramHash) -> list[int]:
  rows = hash_.table_shape[0]
  step = -(-rows // hash_.config.split_ngram_parts)
  return [min(step, rows - start) for start in range(0, rows, step)]


def _take_table(tensors: Tensors, module: str, hash_: NgramHash) -> StoredRows:
  rows, width = hash_.table_shape
  if packed := [x for x in tensors if x.startswith(module) and x.endswith(".weight_packed")]:
    raise FnxError(f"tensor {min(packed)} is a compressed-tensors table, which fnx cannot read")
  shards = {module: rows} if f"{module}.weight" in tensors else _find_shards(tensors, module, hash_)
  codec = _take_codec(tensors, module, next(iter(shards)), width)

  def strip(name: str, dtype: np.dtype, shape: tuple[int, int]) -> Strip:
    tensor = _get(tensors, name)
    if tensor.shape != shape:
      raise FnxError(
        f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
      )
    if tensor.dtype != dtype:
      raise FnxError(f"tensor {name} is {tensor.dtype.name}, but the table's first is {dtype.name}")
    return Strip.of(tensors.pop(name))

  strips = [
    [strip(f"{shard}.{part}", dtype, (size, count)) for part, (dtype, count) in codec.parts.items()]
    for shard, size in shards.items()
  ]
  return StoredRows(codec, strips)


def _find_shards(tensors: Tensors, module: str, hash_: NgramHash) -> dict[str, int]:
  """Each shard's module name and its number of rows, in the order of their numbers."""
  stems = (f"{module}.shard_", f"{module}.shards.", f"{module}.")
  stem = next((stem for stem in stems if f"{stem}0.weight" in tensors), stems[0])
  names = itertools.takewhile(
    tensors.__contains__, (f"{stem}{i}.weight" for i in itertools.count())
  )
  # Shards may be cut anywhere. If they do not add up, the published cuts say which one is at fault.
  sizes = [(tensors[name].shape or (0,))[0] for name in names]
  if sum(sizes) not in hash_.row_counts:
    sizes = published_sizes(hash_)
  return {f"{stem}{i}": size for i, size in enumerate(sizes)}


def _take_codec(tensors: Tensors, module: str, shard: str, width: int) -> RowFormat:
  """From dtypes and shapes, which packs get right more often than their configs."""
  weight = _get(tensors, f"{shard}.weight")
  has_scale = f"{module}.weight_scale" in tensors and weight.dtype != np.uint8
  needs_scale = weight.dtype == ml_dtypes.float8_e4m3fn
  if needs_scale and not has_scale and f"{shard}.weight_scale" in tensors:
    raise FnxError(f"tensor {shard}.weight is FP8 with scales of its own, which fnx cannot read")
  scale = _take_scalar(tensors, f"{module}.weight_scale") if has_scale or needs_scale else 1.0
  if weight.dtype.name in _FLOATS or needs_scale:
    return Floats(width, weight.dtype.name, scale)
  if weight.dtype == np.uint8 and f"{module}.{_GGUF}" in tensors:
    return GgufBlocks(width, np.asarray(tensors.pop(f"{module}.{_GGUF}")).tobytes().decode())
  if weight.dtype == np.uint8 and not width % 16:
    return Nvfp4(width, _take_scalar(tensors, f"{module}.weight_scale_2"))
  if weight.dtype == np.uint32 and weight.ndim == 2:
    scales = _get(tensors, f"{shard}.scales")
    if scales.dtype == np.uint8 and scales.ndim == 2:
      if mode := small_floats.mode_of(width, weight.shape[1], scales.shape[1]):
        return SmallFloats(width, mode, scale)
      raise FnxError(f"tensor {shard}.weight fits none of {', '.join(small_floats.MODES)}")
    if scales.dtype.name not in _FLOATS or not scales.size or scales.ndim != 2:
      raise FnxError(f"tensor {shard}.scales must be a matrix of floats")
    rounded = module == "ngram" or tensors.pop(f"{module}.{_ROUNDED}", None) is not None
    bits = weight.shape[1] * 32 // width
    group = width // scales.shape[1]
    try:
      return Affine(width, bits, group, scales.dtype.name, rounded, scale)
    except FnxError as error:
      raise FnxError(f"tensor {shard}.weight does not fit config.json: {error}") from error
  raise FnxError(f"tensor {shard}.weight is {weight.dtype.name}, which no known table layout has")


def _take_scalar(tensors: Tensors, name: str) -> float:
  if (size := _get(tensors, name).size) != 1:
    raise FnxError(f"tensor {name} must hold one value, not {size}")
  return np.asarray(tensors.pop(name), np.float32).item()


def _get(tensors: Mapping[str, Tensor], name: str) -> Tensor:
  if name not in tensors:
    raise FnxError(f"tensor {name} is missing from the checkpoint")
  return tensors[name]
