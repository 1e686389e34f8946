"""Launching a kernel from JAX: its struct of arguments is filled from a list, field by field."""

import dataclasses
import struct
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from fnx.ops.cuda.library import Library
from fnx.storage.forms import float_number

THREADS = 256  # in a block
MULTIPROCESSORS = 132  # of an H100. It shapes sums, so it is the same on every card.
SHARED_BYTES = 48 * 1024


@dataclasses.dataclass(frozen=True)
class Output:
  shape: tuple[int, ...]
  dtype: Any = np.float32
  starts_as: jax.Array | None = None  # an input that is changed in place


def pieces(count: int, size: int) -> int:
  return -(-count // size)


def floats(array: Any) -> tuple[Any, np.int64]:
  """The fields of `Floats`. Caches hold bfloat16 as uint16, and integers pass as float32."""
  name = np.dtype(array.dtype).name
  name = {"uint16": "bfloat16", "int32": "float32", "uint32": "float32"}.get(name, name)
  return array, np.int64(float_number(name))


def launch(library: Library, kernel: str, blocks: int, fields: Iterable[Any]) -> list[jax.Array]:
  """Returns an array for each `Output` among the fields.

  An array or an `Output` is a pointer, and None a null one. Python's numbers take 32 bits, and
  NumPy's integers 64.
  """
  layout = "@"
  values = []
  inputs: list[Any] = []
  outputs: list[Output] = []
  input_words = []
  output_words = []
  aliases = {}
  for field in fields:
    if isinstance(field, int | float | np.int64):
      layout += {int: "i", float: "f", np.int64: "q"}[type(field)]
      values.append(field)
      continue
    layout += "q"
    values.append(0)
    word = struct.calcsize(layout) // 8 - 1
    if isinstance(field, Output):
      if field.starts_as is not None:
        aliases[len(inputs)] = len(outputs)
        inputs.append(field.starts_as)
      output_words.append((word, len(outputs)))
      outputs.append(field)
    elif field is not None:
      input_words.append((word, len(inputs)))
      inputs.append(field)
  pointers = input_words + [(word, len(inputs) + number) for word, number in output_words]
  call = jax.ffi.ffi_call(
    library.target("launch"),
    [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs],
    vmap_method="sequential",
    input_output_aliases=aliases,
  )
  words = np.frombuffer(struct.pack(layout + "0q", *values), np.int64)
  attributes = {"words": words, "pointers": np.ravel(pointers), "blocks": np.int64(blocks)}
  return list(call(*inputs, kernel=kernel, **attributes))
