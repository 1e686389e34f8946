"""The parameters of some `Parts` as a safetensors file, with a tensor for each array."""

from collections.abc import Mapping
from typing import Any

from fnx.errors import FnxError
from fnx.storage import small_tensor_files
from fnx.storage.paths import UserPath

_KIND = small_tensor_files.Kind("fnx_parts", "1", "a file of parts' parameters")


def write(path: UserPath, params: Mapping[str, Any]) -> None:
  if not params:
    raise FnxError("these parts have no parameters: only a part that is a pytree has any")
  _KIND.write(path, params)


def read(path: UserPath, expected: Mapping[str, Any]) -> dict[str, Any]:
  """It must hold just the `expected` names, with their shapes and dtypes."""
  stored, _ = _KIND.read(path)
  if lacking := expected.keys() - stored.keys():
    raise FnxError(f"{path} lacks the parameter {min(lacking)}")
  if spare := stored.keys() - expected.keys():
    raise FnxError(f"{path} holds {min(spare)}, which these parts have no place for")
  for name, own in expected.items():
    found, wanted = (f"{x.dtype} {list(x.shape)}" for x in (stored[name], own))
    if found != wanted:
      raise FnxError(f"{name} is {found} in {path}, but {wanted} in these parts")
  return stored
