"""Launching a kernel from JAX: its struct of arguments is filled field by field, by name."""

import dataclasses
import struct
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from fnx.ops.cuda.library import Library
from fnx.storage.forms import float_number

THREADS = 256  # in a block
MULTIPROCESSORS = 132  # of an H100. It only decides how finely work is shared out.
SHARED_BYTES = 48 * 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Output:
  shape: tuple[int, ...]
  dtype: Any = np.float32
  starts_as: jax.Array | None = None  # an input that is changed in place


def pieces(count: int, size: int) -> int:
  return -(-count // size)


def floats(array: Any) -> dict[str, Any]:
  """The fields of `Floats`. Caches hold bfloat16 as uint16, and integers pass as float32."""
  name = np.dtype(array.dtype).name
  name = {"uint16": "bfloat16", "int32": "float32", "uint32": "float32"}.get(name, name)
  return {"data": array, "type": float_number(name)}


def launch(library: Library, kernel: str, grid: int, /, **fields: Any) -> list[jax.Array]:
  """Runs `grid` blocks. Returns an array for each `Output`, in the order in which they were given.

  A pointer takes an array, an `Output` or None. A struct takes a dict, and an array a list, whose
  missing or None items are left at zero.
  """
  size, layout = library.layouts[kernel]
  words = np.zeros(size // 8, np.int64)
  inputs: list[tuple[int, Any]] = []  # each with the word that points to it
  outputs: list[tuple[int, Output]] = []
  for offset, code, value in _leaves(kernel, layout, fields):
    if code != "P":
      struct.pack_into(code, words.data, offset, value)
    elif value is not None:
      (outputs if isinstance(value, Output) else inputs).append((offset // 8, value))
  aliases = {}
  for number, (word, output) in enumerate(outputs):
    if output.starts_as is not None:
      aliases[len(inputs)] = number
      inputs.append((word, output.starts_as))
  call = jax.ffi.ffi_call(
    library.target("launch"),
    [jax.ShapeDtypeStruct(output.shape, output.dtype) for _, output in outputs],
    vmap_method="sequential",
    input_output_aliases=aliases,
  )
  pointers = np.array([word for word, _ in (*inputs, *outputs)], np.int64)
  arrays = (array for _, array in inputs)
  return list(call(*arrays, kernel=kernel, words=words, pointers=pointers, blocks=np.int64(grid)))


def _leaves(name: str, layout: Any, value: Any) -> Iterator[tuple[int, str, Any]]:
  """Each plain field's offset, its code for `struct`, and its value."""
  if isinstance(layout, str):
    offset, code = layout.split()
    yield int(offset), code, value
  elif isinstance(layout, list):
    for number, item in enumerate(value):
      yield from () if item is None else _leaves(name, layout[number], item)
  elif unmatched := layout.keys() ^ value.keys():
    raise TypeError(f"the fields of {name} and its arguments differ in {sorted(unmatched)}")
  else:
    for field, item in value.items():
      yield from _leaves(f"{name}.{field}", layout[field], item)
