"""Launching a kernel from JAX: its struct of arguments is filled field by field, by name."""

import dataclasses
import functools
import struct
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir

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


@dataclasses.dataclass(frozen=True)
class Launch:
  """All but the arrays. Its buffers are numbered: first the operands, and then the results."""

  library: Library
  kernel: str
  blocks: int
  arguments: bytes = dataclasses.field(repr=False)  # the kernel's struct
  pointers: tuple[tuple[int, int], ...]  # each an offset in the struct, and a buffer
  results: tuple[jax.ShapeDtypeStruct, ...]
  in_place: tuple[tuple[int, int], ...]  # each an operand, and the result that it becomes

  def __call__(self, *operands: Any) -> list[jax.Array]:
    return LAUNCH.bind(*operands, launch=self)


def launch(library: Library, kernel: str, grid: int, /, **fields: Any) -> list[jax.Array]:
  """Runs `grid` blocks. Returns an array for each `Output`, in the order in which they were given.

  A pointer takes an array, an `Output` or None. A struct takes a dict, and an array a list, whose
  missing or None items are left at zero.
  """
  arguments, pointed = packed(library, kernel, **fields)
  inputs = [(offset, x) for offset, x in pointed if not isinstance(x, Output)]
  outputs = [(offset, x) for offset, x in pointed if isinstance(x, Output)]
  in_place = []
  for number, (offset, output) in enumerate(outputs):
    if output.starts_as is not None:
      in_place.append((len(inputs), number))
      inputs.append((offset, output.starts_as))
  pointers = tuple((offset, buffer) for buffer, (offset, _) in enumerate((*inputs, *outputs)))
  results = tuple(jax.ShapeDtypeStruct(output.shape, output.dtype) for _, output in outputs)
  described = Launch(library, kernel, grid, arguments, pointers, results, tuple(in_place))
  return described(*(array for _, array in inputs))


def packed(library: Library, name: str, /, **fields: Any) -> tuple[bytes, list[tuple[int, Any]]]:
  """A struct's bytes, and each array that it points to, with the pointer's offset.

  A pointer may also be given as an address.
  """
  layout = library.layouts[name]
  data = bytearray(layout.size)
  pointed = []
  for offset, code, value in _leaves(name, layout.fields, fields):
    if code != "P" or isinstance(value, int):
      struct.pack_into(code, data, offset, value)
    elif value is not None:
      pointed.append((offset, value))
  return bytes(data), pointed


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


def _call(*operands: Any, launch: Launch) -> list[jax.Array]:
  call = jax.ffi.ffi_call(
    launch.library.target("launch"),
    launch.results,
    vmap_method="sequential",
    input_output_aliases=dict(launch.in_place),
  )
  words = np.frombuffer(launch.arguments, np.int64)
  pointers = np.array([(offset // 8, buffer) for offset, buffer in launch.pointers], np.int64)
  sizes = {"words": words, "pointers": pointers.ravel(), "blocks": np.int64(launch.blocks)}
  return list(call(*operands, kernel=launch.kernel, **sizes))


def _shapes(*_: Any, launch: Launch) -> list[Any]:
  return [jax.core.ShapedArray(result.shape, result.dtype) for result in launch.results]


def _batched(operands: Any, axes: Any, *, launch: Launch) -> tuple[list[jax.Array], list[int]]:
  results = jax.vmap(functools.partial(_call, launch=launch), tuple(axes))(*operands)
  return results, [0] * len(results)


# A primitive of its own, so that `joining.py` can read launches from a trace.
LAUNCH = core.Primitive("fnx_launch")
LAUNCH.multiple_results = True
LAUNCH.def_impl(_call)
LAUNCH.def_abstract_eval(_shapes)
batching.primitive_batchers[LAUNCH] = _batched
mlir.register_lowering(LAUNCH, mlir.lower_fun(_call, multiple_results=True))
