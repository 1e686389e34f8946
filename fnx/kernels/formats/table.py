"""The numbers by which Python names a format to the kernels, and the header that lists them."""

import functools
from collections.abc import Iterable

import numpy as np

from .gguf_types import DOUBLED_FP4_LEVELS, IQ4_LEVELS, TYPES, BlockType, code_book

HEADER = "format_table.h"
# A member's number is its place. Each is given with its name in C++.
FLOATS = {
  "float32": "kF32",
  "bfloat16": "kBF16",
  "float16": "kF16",
  "float8_e4m3fn": "kFP8",
  "float8_e8m0fnu": "kE8M0",
}
LEVELS = {
  "unsigned": "kUnsigned",
  "centred": "kCentred",
  "fp8": "kFP8",
  "fp4": "kFP4",
  "iq4": "kIQ4",
}
OFFSETS = {"biases": "kBiases", "int8": "kZeroBytes", "int32": "kZeroWords"}
ENCODINGS = {"plain": -1, "packed": -2} | {name: type_.number for name, type_ in TYPES.items()}
_ENTRY_BITS = 16


@functools.cache
def header() -> str:
  encodings = (f"k{name[0].upper()}{name[1:]} = {number}" for name, number in ENCODINGS.items())
  books = dict.fromkeys(type_.book for type_ in TYPES.values() if type_.book)
  lines = [
    "#pragma once",
    f"#define FNX_BLOCK_TYPES(X) {' '.join(f'X({name})' for name in TYPES)}",
    "namespace fnx {",
    f"enum class Float : Index {{ {_listed(FLOATS.values())} }};",
    f"enum class Levels : Index {{ {_listed(LEVELS.values())} }};",
    f"enum class Offsets : Index {{ {_listed(OFFSETS.values())} }};",
    f"enum class Encoding : Index {{ {_listed(encodings)} }};",
    "namespace listed {",
    f"using IQ4Levels = Table<{_listed(IQ4_LEVELS)}>;",
    f"using DoubledFP4Levels = Table<{_listed(DOUBLED_FP4_LEVELS)}>;",
    *map(_book, books),
    *(_sizes(name, type_) for name, type_ in TYPES.items()),
    "}}",
  ]
  return "\n".join(lines) + "\n"


def _sizes(name: str, type_: BlockType) -> str:
  book = f"using Book = {type_.book}_Book; " if type_.book else ""
  sizes = f"kValues = {type_.values}, kBytes = {type_.size}"
  return f"struct {name} {{ {book}static constexpr int {sizes}; }};"


def _book(name: str) -> str:
  """An entry takes 16 bits: the rank of each of its values among the book's, the first lowest."""
  book = code_book(name)
  levels, ranks = np.unique(book, return_inverse=True)
  shifts = np.arange(0, _ENTRY_BITS, _ENTRY_BITS // book.shape[1])
  entries = (ranks.reshape(book.shape) << shifts).sum(1)
  return (
    f"alignas(64) FNX_CONSTANT uint16_t k{name}_Entries[] = {{{_listed(entries)}}};\n"
    f"struct {name}_Book {{ using Levels = Table<{_listed(levels)}>;"
    f" static constexpr int kEntries = {len(entries)}, kLargest = {levels[-1]};"
    f" FNX_INLINE static const uint16_t* entries() {{ return k{name}_Entries; }} }};"
  )


def _listed(items: Iterable[object]) -> str:
  return ", ".join(map(str, items))
