"""How a row's values are stored. A *record* is a row's bytes: its parts, one after another."""

import dataclasses
from typing import Annotated, Any, Literal

import ml_dtypes
import numpy as np
import pydantic

from fnx.errors import FnxError, check_choice
from fnx.storage import affine, gguf_blocks, small_floats
from fnx.storage.forms import Format
from fnx.storage.quantised import Quantised
from fnx.validation.json_files import Fields

Parts = dict[str, tuple[np.dtype, int]]  # each part's dtype, and its elements per row


@dataclasses.dataclass(frozen=True)
class RowFormat:
  width: int

  @property
  def parts(self) -> Parts:
    raise NotImplementedError

  def decode(self, records: np.ndarray) -> np.ndarray:
    """Maps records [N, record_bytes] to float32 [N, width]."""
    raise NotImplementedError

  def encode(self, values: np.ndarray) -> np.ndarray:
    raise NotImplementedError

  @property
  def record_bytes(self) -> int:
    return sum(dtype.itemsize * count for dtype, count in self.parts.values())

  def split(self, records: np.ndarray) -> dict[str, np.ndarray]:
    """Each part of records [N, record_bytes], in its own dtype."""
    parts = {}
    start = 0
    for name, (dtype, count) in self.parts.items():
      parts[name] = records[:, start : start + dtype.itemsize * count].view(dtype)
      start += dtype.itemsize * count
    return parts


@dataclasses.dataclass(frozen=True)
class Floats(RowFormat):
  dtype: str
  scale: float = 1.0  # FP8 tables have one for all their rows

  @property
  def parts(self) -> Parts:
    return {"weight": (np.dtype(self.dtype), self.width)}

  def decode(self, records: np.ndarray) -> np.ndarray:
    values = records.view(self.dtype).astype(np.float32)
    return values if self.scale == 1 else values * np.float32(self.scale)

  def encode(self, values: np.ndarray) -> np.ndarray:
    return (values / np.float32(self.scale)).astype(self.dtype).view(np.uint8)


@dataclasses.dataclass(frozen=True)
class Affine(RowFormat):
  bits: int
  group: int
  dtype: str = "bfloat16"  # of scales and biases
  rounded: bool = False  # MTPLX decodes in bfloat16, which rounds the product and the sum
  scale: float = 1.0  # oMLX keeps one more for all rows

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
    values = self._unscaled(records)
    return values if self.scale == 1 else values * np.float32(self.scale)

  def _unscaled(self, records: np.ndarray) -> np.ndarray:
    words, scales, biases = self.split(records).values()
    rows = Quantised(words.view(np.uint8), scales, biases, None, Format(self.bits, self.group))
    if not self.rounded:
      return np.asarray(rows)
    products = np.asarray(dataclasses.replace(rows, biases=None), ml_dtypes.bfloat16)
    sums = products.astype(np.float32) + biases.astype(np.float32).repeat(self.group, 1)
    return sums.astype(ml_dtypes.bfloat16).astype(np.float32)

  def encode(self, values: np.ndarray) -> np.ndarray:
    codes, scales, biases = affine.quantise(values / np.float32(self.scale), self.bits, self.group)
    parts = affine.pack(codes, self.bits), scales.view(np.uint8), biases.view(np.uint8)
    return np.concatenate(parts, axis=1)


@dataclasses.dataclass(frozen=True)
class Nvfp4(RowFormat):
  scale: float

  @property
  def parts(self) -> Parts:
    scales = np.dtype(ml_dtypes.float8_e4m3fn), self.width // 16
    return {"weight": (np.dtype(np.uint8), self.width // 2), "weight_scale": scales}

  def decode(self, records: np.ndarray) -> np.ndarray:
    codes, scales = self.split(records).values()
    overall = np.full((len(records), 1), self.scale, np.float32)
    return np.asarray(Quantised(codes, scales, None, overall, Format(4, 16, "fp4")))


@dataclasses.dataclass(frozen=True)
class SmallFloats(RowFormat):
  mode: str  # MLX's name, such as "mxfp4"
  scale: float = 1.0

  @property
  def parts(self) -> Parts:
    format_, _ = small_floats.MODES[self.mode]
    words = np.dtype(np.uint32), self.width * format_.bits // 32
    return {"weight": words, "scales": (np.dtype(np.uint8), self.width // format_.group)}

  def decode(self, records: np.ndarray) -> np.ndarray:
    format_, scale_dtype = small_floats.MODES[self.mode]
    words, scales = self.split(records).values()
    rows = Quantised(words.view(np.uint8), scales.view(scale_dtype), None, None, format_)
    return np.asarray(rows) * np.float32(self.scale)


@dataclasses.dataclass(frozen=True)
class GgufBlocks(RowFormat):
  blocks: str  # GGUF's name for them

  @property
  def parts(self) -> Parts:
    values, size = gguf_blocks.block_size(self.blocks)
    return {"weight": (np.dtype(np.uint8), self.width // values * size)}

  def decode(self, records: np.ndarray) -> np.ndarray:
    return gguf_blocks.decode(self.blocks, records)


# These names, and the fields of each class, are stored in packed tables.
_KINDS: dict[str, type[RowFormat]] = {
  "floats": Floats,
  "affine": Affine,
  "nvfp4": Nvfp4,
  "small_floats": SmallFloats,
  "gguf": GgufBlocks,
}


def to_json(codec: RowFormat) -> dict[str, Any]:
  kind = next(name for name, kind in _KINDS.items() if type(codec) is kind)
  fields = dataclasses.asdict(codec)
  if isinstance(codec, Affine) and codec.scale == 1:
    del fields["scale"]  # packed tables are compared by these fields, and older ones lack it
  return {"kind": kind, **fields}


_Count = Annotated[int, pydantic.Field(ge=1, le=2**20)]


class Described(Fields):
  """What `to_json` wrote."""

  kind: Literal["floats", "affine", "nvfp4", "small_floats", "gguf"]
  width: _Count
  dtype: Literal["bfloat16", "float16", "float32", "float8_e4m3fn"] | None = None
  scale: float | None = None
  bits: _Count | None = None
  group: _Count | None = None
  rounded: bool | None = None
  mode: str | None = None
  blocks: str | None = None


def from_json(described: Described) -> RowFormat:
  fields = described.model_dump(exclude={"kind"}, exclude_none=True)
  return _KINDS[described.kind](**fields)
