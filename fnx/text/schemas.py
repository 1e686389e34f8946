"""What a tool's JSON Schema says of its arguments, and so what an argument's text stands for.

The template writes a string as it is and all else as JSON, so only the schema can tell 7 from "7".
A validator would not do: it would run a client's patterns, and it checks more than the types.
"""

import ast
import contextlib
import json
import urllib.parse
import warnings
from collections.abc import Callable, Iterator
from typing import Any

Kinds = set[str] | None  # JSON's types, or None if the schema does not say

_KINDS = {
  type(None): "null",
  bool: "boolean",
  int: "integer",
  float: "number",
  str: "string",
  list: "array",
  dict: "object",
}
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_UNREADABLE = ValueError, TypeError, SyntaxError, RecursionError, MemoryError


class Parameters:
  """A schema is any JSON that a client sent. What makes no sense in it says nothing."""

  def __init__(self, schema: Any) -> None:
    self._root = schema

  @property
  def names(self) -> set[str]:
    return self._fold(self._root, lambda x: set(_part(x, "properties", dict)), set.union) or set()

  @property
  def required(self) -> set[str]:
    def own(schema: dict[str, Any]) -> set[str]:
      return {name for name in _part(schema, "required", list) if isinstance(name, str)}

    return self._fold(self._root, own, all_of=set.union, any_of=set.intersection) or set()

  def forbids(self, name: str) -> bool:
    return self._fold(self._root, lambda schema: self._kinds_of_property(schema, name, "")) == set()

  def value(self, name: str, text: str) -> tuple[Any, bool]:
    """And whether the schema allows it. A text that fits no type stays as it is."""
    kinds = self._fold(self._root, lambda schema: self._kinds_of_property(schema, name, text))
    may_be_text = kinds is None or "string" in kinds
    for read in (strict_json,) if may_be_text else (strict_json, _python_literal):
      with contextlib.suppress(*_UNREADABLE):
        value = read(text)
        if _is_of(value, kinds) and (not may_be_text or _is_surely_no_string(value, text)):
          return value, True
    return text, may_be_text

  def _kinds_of_property(self, schema: dict[str, Any], name: str, text: str) -> Kinds:
    others = None if "patternProperties" in schema else schema.get("additionalProperties")
    own = _part(schema, "properties", dict).get(name, others)
    return set() if own is False else self._fold(own, lambda each: _own_kinds(each, text))

  def _fold(
    self,
    schema: Any,
    own: Callable[[dict[str, Any]], Kinds],
    all_of: Callable[..., set[str]] = set.intersection,
    any_of: Callable[..., set[str]] = set.union,
  ) -> Kinds:
    """Combines what a schema says itself with what those say that it is composed of."""
    known: dict[int, Kinds] = {}  # references may form cycles

    def combined(how: Callable[..., set[str]], opinions: list[Kinds]) -> Kinds:
      given = [opinion for opinion in opinions if opinion is not None]
      return how(*given) if given else None

    def visit(schema: Any) -> Kinds:
      if isinstance(schema, dict) and id(schema) not in known:
        known[id(schema)] = None
        opinions = [own(schema), *map(visit, self._also_applied(schema))]
        for key in ("anyOf", "oneOf"):
          opinions.append(combined(any_of, list(map(visit, _part(schema, key, list)))))
        known[id(schema)] = combined(all_of, opinions)
      return known.get(id(schema))

    with contextlib.suppress(RecursionError):
      return visit(schema)
    return None

  def _also_applied(self, schema: dict[str, Any]) -> Iterator[Any]:
    yield from _part(schema, "allOf", list)
    start, *keys = urllib.parse.unquote(_part(schema, "$ref", str)).split("/")
    if start == "#":
      target = self._root
      with contextlib.suppress(LookupError, ValueError, TypeError):
        for key in (key.replace("~1", "/").replace("~0", "~") for key in keys):
          target = target[int(key) if isinstance(target, list) else key]
        yield target


def strict_json(text: str) -> Any:
  return as_json(json.loads(text))


def as_json(value: Any) -> Any:
  """Raises ValueError or TypeError for what JSON lacks, such as infinity or a set."""
  return json.loads(json.dumps(value, allow_nan=False))


def _part(schema: dict[str, Any], key: str, kind: type) -> Any:
  return schema[key] if isinstance(schema.get(key), kind) else kind()


def _own_kinds(schema: dict[str, Any], text: str) -> Kinds:
  if members := [schema["const"]] if "const" in schema else _part(schema, "enum", list):
    kinds = {_KINDS[type(member)] for member in members}
    return {"string"} if text in members else kinds - {"string"} or kinds
  named = [schema["type"]] if isinstance(schema.get("type"), str) else _part(schema, "type", list)
  kinds = {kind for kind in _KINDS.values() if kind in named}
  kinds |= {"integer"} if "number" in kinds else set()
  kinds |= {"null"} if kinds and schema.get("nullable") is True else set()
  return kinds or None


def _is_of(value: Any, kinds: Kinds) -> bool:
  is_whole = isinstance(value, float) and value.is_integer()
  return kinds is None or _KINDS[type(value)] in kinds or (is_whole and "integer" in kinds)


def _is_surely_no_string(value: Any, text: str) -> bool:
  """The template would have written the number 3.10 as 3.1."""
  is_scalar = not isinstance(value, str | list | dict)
  return isinstance(value, list | dict) or (is_scalar and json.dumps(value) == text)


class _Constants(ast.NodeTransformer):
  """Models mix the two languages, as in {'exact': true}."""

  def visit_Name(self, node: ast.Name) -> ast.AST:
    return ast.Constant(_CONSTANTS[name]) if (name := node.id.lower()) in _CONSTANTS else node


def _python_literal(text: str) -> Any:
  with warnings.catch_warnings(action="ignore"):  # of escapes such as \d
    tree = ast.parse(text.strip(), mode="eval")
  return as_json(ast.literal_eval(_Constants().visit(tree)))
