"""The error that bad input raises, and the checks that several packages share."""

import math
import numbers
import reprlib
from typing import Any


class FnxError(ValueError):
  """Bad input. The message is one line that names the cause."""


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> None:
  if isinstance(value, bool) or not isinstance(value, numbers.Integral):
    raise FnxError(f"{name} must be an integer, not {reprlib.repr(value)}")
  check_number(name, value, low, high)


def check_number(name: str, value: Any, low: float, high: float = math.inf) -> None:
  if isinstance(value, bool) or not isinstance(value, numbers.Real):
    raise FnxError(f"{name} must be a number, not {reprlib.repr(value)}")
  number: Any = value
  if not -math.inf < number < math.inf:
    raise FnxError(f"{name} must be finite, not {value}")
  if not low <= number <= high:
    bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    raise FnxError(f"{name} must be {bounds}, not {value}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
  if value not in choices:
    allowed = " or ".join(map(repr, choices))
    raise FnxError(f"{name} must be {allowed}, not {reprlib.repr(value)}")


def check_version(stored: object, version: Any, known: Any) -> None:
  if version != known:
    raise FnxError(f"{stored} has format version {version}; this fnx reads version {known}")


def one_line(error: BaseException) -> str:
  """Another library's message, which may run to pages, as a cause to quote."""
  lines = str(error).strip().splitlines()
  return lines[0] if lines else type(error).__name__
