"""The table of GGUF's block types: ids, sizes, and each one's plain form in NumPy or JAX.

The kernels take their ids and sizes from `TYPES`, and have a struct of the same name for each.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np

Array = Any  # NumPy's or JAX's
Fields = tuple[Array, Array, Array | None]  # each block's codes, scales and biases


class BlockType(NamedTuple):
  number: int  # in a file's header
  values: int  # in a block
  size: int  # of a block, in bytes
  format: tuple[int, int, str]  # of the codes that `fields` gives: bits, group (at most 32), levels
  fields: Callable[[Array], Fields]  # of blocks [N, size]
  book: str | None = None  # the type whose code book it indexes


@functools.cache
def code_book(name: str) -> np.ndarray:
  """The `gguf` library's: a row of 4 or 8 small integers for each index."""
  quantiser = getattr(gguf.quants, name)
  quantiser.init_grid()
  return quantiser.grid[0, 0].astype(np.int8)


IQ4_LEVELS = gguf.quants.IQ4_NL.kvalues
DOUBLED_FP4_LEVELS = np.array(gguf.quants.MXFP4.kvalues, np.int8)
_EVEN_SIGNS = np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8)  # 7 sign bits, with the eighth


def _half(blocks: Array, at: int) -> Array:
  return blocks[:, at : at + 2].view(np.float16)


def _scale(blocks: Array, at: int = 0) -> Array:
  return _half(blocks, at).astype(np.float32)


def _joined(parts: list[Array], axis: int = 1) -> Array:
  return parts[0].__array_namespace__().concat(parts, axis=axis)


def _by_block(array: Array) -> Array:
  return array.reshape(len(array), np.prod(array.shape[1:]))


def _looked_up(table: np.ndarray, indices: Array) -> Array:
  return _by_block(indices.__array_namespace__().asarray(table)[indices])


def _planes(data: Array, bits: int, run: int) -> Array:
  """GGUF spreads codes: of each `run` bytes, the lowest bits come first, then the next lowest."""
  runs = data.reshape(len(data), data.shape[1] // run, run)
  return _by_block(_joined([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], axis=2))


def _lowest_fields(words: Array, bits: int) -> Array:
  """Four of each word."""
  shifts = np.arange(0, 4 * bits, bits, dtype=words.dtype)
  return _by_block(words[..., None] >> shifts & 2**bits - 1)


def _of_levels(levels: Array, scales: Array) -> Fields:
  """Signed bytes as centred 8-bit codes."""
  return levels.view(np.uint8) ^ 128, scales, None


def _odd(small: Array) -> Array:
  return 2 * small.astype(np.float32) + 1


def _nibbles(blocks: Array, has_bias: bool = False, has_fifth_bit: bool = False) -> Fields:
  codes = _planes(blocks[:, -16:], 4, 16)
  if has_fifth_bit:
    codes |= _planes(blocks[:, -20:-16], 1, 1) << 4
  return codes, _half(blocks, 0), _half(blocks, 2) if has_bias else None


def _q8_0(blocks: Array) -> Fields:
  return _of_levels(blocks[:, 2:], _half(blocks, 0))


def _q2_0(blocks: Array) -> Fields:
  return _of_levels(_planes(blocks[:, 2:], 2, 1) - 1, _half(blocks, 0).repeat(2, 1))


def _mxfp4(blocks: Array) -> Fields:
  scales = _looked_up(np.exp2(np.arange(-128, 128)).astype(np.float32), blocks[:, :1])
  return _of_levels(_looked_up(DOUBLED_FP4_LEVELS, _planes(blocks[:, 1:], 4, 16)), scales)


def _nvfp4(blocks: Array) -> Fields:
  scales = _looked_up(gguf.quants.NVFP4.ue4m3_to_fp32(np.arange(256)).astype("f4"), blocks[:, :4])
  return _of_levels(_looked_up(DOUBLED_FP4_LEVELS, _planes(blocks[:, 4:], 4, 8)), scales)


def _tq1_0(blocks: Array) -> Fields:
  """A byte is a fraction, whose digits in base 3 are the codes."""
  runs = (blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)
  shifted = _joined([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)])
  codes = (3 * shifted.astype(np.uint16) >> 8).astype(np.uint8)
  return _of_levels(codes - 1, _half(blocks, 52).repeat(8, 1))


