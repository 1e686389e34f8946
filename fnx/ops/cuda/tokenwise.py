"""Launching the interpreter of `tokenwise.h`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fnx.ops.cuda.launches import SHARED_BYTES, Output, floats, launch
from fnx.ops.cuda.library import Library
from fnx.ops.cuda.partition import partition
from fnx.translation import Untranslatable, translate

_MOST_BUFFERS = 24


def map_tokens(library: Library, fn: Callable[..., Any], *args: Any) -> Any:
  """Maps `fn` over the first axis of `args` in one launch, or raises `Untranslatable`."""
  translated = translate(fn, *args)
  if not translated.program.instructions:
    raise Untranslatable("a function that computes nothing")
  parts, program, part_strides = partition(translated.program)
  places, scratch_size = program.place()
  words: list[int] = []
  for step, strides in zip(program.instructions, part_strides, strict=True):
    words += step.header
    for view, part_stride in zip(step.four_views, (*strides, 0, 0), strict=False):
      buffer, start = places[view.memory]
      words += buffer, start + view.offset, view.row_stride, view.column_stride, part_stride

  tokens = translated.results[0].shape[0]
  buffers = [None, _buffer(translated.constants, 0)]  # the first is the scratch
  for number, operand in enumerate(translated.operands):
    buffers.append(_buffer(operand, tokens if number < translated.mapped_count else 0))
  buffers += [_buffer(Output(x.shape, x.dtype), tokens) for x in translated.results]
  if len(buffers) > _MOST_BUFFERS or 4 * (len(words) + scratch_size) > SHARED_BYTES:
    raise Untranslatable("room for so large a function in a block")
  mapped = launch(
    library,
    "Tokenwise",
    tokens * parts,
    program=np.array(words, np.int32),
    length=len(program.instructions),
    parts=parts,
    scratch_size=scratch_size,
    buffers=buffers,
  )
  return translated.finished(mapped)


def _buffer(array: Any, tokens: int) -> dict[str, Any]:
  """`tokens` is 0 for an array that they all share."""
  return {"array": floats(array), "token_stride": tokens and math.prod(array.shape) // tokens}
