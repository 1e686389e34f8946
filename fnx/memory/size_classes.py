"""Sizes that grow by a factor, so that a growing series meets only logarithmically many."""

import math

CHUNK = 512  # the most tokens in a prefill step
STREAMED_CHUNK = 2048  # a card reads nearly all mapped experts across its bus for each chunk
SCORE_CHUNK = 64  # a step's logits are [chunk, V]
PREFIX_GRID = 2048  # long prompts are saved at multiples of it
SMALLEST_CAPACITY = 1024
_SMALLEST_WIDTH = 16
_NARROW = 64
_STEP_WIDTHS = 16, 64, 256, 1024, 4096


def power_of_two(at_least: int) -> int:
  return 1 << (int(at_least) - 1).bit_length()


def size_class(at_least: int, growth: float) -> int:
  """The smallest power of `growth`, rounded up to a whole number, that is large enough."""
  if growth == 2:
    return power_of_two(at_least)
  exponent = max(int(math.log(at_least, growth)) - 1, 0)
  while math.ceil(growth**exponent) < at_least:
    exponent += 1
  return math.ceil(growth**exponent)


def capacity_for(tokens: int) -> int:
  """Of the caches. Each capacity is a program to compile."""
  return max(SMALLEST_CAPACITY, power_of_two(tokens))


def step_widths(chunk: int) -> list[int]:
  """Those that prefill uses. Each is a program to compile."""
  return [*(width for width in _STEP_WIDTHS if width < chunk), chunk]


def width_for(tokens: int, chunk: int) -> int:
  """Of a prefill step. One width serves a whole prompt, so its last piece is padded.

  Wide steps read the experts less often, but may not waste more than an eighth on padding.
  """
  widths = step_widths(chunk)
  if tokens <= 2 * widths[0]:
    return widths[0]
  return max(width for width in widths if width <= _NARROW or -tokens % width <= tokens // 8)


def image_width_for(tokens: int) -> int:
  """The tokens that the vision tower runs for an image. Each width is three programs to compile.

  Past the smallest widths, less than a sixteenth is padding.
  """
  step = max(_SMALLEST_WIDTH, power_of_two(tokens) // 32)
  return tokens + -tokens % step
