"""GGUF's blocks as codes and scales. The `gguf` library gives only their float values."""

import functools
from collections.abc import Callable
from typing import Any

import gguf
import ml_dtypes
import numpy as np

from fnx.storage.quantised import Format

FLOATS = {"F32": np.dtype("f4"), "F16": np.dtype("f2"), "BF16": np.dtype(ml_dtypes.bfloat16)}

Array = Any  # NumPy's or JAX's
Fields = tuple[Array, Array, Array | None]  # each block's codes, scales and biases


def block_size(kind: str) -> tuple[int, int]:
  """In values and in bytes."""
  return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def decode(kind: str, data: np.ndarray) -> np.ndarray:
  """Maps rows of blocks [N, bytes] to float32 [N, values]."""
  values, size = block_size(kind)
  if not len(data):
    return np.zeros((0, data.shape[1] // size * values), np.float32)
  return gguf.dequantize(np.ascontiguousarray(data), gguf.GGMLQuantizationType[kind])


def _half(blocks: Array, at: int) -> Array:
  return blocks[:, at : at + 2].view(np.float16)


def _joined(parts: list[Array], axis: int = 1) -> Array:
  return parts[0].__array_namespace__().concat(parts, axis=axis)


def _planes(data: Array, bits: int, run: int) -> Array:
  """GGUF spreads codes: of each `run` bytes, the lowest bits come first, then the next lowest."""
  runs = data.reshape(len(data), data.shape[1] // run, run)
  planes = _joined([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], axis=2)
  return planes.reshape(len(data), data.shape[1] * 8 // bits)


def _plain(blocks: Array, has_bias: bool = False, has_fifth_bit: bool = False) -> Fields:
  codes = _planes(blocks[:, -16:], 4, 16)
  if has_fifth_bit:
    codes |= _planes(blocks[:, -20:-16], 1, 1) << 4
  return codes, _half(blocks, 0), _half(blocks, 2) if has_bias else None


def _q8(blocks: Array) -> Fields:
  return blocks[:, 2:] ^ 128, _half(blocks, 0), None


def _k_quant(blocks: Array, has_fifth_bit: bool = False) -> Fields:
  """Eight groups, whose 6-bit scales and minima are packed into 12 bytes."""
  first = blocks[:, 4:8]
  second = blocks[:, 8:12]
  third = blocks[:, 12:16]
  scales = _joined([first & 63, third & 15 | first >> 6 << 4])
  minima = _joined([second & 63, third >> 4 | second >> 6 << 4])
  codes = _planes(blocks[:, -128:], 4, 32)
  if has_fifth_bit:
    codes |= _planes(blocks[:, 16:48], 1, 32) << 4
  return codes, _half(blocks, 0).astype("f4") * scales, -_half(blocks, 2).astype("f4") * minima


def _q6(blocks: Array) -> Fields:
  codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
  return codes, _half(blocks, 208).astype("f4") * blocks[:, 192:208].view(np.int8), None


def _q2(blocks: Array) -> Fields:
  both = blocks[:, :16]
  scale, minimum = (_half(blocks, at).astype("f4") for at in (80, 82))
  return _planes(blocks[:, 16:80], 2, 32), scale * (both & 15), -minimum * (both >> 4)


def _q3(blocks: Array) -> Fields:
  codes = _planes(blocks[:, 32:96], 2, 32) | _planes(blocks[:, :32], 1, 32) << 2
  scales = _planes(blocks[:, 96:104], 4, 8) | _planes(blocks[:, 104:108], 2, 4) << 4
  return codes, _half(blocks, 108).astype("f4") * (scales - np.float32(32)), None


def _iq4_xs(blocks: Array) -> Fields:
  scales = _planes(blocks[:, 4:8], 4, 1) | _planes(blocks[:, 2:4], 2, 1) << 4
  return (
    _planes(blocks[:, 8:], 4, 16),
    _half(blocks, 0).astype("f4") * (scales - np.float32(32)),
    None,
  )


# The types that are held in their own blocks.
LOSSLESS: dict[str, tuple[Format, Callable[[Array], Fields]]] = {
  "Q4_0": (Format(4, 32, "centred"), _plain),
  "Q4_1": (Format(4, 32), functools.partial(_plain, has_bias=True)),
  "Q5_0": (Format(5, 32, "centred"), functools.partial(_plain, has_fifth_bit=True)),
  "Q5_1": (Format(5, 32), functools.partial(_plain, has_bias=True, has_fifth_bit=True)),
  "Q8_0": (Format(8, 32, "centred"), _q8),
  "Q2_K": (Format(2, 16), _q2),
  "Q3_K": (Format(3, 16, "centred"), _q3),
  "Q4_K": (Format(4, 32), _k_quant),
  "Q5_K": (Format(5, 32), functools.partial(_k_quant, has_fifth_bit=True)),
  "Q6_K": (Format(6, 16, "centred"), _q6),
  "IQ4_NL": (Format(4, 32, "iq4"), _plain),
  "IQ4_XS": (Format(4, 32, "iq4"), _iq4_xs),
}
