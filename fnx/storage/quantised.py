"""The type that every quantised layout becomes."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from fnx.errors import FnxError, check_choice
from fnx.kernels.formats import table
from fnx.storage import affine
from fnx.storage.forms import Form, Format

INTEGER_LEVELS = ("unsigned", "centred")
LEAVES = ("codes", "scales", "biases", "row_scales")


@dataclasses.dataclass(frozen=True, eq=False)
class Quantised(metaclass=abc.ABCMeta):  # so that `Concatenated` can count as one
  """A matrix [..., out, in] whose values are level(code) * scale * row scale + bias.

  `np.asarray` gives them in float32. Indexing takes rows, and keeps them quantised.
  """

  codes: Any  # uint8 [..., out, in * bits / 8], lowest bits first
  scales: Any  # [..., out, in / group]
  biases: Any  # the same, or None
  row_scales: Any  # float32 [..., out, 1], or None
  format: Format
  dtype: Any = np.dtype(np.float32)  # noqa: RUF009 (immutable); what a matmul rounds to
  runs: ClassVar[tuple[int, ...]] = ()  # the order of its columns, if it is not the usual one

  @classmethod
  def of(cls, values: np.ndarray, bits: int, group: int) -> Self:
    """Affine codes with bfloat16 scales and biases. This loses precision."""
    codes, scales, biases = affine.quantise(values, bits, group)
    return cls(affine.pack(codes, bits), scales, biases, None, Format(bits, group))

  @classmethod
  def from_codes(cls, codes: Any, scales: Any, biases: Any = None, *, bits: int) -> "Quantised":
    """The matrix code * scale + bias, from integers [..., out, in] and factors [..., out, groups].

    Codes are signed without `biases`, and begin at 0 with them. Factors keep a 16-bit dtype.
    """
    check_choice("bits", bits, affine.WIDTHS)
    codes = np.asarray(codes)
    least = -(2 ** (bits - 1)) if biases is None else 0
    most = least + 2**bits - 1
    if codes.ndim < 2 or not codes.size or codes.shape[-1] % 8:
      raise FnxError(f"codes must have rows of a multiple of 8, not the shape {list(codes.shape)}")
    if not ((codes >= least) & (codes <= most) & (codes == np.rint(codes))).all():
      raise FnxError(f"these codes must be whole numbers from {least} to {most}")
    scales = _factors("scales", scales, codes.shape)
    if (
      biases is not None
      and (biases := _factors("biases", biases, codes.shape)).shape != scales.shape
    ):
      raise FnxError(f"biases must have the shape of the scales, {list(scales.shape)}")
    format_ = Format(bits, codes.shape[-1] // scales.shape[-1], "centred" if least else "unsigned")
    packed = affine.pack((codes.astype(np.int16) - least).astype(np.uint8), bits)
    return Quantised(packed, scales, biases, None, format_)

  @property
  def shape(self) -> tuple[int, ...]:
    return *self.scales.shape[:-1], self.scales.shape[-1] * self.format.group

  @property
  def format_name(self) -> str:
    return f"{self.format.bits}-bit {self.format.levels}, groups of {self.format.group}"

  @property
  def leaves(self) -> dict[str, Any]:
    return {name: leaf for name in LEAVES if (leaf := getattr(self, name)) is not None}

  @property
  def kind(self) -> tuple[Any, ...]:
    """Matrices of one kind can be stacked as they are."""
    return self.format, *((name, leaf.dtype) for name, leaf in self.leaves.items())

  def with_leaves(self, **leaves: Any) -> Self:
    return dataclasses.replace(self, **leaves)

  def map(self, change: Callable[[Any], Any]) -> Self:
    return self.with_leaves(**{name: change(leaf) for name, leaf in self.leaves.items()})

  def fields(self, unpack: Callable[[Any, int], Any] = affine.unpack) -> tuple[Any, Any, Any]:
    """A code for each value, the scales and the biases. `unpack` takes bytes and a width."""
    return unpack(self.codes, self.format.bits), self.scales, self.biases

  def unpacked(self) -> "Quantised":
    """With codes, scales and biases in arrays of their own, as they are here already."""
    return self

  def for_kernels(self) -> tuple[list[Any], Form]:
    """Its data, scales, biases and row scales, with None for any that it lacks, and their form."""
    factors = [self.scales, self.biases]
    dtypes = {leaf.dtype.name for leaf in factors if leaf is not None}
    if len(dtypes) > 1 or dtypes.pop() not in table.FLOATS:
      factors = [None if leaf is None else leaf.astype(np.float32) for leaf in factors]
    row_bytes = self.shape[-1] * self.format.bits // 8
    rounds = self.dtype != np.float32
    form = Form(self.shape, row_bytes, "packed", factors[0].dtype.name, rounds, self.format)
    return [self.codes, *factors, self.row_scales], form

  def astype(self, dtype: Any) -> Self:
    return dataclasses.replace(self, dtype=np.dtype(dtype))

  def __len__(self) -> int:
    return self.shape[0]

  def __getitem__(self, index: Any) -> Self:
    return self.map(lambda leaf: leaf[index])

  def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    host = self.map(np.asarray)
    format_ = self.format
    codes, scales, biases = host.fields()
    codes = codes.reshape(*scales.shape, format_.group)
    values = codes.astype(np.float32) if format_.levels == "unsigned" else format_.table[codes]
    values *= scales.astype(np.float32)[..., None]
    if host.row_scales is not None:
      values *= host.row_scales[..., None]
    if biases is not None:
      values += biases.astype(np.float32)[..., None]
    return np.asarray(values.reshape(self.shape), dtype)


def _factors(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
  factors = np.array(given)
  if factors.shape[:-1] != shape[:-1] or not factors.size or shape[-1] % factors.shape[-1]:
    raise FnxError(f"{name} {list(factors.shape)} must cut codes {list(shape)} into equal groups")
  factors = factors if factors.dtype.name in table.FLOATS else factors.astype(np.float32)
  if not np.isfinite(factors).all():
    raise FnxError(f"{name} must be finite")
  return factors


Values = np.ndarray | Quantised


def are_alike(samples: Sequence[Values]) -> bool:
  return len({each.kind if isinstance(each, Quantised) else each.dtype for each in samples}) == 1


def unifier(samples: Sequence[Values]) -> Callable[[Values], Values]:
  """A function that brings matrices like these to one kind, without loss."""
  if are_alike(samples):
    return lambda values: values
  samples = [each.unpacked() if isinstance(each, Quantised) else each for each in samples]
  if are_alike(samples):
    return lambda values: values.unpacked()  # type: ignore[union-attr]
  coded = [s for s in samples if isinstance(s, Quantised) and s.format.levels in INTEGER_LEVELS]
  if len(coded) < len(samples):
    return lambda values: np.asarray(values, np.float32)
  format_ = Format(max(s.format.bits for s in coded), math.gcd(*(s.format.group for s in coded)))
  dtypes = {sample.scales.dtype for sample in coded}
  return functools.partial(_widened, format_, dtypes.pop() if len(dtypes) == 1 else np.float32)


def _widened(format_: Format, dtype: Any, values: Any) -> Quantised:
  values = values.unpacked()
  own = values.format
  scales = values.scales.astype(np.float32)
  biases = scales * own.table[0] if values.biases is None else values.biases
  codes = affine.pack(affine.unpack(values.codes, own.bits), format_.bits)
  scales, biases = (
    x.astype(dtype).repeat(own.group // format_.group, -1) for x in (scales, biases)
  )
  return Quantised(codes, scales, biases, None, format_)


def joined(parts: Sequence[Any], axis: int = 0) -> Values:
  """Concatenates matrices of one kind."""
  if len(parts) == 1:
    return parts[0]
  if not isinstance(parts[0], Quantised):
    return np.concatenate(parts, axis)
  leaves: dict[str, Any] = {
    name: np.concatenate([p.leaves[name] for p in parts], axis) for name in parts[0].leaves
  }
  return parts[0].with_leaves(**leaves)
