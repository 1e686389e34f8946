"""How a matrix is stored: the format of its codes, and the `Form` of `kernels/formats/form.h`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fnx.kernels.formats import table
from fnx.kernels.formats.gguf_types import IQ4_LEVELS
from fnx.storage.extents import Extents


@dataclasses.dataclass(frozen=True)
class Format:
  bits: int
  group: int  # consecutive inputs that share a scale
  levels: str = "unsigned"  # what a code stands for: also "centred", "fp8", "fp4" or "iq4"

  @functools.cached_property
  def table(self) -> np.ndarray:
    codes = np.arange(2**self.bits).astype(np.uint8)
    by_name: dict[str, Any] = {
      "unsigned": codes,
      "centred": codes - np.float32(2 ** (self.bits - 1)),
      "fp8": codes.view(ml_dtypes.float8_e4m3fn),
      "fp4": codes.view(ml_dtypes.float4_e2m1fn),
      "iq4": np.array(IQ4_LEVELS),
    }
    return by_name[self.levels].astype(np.float32)


_NO_CODES = Format(0, 1)


class Form(NamedTuple):
  shape: tuple[int, ...]
  row_bytes: int
  encoding: str  # "plain", "packed" or a GGUF type
  floats: str  # the dtype of plain values, or else of packed codes' scales and biases
  rounds_inputs: bool = False
  format: Format = _NO_CODES
  rows_per_scale: int = 1
  groups_per_scale: int = 1
  offsets: str = "biases"
  parts: int = 1

  def in_files(self, parts: Extents) -> "Form":
    """Of a mapped stack, each of whose experts lies in parts like these."""
    first = parts[0]
    form = self._replace(
      rows_per_scale=first.rows_per_scale, groups_per_scale=first.groups_per_scale, parts=len(parts)
    )
    if first.scales and first.biases and first.biases.dtype.name in table.OFFSETS:
      # Once loaded, zero points are biases, and both they and the scales are float32.
      return form._replace(floats=first.scales.dtype.name, offsets=first.biases.dtype.name)
    return form

  @property
  def fields(self) -> np.ndarray:
    numbers = (
      *(1, *self.shape)[-3:],
      self.row_bytes,
      table.ENCODINGS[self.encoding],
      float_number(self.floats),
      self.rounds_inputs,
      self.format.bits,
      self.format.group,
      list(table.LEVELS).index(self.format.levels),
      self.rows_per_scale,
      self.groups_per_scale,
      list(table.OFFSETS).index(self.offsets),
      self.parts,
    )
    return np.array(numbers, np.int64)


def float_number(dtype: Any) -> int:
  return list(table.FLOATS).index(np.dtype(dtype).name)
