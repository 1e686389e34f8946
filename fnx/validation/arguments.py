"""Checking a public function's arguments against its own annotations."""

import collections.abc
import difflib
import functools
import inspect
import math
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from fnx.errors import FnxError, check_number

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Class = TypeVar("Class", bound=type)

_SEQUENCES = (collections.abc.Sequence, collections.abc.Iterable, list, tuple)
_NAMES: dict[Any, str] = {
  type(None): "None",
  bool: "True or False",
  int: "an integer",
  float: "a number",
  str: "a string",
  np.ndarray: "an array",
  bytes: "bytes",
  os.PathLike: "a path",
  collections.abc.Callable: "a function",
  **dict.fromkeys((collections.abc.Mapping, dict), "a dict"),
  **dict.fromkeys(_SEQUENCES, "a list"),
}


class Within(NamedTuple):
  """A number's range, for `Annotated`."""

  low: float
  high: float = math.inf


Positive = Annotated[int, Within(1)]
Natural = Annotated[int, Within(0)]


class BadArgument(FnxError, TypeError):
  """Also a TypeError, which is what Python itself would raise."""


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
  """An unknown keyword, or a value of the wrong type or not `Within` its range, is a `FnxError`."""

  @functools.wraps(function)
  def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    check_call(function, *args, **kwargs)
    return function(*args, **kwargs)

  return call


def check_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
  signature, hints, ranges = _declared(function)
  try:
    given = signature.bind(*args, **kwargs).arguments
  except TypeError as error:
    raise BadArgument(_explained(error, function, set(kwargs))) from None
  for name, value in given.items():
    if not _is_a(value, hint := hints.get(name, Any)):
      raise BadArgument(f"{name} must be {_described(hint)}, not {reprlib.repr(value)}")
    if name in ranges and value is not None:
      check_number(name, value, *ranges[name])


@functools.cache
def _declared(
  function: Callable[..., Any],
) -> tuple[inspect.Signature, dict[str, Any], dict[str, Within]]:
  ranges = {
    name: limits
    for name, hint in typing.get_type_hints(function, include_extras=True).items()
    for part in (hint, *typing.get_args(hint))
    for limits in getattr(part, "__metadata__", ())
    if isinstance(limits, Within)
  }
  return inspect.signature(function), typing.get_type_hints(function), ranges


def checked_fields(kind: Class) -> Class:
  """The same for a dataclass."""
  kind.__init__ = checked(kind.__init__)  # type: ignore[misc]
  return kind


def as_array(name: str, values: Any) -> np.ndarray:
  try:
    return np.asarray(values)
  except ValueError as error:
    raise BadArgument(f"{name} must be one flat sequence of token ids") from error


def _explained(error: TypeError, function: Callable[..., Any], keywords: set[str]) -> str:
  known = list(inspect.signature(function).parameters)
  if "unexpected keyword" not in str(error):
    return str(error)
  unknown = min(keywords.difference(known))
  guesses = difflib.get_close_matches(unknown, known, n=1)
  return f"there is no setting named {unknown}" + "".join(f"; did you mean {x}?" for x in guesses)


def _is_a(value: Any, hint: Any) -> bool:
  kind = typing.get_origin(hint) or hint
  parts = typing.get_args(hint)
  if kind is Any:
    return True
  if kind in (typing.Union, types.UnionType):
    return any(_is_a(value, part) for part in parts)
  if kind is typing.Literal:
    return any(value is part for part in parts)
  if kind is bool:
    return value is None or (isinstance(value, numbers.Integral | np.bool_) and value in (0, 1))
  if kind in (int, float):
    number = numbers.Integral if kind is int else numbers.Real
    return isinstance(value, number) and not isinstance(value, bool)
  if kind is np.ndarray or kind in _SEQUENCES:
    return _is_a_sequence(value, kind, parts[0] if kind in _SEQUENCES and parts else Any)
  if kind is dict:
    return isinstance(value, collections.abc.Mapping)
  if typing.Protocol in getattr(kind, "__bases__", ()):
    methods = (name for name in vars(kind) if name == "__call__" or name[0] != "_")
    return all(hasattr(value, name) for name in methods)
  return isinstance(value, kind)


def _is_a_sequence(value: Any, kind: Any, item: Any) -> bool:
  """Of any library. Numbers inside are left to the function, which can name the one at fault."""
  if isinstance(value, str | bytes | collections.abc.Mapping) or not np.iterable(value):
    return False
  if not isinstance(value, collections.abc.Sized):
    return kind is collections.abc.Iterable
  return item is int or item is Any or all(_is_a(each, item) for each in value)  # type: ignore[attr-defined]


def _described(hint: Any) -> str:
  kind = typing.get_origin(hint) or hint
  parts = typing.get_args(hint)
  if kind in (typing.Union, types.UnionType):
    return " or ".join(dict.fromkeys(map(_described, parts)))
  if kind is typing.Literal:
    return " or ".join(map(repr, parts))
  if kind in _SEQUENCES and parts and parts[0] not in (int, Any):
    return f"a list in which each item is {_described(parts[0])}"
  return _NAMES.get(kind) or f"a {kind.__name__}"
