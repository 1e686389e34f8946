"""Arithmetic that runs in XLA although the back end has kernels. Its bits depend on the machine."""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_ARITHMETIC = re.compile(
  "add|add_any|sub|mul|div|rem|pow|integer_pow|square|r?sqrt|cbrt|exp[2m1]*|log(2|1p|istic)?"
  "|tanh?|sin|cos|erfc?|(reduce_|cum|p)(sum|prod)|dot_general|conv_general_dilated|scatter-(add|mul)"
)


class Fallback(NamedTuple):
  part: str
  cause: str  # the primitive or the shape that the kernels lack

  def __str__(self) -> str:
    return f"{self.part} runs in XLA, because of {self.cause}"


def part(name: str) -> Any:
  """A scope for what a part computes, so that `found_in` can name it."""
  return jax.named_scope(f"part<{name}>")


@contextlib.contextmanager
def in_xla(cause: str) -> Iterator[None]:
  _warn_once(cause)
  with jax.named_scope(f"in_xla<{cause}>"):
    yield


@functools.cache
def _warn_once(cause: str) -> None:
  logging.getLogger("fnx").warning(
    "The kernels lack %s, so that runs in XLA, whose bits vary between machines.", cause
  )


def found_in(jaxpr: Any) -> list[Fallback]:
  """With one cause for each part."""
  causes: dict[str, str] = {}
  for scopes, primitive in _arithmetic_in(jaxpr, ""):
    parts, reasons = (re.findall(f"{kind}<([^>]*)>", scopes) for kind in ("part", "in_xla"))
    causes.setdefault([*parts, "the model"][0], [*reasons, f"{primitive} outside any op"][0])
  return [Fallback(*pair) for pair in causes.items()]


def _arithmetic_in(jaxpr: Any, outer: str) -> Iterator[tuple[str, str]]:
  for equation in jaxpr.eqns:
    scopes = f"{outer}/{equation.source_info.name_stack}"
    name = equation.primitive.name
    if "in_xla<" in scopes or (_ARITHMETIC.fullmatch(name) and _is_float(equation.outvars[0])):
      yield scopes, name
      continue
    for inner in jax.tree.leaves(dict(equation.params)):
      if hasattr(inner, "eqns"):
        yield from _arithmetic_in(inner, scopes)


def _is_float(variable: Any) -> bool:
  return bool(jnp.issubdtype(variable.aval.dtype, jnp.floating))
