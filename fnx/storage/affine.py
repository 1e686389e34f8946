"""Affine quantisation as MLX stores it: value = scale * code + bias, lowest bits first."""

from typing import Any

import ml_dtypes
import numpy as np

from fnx.errors import FnxError

WIDTHS = (2, 3, 4, 5, 6, 8)


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
  """Maps bytes [..., N * bits / 8] to codes [..., N]."""
  words = packed
  per_word = 8 // bits
  if 8 % bits:  # eight codes fill a whole number of bytes
    count = packed.shape[-1] // bits
    per_word = 8
    padded = np.zeros((*packed.shape[:-1], count, 8), np.uint8)
    padded[..., :bits] = packed.reshape(*packed.shape[:-1], count, bits)
    words = padded.view(np.uint64)[..., 0]
  codes = np.empty((*words.shape, per_word), np.uint8)
  for i in range(per_word):
    codes[..., i] = words >> i * bits & 2**bits - 1
  return codes.reshape(*packed.shape[:-1], words.shape[-1] * per_word)


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
  per_word = 8 if 8 % bits else 8 // bits
  dtype: Any = np.uint64 if 8 % bits else np.uint8
  words = np.zeros((*codes.shape[:-1], codes.shape[-1] // per_word), dtype)
  for i in range(per_word):
    words |= codes[..., i::per_word].astype(dtype) << i * bits
  used = words[..., None].view(np.uint8)[..., : per_word * bits // 8]
  return used.reshape(*codes.shape[:-1], codes.shape[-1] * bits // 8)


def quantise(values: np.ndarray, bits: int, group: int) -> tuple[np.ndarray, ...]:
  """Codes, and bfloat16 scales and biases that span each group's range."""
  groups = np.asarray(values, np.float32).reshape(
    *values.shape[:-1], values.shape[-1] // group, group
  )
  low = groups.min(-1)
  high = groups.max(-1)
  top = 2**bits - 1
  if not (np.isfinite(low).all() and np.isfinite(high).all()):
    raise FnxError("a value is NaN or infinite, so it cannot be quantised")
  biases = low.astype(ml_dtypes.bfloat16)
  scales = ((high - biases.astype(np.float32)) / top).astype(ml_dtypes.bfloat16)
  # Codes are chosen for the rounded scale and bias, since those are what decoding sees.
  steps = np.where(scales == 0, 1, scales.astype(np.float32))
  codes = (groups - biases.astype(np.float32)[..., None]) / steps[..., None]
  codes = np.clip(np.rint(codes, out=codes), 0, top, out=codes).astype(np.uint8)
  return codes.reshape(values.shape), scales, biases
