"""Safetensors files, as tensors that are read on demand.

The `safetensors` library writes the files. Its reader copies whole tensors and keeps their
offsets to itself, so the headers are read here.
"""

import dataclasses
import json
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
from tqdm import tqdm

from fnx.errors import FnxError, parse_json_object
from fnx.storage.files import OpenFile, unfinished
from fnx.storage.lazy import FileTensor, Tensor

INDEX = "model.safetensors.index.json"
_FILE_BYTES = 2**30
_HEADER_LIMIT = 100_000_000  # the format's own
_DTYPES: dict[str, Any] = {
  "BF16": ml_dtypes.bfloat16,
  "F16": np.float16,
  "F32": np.float32,
  "F8_E4M3": ml_dtypes.float8_e4m3fn,
  "F8_E5M2": ml_dtypes.float8_e5m2,
  "I8": np.int8,
  "I32": np.int32,
  "I64": np.int64,
  "U8": np.uint8,
  "U32": np.uint32,
}


@dataclasses.dataclass(frozen=True)
class TensorFile:
  file: OpenFile
  metadata: dict[str, Any]
  tensors: dict[str, FileTensor]


def open_folder(folder: Path, sidecars: tuple[str, ...] = ()) -> list[TensorFile]:
  """Opens the files that the index lists and any `sidecars`, or all where there is no index."""
  if (folder / INDEX).exists():
    listed = parse_json_object((folder / INDEX).read_bytes(), INDEX).get("weight_map")
    if not isinstance(listed, dict):
      raise FnxError(f"{folder / INDEX} has no weight_map")
    for file, name in {str(file): name for name, file in reversed(listed.items())}.items():
      if not (folder / file).is_file():
        raise unfinished(f"{folder / file} is missing; it should hold {name}")
    present = (name for name in sidecars if (folder / name).exists())
    paths = sorted(folder / str(file) for file in {*map(str, listed.values()), *present})
  else:
    paths = sorted(folder.glob("[!.]*.safetensors"))
    _check_numbered_files(paths)
  return list(map(open_file, paths))


def _check_numbered_files(paths: list[Path]) -> None:
  matches = (re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", path.name) for path in paths)
  for stem, ending, count in {(m[1], m[3], int(m[4])) for m in matches if m and int(m[2])}:
    for number in range(1, count + 1 - (paths[0].with_name(f"{stem}00000{ending}") in paths)):
      if not (path := paths[0].with_name(f"{stem}{number:05}{ending}")).is_file():
        raise unfinished(f"{path} is missing")


def merged(files: list[TensorFile]) -> dict[str, Tensor]:
  tensors: dict[str, Tensor] = {}
  for opened in files:
    if repeated := opened.tensors.keys() & tensors.keys():
      path = opened.file.path
      raise FnxError(f"tensor {min(repeated)} is stored twice, the second time in {path}")
    tensors.update(opened.tensors)
  return tensors


def open_file(path: Path) -> TensorFile:
  file = OpenFile(path)
  file.refuse_lfs_pointer()
  header_size = int.from_bytes(file.read(0, min(8, file.size)), "little")
  if header_size > _HEADER_LIMIT:
    raise FnxError(f"{path} is not a safetensors file: it claims a header of {header_size} bytes")
  if file.size < 8 + header_size:
    raise unfinished(f"{path} is cut off inside its header")
  header = parse_json_object(file.read(8, header_size), f"the header of {path}")
  metadata = header.pop("__metadata__", None)
  tensors = {name: _tensor(file, name, entry, 8 + header_size) for name, entry in header.items()}
  return TensorFile(file, metadata if isinstance(metadata, dict) else {}, tensors)


def _tensor(file: OpenFile, name: str, entry: Any, data_start: int) -> FileTensor:
  path, room = file.path, file.size - data_start
  try:
    kind, shape = str(entry["dtype"]), tuple(map(int, entry["shape"]))
    start, stop = map(int, entry["data_offsets"])
  except (KeyError, TypeError, ValueError, OverflowError) as error:
    raise FnxError(f"the header of {path} is damaged at tensor {name}") from error
  if kind not in _DTYPES:
    raise FnxError(f"tensor {name} in {path} has dtype {kind}, which fnx cannot read")
  if stop > room:
    raise unfinished(f"{path} is cut off: tensor {name} ends {stop - room} bytes past its end")
  needed = math.prod(shape) * np.dtype(_DTYPES[kind]).itemsize
  if min(start, *shape, 0) < 0 or stop - start != needed:
    raise FnxError(f"tensor {name} in {path} has {stop - start} bytes for {kind} {list(shape)}")
  return FileTensor(file, data_start + start, shape, _DTYPES[kind])


def write_folder(folder: Path, tensors: Mapping[str, Tensor]) -> None:
  """Writes numbered files and their index. One file's tensors are in memory at a time."""
  groups: list[dict[str, Tensor]] = []
  room = 0
  for name, tensor in tensors.items():
    if not groups or tensor.nbytes > room:
      groups.append({})
      room = _FILE_BYTES
    groups[-1][name] = tensor
    room -= tensor.nbytes

  listed: dict[str, str] = {}
  for number, group in enumerate(tqdm(groups, "saving", unit="file", delay=2, leave=False), 1):
    file = f"model-{number:05}-of-{len(groups):05}.safetensors"
    packed = {name: np.require(tensor, requirements="C") for name, tensor in group.items()}
    safetensors.numpy.save_file(packed, folder / file, metadata={"format": "pt"})
    del packed
    listed.update(dict.fromkeys(group, file))
  total = sum(tensor.nbytes for tensor in tensors.values())
  index = {"metadata": {"total_size": total}, "weight_map": listed}
  (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
  for file in set(listed.values()):
    shutil.copymode(folder / INDEX, folder / file)  # the library's files ignore the umask
