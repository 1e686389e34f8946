"""A folder of safetensors files, as arrays that map them.

The `safetensors` library writes the files. Its reader copies whole tensors and keeps their
offsets to itself, so the headers are read here.
"""

import json
import math
import mmap
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
from tqdm import tqdm

from fnx.errors import FnxError, parse_json_object

INDEX = "model.safetensors.index.json"
_FILE_BYTES = 4 * 2**30
_HEADER_LIMIT = 100_000_000  # the format's own
_DTYPES: dict[str, Any] = {
  "BF16": ml_dtypes.bfloat16,
  "F16": np.float16,
  "F32": np.float32,
  "F8_E4M3": ml_dtypes.float8_e4m3fn,
  "I32": np.int32,
  "I64": np.int64,
  "U8": np.uint8,
  "U32": np.uint32,
}


def map_folder(folder: Path) -> dict[str, np.ndarray]:
  """Maps the files that the index lists, or all of them where there is no index."""
  if (folder / INDEX).exists():
    listed = parse_json_object((folder / INDEX).read_bytes(), INDEX).get("weight_map")
    if not isinstance(listed, dict):
      raise FnxError(f"{folder / INDEX} has no weight_map")
    for name, file in listed.items():
      if not (folder / str(file)).is_file():
        raise FnxError(f"{folder / str(file)} is missing; it should hold {name}")
    paths = sorted({folder / file for file in listed.values()})
  else:
    paths = sorted(folder.glob("[!.]*.safetensors"))

  tensors: dict[str, np.ndarray] = {}
  for path in paths:
    mapped = _map_file(path)
    if repeated := mapped.keys() & tensors.keys():
      raise FnxError(f"tensor {min(repeated)} is stored twice, the second time in {path}")
    tensors.update(mapped)
  return tensors


def _map_file(path: Path) -> dict[str, np.ndarray]:
  size = path.stat().st_size
  with path.open("rb") as file:
    header_size = int.from_bytes(file.read(8), "little")
    if header_size > _HEADER_LIMIT:
      raise FnxError(f"{path} is not a safetensors file (is it a Git LFS pointer?)")
    if size < 8 + header_size:
      raise FnxError(f"{path} is cut off inside its header")
    header = parse_json_object(file.read(header_size), f"the header of {path}")
    data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
  header.pop("__metadata__", None)
  return {name: _view(path, name, entry, data[8 + header_size :]) for name, entry in header.items()}


def _view(path: Path, name: str, entry: Any, data: np.ndarray) -> np.ndarray:
  try:
    kind, shape = str(entry["dtype"]), tuple(map(int, entry["shape"]))
    start, stop = map(int, entry["data_offsets"])
  except (KeyError, TypeError, ValueError) as error:
    raise FnxError(f"the header of {path} is damaged at tensor {name}") from error
  if kind not in _DTYPES:
    raise FnxError(f"tensor {name} in {path} has dtype {kind}, which fnx cannot read")
  if stop > len(data):
    raise FnxError(f"{path} is cut off: tensor {name} ends {stop - len(data)} bytes past its end")
  needed = math.prod(shape) * np.dtype(_DTYPES[kind]).itemsize
  if min(start, *shape, 0) < 0 or stop - start != needed:
    raise FnxError(f"tensor {name} in {path} has {stop - start} bytes for {kind} {list(shape)}")
  return data[start:stop].view(_DTYPES[kind]).reshape(shape)


def write_folder(folder: Path, tensors: Mapping[str, np.ndarray]) -> None:
  """Writes numbered files and their index. Mapped tensors go from file to file."""
  groups: list[dict[str, np.ndarray]] = []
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
    listed.update(dict.fromkeys(group, file))
  total = sum(tensor.nbytes for tensor in tensors.values())
  index = {"metadata": {"total_size": total}, "weight_map": listed}
  (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
  for file in set(listed.values()):
    shutil.copymode(folder / INDEX, folder / file)  # the library's files ignore the umask
