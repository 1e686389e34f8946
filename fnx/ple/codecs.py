"""How a row's values are stored. A *record* is a row's bytes: its parts, one after another."""

import dataclasses
from typing import Any

import ml_dtypes
import numpy as np

from fnx.errors import FnxError, check_choice
from fnx.storage import affine

Parts = dict[str, tuple[np.dtype, int]]  # each part's dtype, and its elements per row


@dataclasses.dataclass(frozen=True)
class Codec:
  width: int

  @property
  def parts(self) -> Parts:
    raise NotImplementedError

  def decode(self, records: np.ndarray) -> np.ndarray:
    """Maps records [N, record_bytes] to float32 [N, width]."""
    raise NotImplementedError

  @property
  def record_bytes(self) -> int:
    return sum(dtype.itemsize * count for dtype, count in self.parts.values())

  def split(self, records: np.ndarray) -> dict[str, np.ndarray]:
    """Each part of records [N, record_bytes], in its own dtype."""
    parts, start = {}, 0
    for name, (dtype, count) in self.parts.items():
      parts[name] = records[:, start : start + dtype.itemsize * count].view(dtype)
      start += dtype.itemsize * count
    return parts


@dataclasses.dataclass(frozen=True)
class Floats(Codec):
  dtype: str
  scale: float = 1.0  # FP8 tables have one for all their rows

  @property
  def parts(self) -> Parts:
    return {"weight": (np.dtype(self.dtype), self.width)}

  def decode(self, records: np.ndarray) -> np.ndarray:
    values = records.view(self.dtype).astype(np.float32)
    return values if self.scale == 1 else values * np.float32(self.scale)


@dataclasses.dataclass(frozen=True)
class Affine(Codec):
  bits: int
  group: int
  dtype: str = "bfloat16"  # of scales and biases
  rounded: bool = False  # MTPLX rounds decoded rows to bfloat16

  def __post_init__(self) -> None:
    check_choice("bits", self.bits, affine.WIDTHS)
    if self.group < 1 or self.width % self.group or self.width * self.bits % 32:
      raise FnxError(
        f"rows of {self.width} values cannot be stored as {self.bits}-bit codes in groups of"
        f" {self.group}: a row must hold whole groups and whole 32-bit words"
      )

  @property
  def parts(self) -> Parts:
    per_group = np.dtype(self.dtype), self.width // self.group
    words = np.dtype(np.uint32), self.width * self.bits // 32
    return {"weight": words, "scales": per_group, "biases": per_group}

  def fields(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Codes, scales and biases."""
    words, scales, biases = self.split(records).values()
    return affine.unpack(words.view(np.uint8), self.bits), scales, biases

  def decode(self, records: np.ndarray) -> np.ndarray:
    values = affine.dequantise(*self.fields(records))
    return values.astype(ml_dtypes.bfloat16).astype(np.float32) if self.rounded else values

  def encode(self, values: np.ndarray) -> np.ndarray:
    codes, scales, biases = affine.quantise(values, self.bits, self.group)
    parts = affine.pack(codes, self.bits), scales.view(np.uint8), biases.view(np.uint8)
    return np.concatenate(parts, axis=1)


# These names, and the fields of each class, are stored in packed tables.
_KINDS: dict[str, type[Codec]] = {"floats": Floats, "affine": Affine}


def to_json(codec: Codec) -> dict[str, Any]:
  kind = next(name for name, kind in _KINDS.items() if type(codec) is kind)
  return {"kind": kind, **dataclasses.asdict(codec)}


def from_json(fields: dict[str, Any]) -> Codec:
  return _KINDS[fields["kind"]](**{key: value for key, value in fields.items() if key != "kind"})
