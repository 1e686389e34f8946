"""Launching the interpreter of `tokenwise.h`."""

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
  unused = None, None, None
  buffers = [unused, (*floats(translated.constants), np.int64(0))]
  for number, operand in enumerate(translated.operands):
    stride = operand.size // max(tokens, 1) if number < translated.mapped_count else 0
    buffers.append((*floats(operand), np.int64(stride)))
  for result in translated.results:
    output = Output(result.shape, result.dtype)
    buffers.append((*floats(output), np.int64(result.size // max(tokens, 1))))
  if len(buffers) > _MOST_BUFFERS or 4 * (len(words) + scratch_size) > SHARED_BYTES:
    raise Untranslatable("room for so large a function in a block")
  buffers += [unused] * (_MOST_BUFFERS - len(buffers))
  fields = [np.array(words, np.int32), len(program.instructions), parts, scratch_size]
  fields += [field for buffer in buffers for field in buffer]
  mapped = launch(library, "Tokenwise", tokens * parts, fields)
  return translated.finished(mapped)
