"""Each codec in the terms of `decoding.h`, which knows no format by name."""

import dataclasses
import functools

import ml_dtypes
import numpy as np

from fnx.ple.formats.codecs import Affine, Codec, Floats, GgufBlocks, Nvfp4, SmallFloats
from fnx.storage import gguf_blocks, small_floats
from fnx.storage.quantised import Format

_ABSENT = -1
_GGUF_NIBBLES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL")  # larger blocks do not fit in a row


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoding:
  """A value is (level * scale + bias) * overall scale. Places are bytes from a block's start."""

  blocks: int = 1
  block_bytes: int
  values: int
  group: int = 0
  has_nibble_planes: bool = False
  bits: int
  codes_at: int = 0
  fifth_bits_at: int = _ABSENT
  levels: np.ndarray | None
  scales_at: int = _ABSENT
  biases_at: int = _ABSENT
  scale_bits: int = 0
  scale_levels: np.ndarray | None = None
  rounds_to_bfloat16: bool = False
  overall_scale: float = 1.0


def encoding_of(codec: Codec) -> Encoding | None:
  """None for a codec that only Python can decode, such as a subclass."""
  if any(dtype.itemsize > 4 for dtype, _ in codec.parts.values()):
    return None
  if type(codec) is Floats and codec.dtype not in ("int32", "uint32"):
    return Encoding(
      block_bytes=codec.record_bytes,
      values=codec.width,
      bits=8 * np.dtype(codec.dtype).itemsize,
      levels=_every_value(np.dtype(codec.dtype)),
      overall_scale=float(codec.scale),
    )
  if type(codec) is Affine:
    scaled = _scaled(codec, Format(codec.bits, codec.group), np.dtype(codec.dtype))
    biases_at = (scaled.scales_at + codec.record_bytes) // 2
    return dataclasses.replace(scaled, biases_at=biases_at, rounds_to_bfloat16=codec.rounded)
  if type(codec) is Nvfp4:
    return _scaled(codec, Format(4, 16, "fp4"), np.dtype(ml_dtypes.float8_e4m3fn))
  if type(codec) is SmallFloats:
    format_, scale_dtype = small_floats.MODES[codec.mode]
    return _scaled(codec, format_, np.dtype(scale_dtype))
  if type(codec) is GgufBlocks and codec.blocks in ("Q8_0", *_GGUF_NIBBLES):
    return _gguf(codec)
  return None


def _scaled(codec: Affine | Nvfp4 | SmallFloats, format_: Format, scales: np.dtype) -> Encoding:
  return Encoding(
    block_bytes=codec.record_bytes,
    values=codec.width,
    group=format_.group,
    bits=format_.bits,
    levels=format_.table,
    scales_at=codec.width * format_.bits // 8,
    scale_bits=8 * scales.itemsize,
    scale_levels=_every_value(scales),
    overall_scale=float(codec.scale),
  )


def _gguf(codec: GgufBlocks) -> Encoding:
  format_, _ = gguf_blocks.LOSSLESS[codec.blocks]
  values, size = gguf_blocks.block_size(codec.blocks)
  has_nibbles = codec.blocks in _GGUF_NIBBLES
  codes_at = size - (values // 2 if has_nibbles else values)
  return Encoding(
    blocks=codec.width // values,
    block_bytes=size,
    values=values,
    group=values,
    has_nibble_planes=has_nibbles,
    bits=format_.bits,
    codes_at=codes_at,
    fifth_bits_at=codes_at - values // 8 if format_.bits == 5 else _ABSENT,
    levels=format_.table if has_nibbles else _every_value(np.dtype(np.int8)),
    scales_at=0,
    biases_at=2 if format_.levels == "unsigned" else _ABSENT,
    scale_bits=16,
    scale_levels=_every_value(np.dtype(np.float16)),
  )


@functools.cache
def _every_value(dtype: np.dtype) -> np.ndarray | None:
  """By bit pattern. float32 needs no table."""
  if dtype.itemsize == 4:
    return None
  return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float32)
