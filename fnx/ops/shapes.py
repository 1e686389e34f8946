"""Kernels trust the shapes that they are given, so each op's entry point checks them."""

from typing import Any

from fnx.errors import FnxError


def check_shapes(op: str, *pairs: tuple[Any, tuple[int, ...]]) -> None:
  """Each pair is an array, or None, and the shape that it must have."""
  for array, shape in pairs:
    if array is not None and array.shape != shape:
      raise FnxError(f"{op} was given shape {list(array.shape)} where it needs {list(shape)}")
