"""Reading JSON into typed, bounded fields."""

import functools
import json
import reprlib
from typing import Annotated, Any, TypeVar

import pydantic

from fnx.errors import FnxError, one_line

Kind = TypeVar("Kind")

Size = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
TokenId = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
FileName = Annotated[str, pydantic.Field(pattern=r"^[^\x00]+$", max_length=4096)]
Flag = Annotated[bool, pydantic.Strict(False)]  # hand-edited files also hold 0 and "false"


class Fields(pydantic.BaseModel):
  """The keys of one JSON object that fnx reads. Others may be there too."""

  model_config = pydantic.ConfigDict(strict=True, frozen=True, defer_build=True)


def parse_json(data: bytes | bytearray | str, name: object) -> Any:
  try:
    return json.loads(data)
  except (ValueError, RecursionError) as error:
    raise FnxError(f"{name} is not valid JSON: {one_line(error)}") from error


def parse_object(data: bytes | bytearray | str, name: object) -> dict[str, Any]:
  if not isinstance(parsed := parse_json(data, name), dict):
    raise FnxError(f"{name} must hold a JSON object")
  return parsed


def read_json(kind: type[Kind], data: bytes | str, name: object) -> Kind:
  return typed(kind, parse_object(data, name), name)


def read_versioned(kind: type[Kind], data: bytes, name: object, newest: int) -> Kind:
  """The version comes first, since a later one may have other fields."""
  parsed = parse_object(data, name)
  version = parsed.get("version")
  if type(version) is not int or not 1 <= version <= newest:
    raise FnxError(
      f"{name} has format version {reprlib.repr(version)}; this fnx reads up to version {newest}"
    )
  return typed(kind, parsed, name)


def typed(kind: type[Kind], value: Any, name: object) -> Kind:
  try:
    return _adapter(kind).validate_python(value)  # type: ignore[arg-type]
  except pydantic.ValidationError as error:
    place, fault = first_fault(error, value)
    raise FnxError(f"{name} is damaged at {place or 'its top'}: {fault}") from error


def first_fault(error: pydantic.ValidationError, value: Any) -> tuple[str, str]:
  """The dotted place in `value` of the deepest complaint, and what is wrong there."""
  faults = []
  for fault in error.errors()[:16]:
    place = []
    inside = value
    for key in fault["loc"]:  # it also names the members of unions, which are no part of the value
      if key in inside if isinstance(inside, dict) else _has_index(inside, key):
        place.append(str(key))
        inside = inside[key]
    said = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if fault["type"] == "missing":
      faults.append(([*place, str(fault["loc"][-1])], "it is missing"))
    elif fault["type"] == "extra_forbidden":
      faults.append((place, "fnx does not support it"))
    else:
      faults.append((place, f"{said}, not {reprlib.repr(fault['input'])}"))
  place, said = max(faults, key=lambda fault: len(fault[0]))
  return ".".join(place), said


def _has_index(value: Any, key: int | str) -> bool:
  return isinstance(value, list) and isinstance(key, int) and key < len(value)


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
  has_own_config = isinstance(kind, type) and issubclass(kind, Fields)
  return pydantic.TypeAdapter(kind, config=None if has_own_config else {"strict": True})