def _tq2_0(blocks: Array) -> Fields:
  return _of_levels(_planes(blocks[:, :64], 2, 32) - 1, _half(blocks, 64).repeat(8, 1))


def _affine_k(blocks: Array, has_fifth_bit: bool = False) -> Fields:
  """Eight groups, whose 6-bit scales and minima are packed into 12 bytes."""
  first = blocks[:, 4:8]
  second = blocks[:, 8:12]
  third = blocks[:, 12:16]
  scales = _joined([first & 63, third & 15 | first >> 6 << 4])
  minima = _joined([second & 63, third >> 4 | second >> 6 << 4])
  codes = _planes(blocks[:, -128:], 4, 32)
  if has_fifth_bit:
    codes |= _planes(blocks[:, 16:48], 1, 32) << 4
  return codes, _scale(blocks) * scales, -_scale(blocks, 2) * minima


def _q6_k(blocks: Array) -> Fields:
  codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
  return codes, _scale(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _q2_k(blocks: Array) -> Fields:
  both = blocks[:, :16]
  scales = _scale(blocks, 80) * (both & 15)
  return _planes(blocks[:, 16:80], 2, 32), scales, -_scale(blocks, 82) * (both >> 4)


def _q3_k(blocks: Array) -> Fields:
  codes = _planes(blocks[:, 32:96], 2, 32) | _planes(blocks[:, :32], 1, 32) << 2
  scales = _planes(blocks[:, 96:104], 4, 8) | _planes(blocks[:, 104:108], 2, 4) << 4
  return codes, _scale(blocks, 108) * (scales - np.float32(32)), None


def _iq4_xs(blocks: Array) -> Fields:
  scales = _planes(blocks[:, 4:8], 4, 1) | _planes(blocks[:, 2:4], 2, 1) << 4
  return _planes(blocks[:, 8:], 4, 16), _scale(blocks) * (scales - np.float32(32)), None


def _signed_entries(book: str, indices: Array, signs: Array, scales: Array) -> Fields:
  """The book holds magnitudes, and `signs` has a bit for each."""
  factors = 1 - 2 * _planes(signs, 1, 1).view(np.int8)
  return _of_levels(_looked_up(code_book(book), indices) * factors, scales)


def _iq2_xxs(blocks: Array) -> Fields:
  words = blocks[:, 2:].view(np.uint32)
  indices = blocks[:, 2:].reshape(len(blocks), 8, 8)[..., :4]
  signs = _looked_up(_EVEN_SIGNS, _lowest_fields(words[:, 1::2], 7))
  return _signed_entries("IQ2_XXS", indices, signs, _scale(blocks) * _odd(words[:, 1::2] >> 28) / 8)


def _iq2_xs(blocks: Array) -> Fields:
  both = blocks[:, 2:66].view(np.uint16)
  scales = _scale(blocks) * _odd(_planes(blocks[:, 66:], 4, 1)) / 8
  return _signed_entries("IQ2_XS", both & 511, _looked_up(_EVEN_SIGNS, both >> 9), scales)


def _iq2_s(blocks: Array) -> Fields:
  indices = blocks[:, 2:34] | _planes(blocks[:, 66:74], 2, 1).astype(np.uint16) << 8
  scales = _scale(blocks) * _odd(_planes(blocks[:, 74:], 4, 1)) / 8
  return _signed_entries("IQ2_S", indices, blocks[:, 34:66], scales)


def _iq3_xxs(blocks: Array) -> Fields:
  words = blocks[:, 66:].view(np.uint32)
  signs = _looked_up(_EVEN_SIGNS, _lowest_fields(words, 7))
  return _signed_entries("IQ3_XXS", blocks[:, 2:66], signs, _scale(blocks) * _odd(words >> 28) / 4)


def _iq3_s(blocks: Array) -> Fields:
  indices = blocks[:, 2:66] | _planes(blocks[:, 66:74], 1, 1).astype(np.uint16) << 8
  scales = _scale(blocks) * _odd(_planes(blocks[:, 106:], 4, 1))
  return _signed_entries("IQ3_S", indices, blocks[:, 74:106], scales)


def _shifted_entries(indices: Array, is_lowered: Array, scales: Array) -> Fields:
  """Runs of the book's -1, 0 and 1, each run raised or lowered by an eighth."""
  entries = _looked_up(code_book("IQ1_S"), indices)
  shifts = (1 - 2 * is_lowered.astype(np.int8)).repeat(entries.shape[1] // is_lowered.shape[1], 1)
  return _of_levels(8 * entries + shifts, scales / 8)


def _iq1_s(blocks: Array) -> Fields:
  high = blocks[:, 34:].view(np.uint16)
  indices = blocks[:, 2:34] | _lowest_fields(high, 3) << 8
  return _shifted_entries(indices, high >> 15, _scale(blocks) * _odd(high >> 12 & 7))


def _iq1_m(blocks: Array) -> Fields:
  high = _planes(blocks[:, 32:48], 4, 1).astype(np.uint16)
  small = blocks[:, 48:].view(np.uint16)
  # The block's float16 is spread over the highest four bits of those four words.
  bits: Array = sum(small[:, i : i + 1] >> 12 << 4 * i for i in range(4))
  scales = bits.view(np.float16).astype(np.float32) * _odd(_lowest_fields(small, 3))
  return _shifted_entries(blocks[:, :32] | (high & 7) << 8, high >> 3, scales)


_with_bias = functools.partial(_nibbles, has_bias=True)
_q5_0 = functools.partial(_nibbles, has_fifth_bit=True)
_q5_1 = functools.partial(_with_bias, has_fifth_bit=True)
_q5_k = functools.partial(_affine_k, has_fifth_bit=True)

TYPES = {
  "Q4_0": BlockType(2, 32, 18, (4, 32, "centred"), _nibbles),
  "Q4_1": BlockType(3, 32, 20, (4, 32, "unsigned"), _with_bias),
  "Q5_0": BlockType(6, 32, 22, (5, 32, "centred"), _q5_0),
  "Q5_1": BlockType(7, 32, 24, (5, 32, "unsigned"), _q5_1),
  "Q8_0": BlockType(8, 32, 34, (8, 32, "centred"), _q8_0),
  "Q2_K": BlockType(10, 256, 84, (2, 16, "unsigned"), _q2_k),
  "Q3_K": BlockType(11, 256, 110, (3, 16, "centred"), _q3_k),
  "Q4_K": BlockType(12, 256, 144, (4, 32, "unsigned"), _affine_k),
  "Q5_K": BlockType(13, 256, 176, (5, 32, "unsigned"), _q5_k),
  "Q6_K": BlockType(14, 256, 210, (6, 16, "centred"), _q6_k),
  "IQ2_XXS": BlockType(16, 256, 66, (8, 32, "centred"), _iq2_xxs, "IQ2_XXS"),
  "IQ2_XS": BlockType(17, 256, 74, (8, 16, "centred"), _iq2_xs, "IQ2_XS"),
  "IQ3_XXS": BlockType(18, 256, 98, (8, 32, "centred"), _iq3_xxs, "IQ3_XXS"),
  "IQ1_S": BlockType(19, 256, 50, (8, 32, "centred"), _iq1_s, "IQ1_S"),
  "IQ4_NL": BlockType(20, 32, 18, (4, 32, "iq4"), _nibbles),
  "IQ3_S": BlockType(21, 256, 110, (8, 32, "centred"), _iq3_s, "IQ3_S"),
  "IQ2_S": BlockType(22, 256, 82, (8, 16, "centred"), _iq2_s, "IQ2_S"),
  "IQ4_XS": BlockType(23, 256, 136, (4, 32, "iq4"), _iq4_xs),
  "IQ1_M": BlockType(29, 256, 56, (8, 16, "centred"), _iq1_m, "IQ1_S"),
  "TQ1_0": BlockType(34, 256, 54, (8, 32, "centred"), _tq1_0),
  "TQ2_0": BlockType(35, 256, 66, (8, 32, "centred"), _tq2_0),
  "MXFP4": BlockType(39, 32, 17, (8, 32, "centred"), _mxfp4),
  "NVFP4": BlockType(40, 64, 36, (8, 16, "centred"), _nvfp4),
  "Q2_0": BlockType(42, 64, 18, (8, 32, "centred"), _q2_0),
}
