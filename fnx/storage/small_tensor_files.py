"""Safetensors files of fnx's own that are read whole. Their metadata give a kind and a digest."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from fnx.errors import FnxError, check_version
from fnx.storage import digests, staging, tensor_files
from fnx.storage.paths import UserPath, seekable, user_path

_DIGEST = "sha256"


class Kind(NamedTuple):
  key: str  # in the metadata, with the version as its value
  version: str
  described: str

  def write(self, path: UserPath, tensors: Mapping[str, Any], **metadata: str) -> None:
    """It replaces only a file of its own kind."""
    target = user_path(path)
    if target.is_file() and target.stat().st_size and not self._is_at(target):
      raise FnxError(f"{path} exists, and is not {self.described}")
    arrays = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
    metadata |= {self.key: self.version, _DIGEST: _digest(arrays)}
    staging.write_file(target, safetensors.numpy.save(arrays, metadata))

  def read(self, path: UserPath) -> tuple[dict[str, np.ndarray], Mapping[str, Any]]:
    """The tensors and the metadata."""
    with seekable(path) as on_disk:
      opened = tensor_files.open_file(on_disk)
      if self.key not in opened.metadata:
        raise FnxError(f"{path} is not {self.described}")
      check_version(path, opened.metadata[self.key], self.version)
      arrays = {name: np.array(tensor) for name, tensor in opened.tensors.items()}
    if opened.metadata.get(_DIGEST) != _digest(arrays):
      raise FnxError(f"{path} is damaged: its tensors do not have the digest that it records")
    return arrays, opened.metadata

  def _is_at(self, path: Any) -> bool:
    try:
      return self.key in tensor_files.open_file(path).metadata
    except FnxError:
      return False


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
  return digests.of_parts(arrays[name].tobytes() for name in sorted(arrays))
