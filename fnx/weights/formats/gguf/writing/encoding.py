"""Each tensor's type, and its bytes in that type."""

import fnmatch
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gguf
import numpy as np

from fnx.errors import FnxError, check_choice
from fnx.storage import gguf_blocks
from fnx.storage.gguf_blocks import BlockQuantised
from fnx.storage.quantised import Quantised, Values
from fnx.weights.formats.gguf.writing.tensors import Stored

# Those that the `gguf` library can encode.
WRITABLE = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4", "TQ2_0", "TQ1_0")
_OF_FLOATS = {dtype: kind for kind, dtype in gguf_blocks.FLOATS.items()}
# By levels, bits and whether there are biases: the types that hold the same codes.
_OF_CODES = {
  ("centred", 8, False): "Q8_0",
  ("centred", 4, False): "Q4_0",
  ("unsigned", 4, True): "Q4_1",
}
_BLOCK = 32  # the values in one of those types' blocks


def types_of(
  tensors: Sequence[Stored], wanted: Mapping[str, str], dtype: np.dtype
) -> dict[str, str]:
  """By name. A matrix gets the first wanted type that matches it and fits its rows, or its own."""
  for kind in wanted.values():
    check_choice("a GGUF type to write", kind, WRITABLE)
  kinds = {}
  used = set()
  misfits = []
  for tensor in tensors:
    matching = [x for x in wanted if tensor.may_be_narrow and _matches(x, tensor.name)]
    fitting = [x for x in matching if not tensor.shape[-1] % gguf_blocks.block_size(wanted[x])[0]]
    used.update(fitting[:1])
    misfits += [tensor.name] * bool(matching and not fitting)
    kinds[tensor.name] = wanted[fitting[0]] if fitting else _usual_type(tensor, dtype)
    if tensor.edits and kinds[tensor.name] not in WRITABLE:
      raise FnxError(
        f"edited rows cannot be encoded as {kinds[tensor.name]};"
        f" give the table another type, as in --types={tensor.name.removesuffix('.weight')}=Q8_0"
      )
  if idle := [pattern for pattern in wanted if pattern not in used]:
    raise FnxError(
      f"{idle[0]}={wanted[idle[0]]} applies to no tensor: it must match a matrix that no earlier"
      " pattern has taken, and whose rows are whole blocks of that type"
    )
  if misfits:
    logging.getLogger("fnx").warning(
      "%d tensors, such as %s, keep their type: their rows are not whole blocks.",
      len(misfits),
      misfits[0],
    )
  return kinds


def nbytes(tensor: Stored, kind: str) -> int:
  values, size = gguf_blocks.block_size(kind)
  return tensor.matrix.rows * tensor.matrix.columns // values * size


def pieces(tensor: Stored, kind: str) -> Iterator[np.ndarray]:
  """Its bytes, some megabytes at a time."""
  for first, stop in tensor.matrix.spans(0, tensor.matrix.rows):
    data = _encoded(tensor.name, tensor.matrix.read(first, stop), kind)
    if edits := tensor.edits:
      inside = slice(*edits.ids.searchsorted([first, stop]))
      if len(ids := edits.ids[inside]):
        data = data.copy()
        data[ids - first] = _encoded(tensor.name, edits.values[inside], kind)
    yield np.ascontiguousarray(data)


def _matches(pattern: str, name: str) -> bool:
  stem = name.removesuffix(".weight")
  names = name, stem, re.sub(r"^blk\.\d+\.", "", stem)
  return any(fnmatch.fnmatchcase(each, pattern) for each in names)


def _usual_type(tensor: Stored, dtype: np.dtype) -> str:
  if not tensor.may_be_narrow:
    return "F32"
  return _own_type(tensor.matrix.empty) or _OF_FLOATS[dtype]


def _own_type(values: Any) -> str | None:
  """The one that holds these values as they are, if any does."""
  if not isinstance(values, Quantised):
    return _OF_FLOATS.get(values.dtype)
  if isinstance(values, BlockQuantised):
    return None if values.runs else values.gguf_type
  format_ = values.format
  factors = [leaf for name, leaf in values.leaves.items() if name != "codes"]
  if format_.group % _BLOCK or any(leaf.dtype != np.float16 for leaf in factors):
    return None
  return _OF_CODES.get((format_.levels, format_.bits, values.biases is not None))


def _encoded(name: str, values: Values, kind: str) -> np.ndarray:
  """Bytes [rows, row size]."""
  if _own_type(values) != kind:
    return _quantised(name, np.asarray(values, np.float32), kind)
  if isinstance(values, BlockQuantised):
    return values.blocks
  if isinstance(values, Quantised):
    return _repacked(values)
  return np.ascontiguousarray(values).view(np.uint8)


def _quantised(name: str, values: np.ndarray, kind: str) -> np.ndarray:
  with np.errstate(all="ignore"):
    data = gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)
    is_sound = np.isfinite(values).all() and np.isfinite(gguf_blocks.decode(kind, data)).all()
  if not is_sound:
    raise FnxError(f"tensor {name} holds a value that is not finite, or too large for {kind}")
  return data


def _repacked(values: Quantised) -> np.ndarray:
  codes, *factors = values.fields()
  codes = codes.reshape(len(codes), -1, _BLOCK)
  repeats = values.format.group // _BLOCK
  heads = [x.repeat(repeats, 1)[..., None].view(np.uint8) for x in factors if x is not None]
  half = _BLOCK // 2
  body = codes ^ 0x80 if values.format.bits == 8 else codes[..., :half] | codes[..., half:] << 4
  return np.concatenate([*heads, body], axis=2).reshape(len(codes), -1)
