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
from typing import Annotated, Any

import ml_dtypes
import numpy as np
import pydantic
import safetensors.numpy
from tqdm import tqdm

from fnx.errors import FnxError, one_line
from fnx.storage.files import OpenFile, unfinished
from fnx.storage.lazy import FileTensor, Tensor
from fnx.storage.remote import Location, listed, open_location, read_each
from fnx.validation.json_files import Fields, FileName, Size, parse_object, read_json, typed

INDEX = "model.safetensors.index.json"
_FILE_BYTES = 2**30
_HEADER_LIMIT = 100_000_000  # the format's own
_DTYPES: dict[str, Any] = {
  "BF16": ml_dtypes.bfloat16,
  "F16": np.float16,
  "F32": np.float32,
  "F8_E4M3": ml_dtypes.float8_e4m3fn,
  "F8_E5M2": ml_dtypes.float8_e5m2,
  "F8_E8M0": ml_dtypes.float8_e8m0fnu,
  "F64": np.float64,
  "BOOL": np.bool_,
  "I8": np.int8,
  "I16": np.int16,
  "I32": np.int32,
  "I64": np.int64,
  "U8": np.uint8,
  "U16": np.uint16,
  "U32": np.uint32,
  "U64": np.uint64,
}


_Length = Annotated[int, pydantic.Field(ge=0, le=2**48)]


class _Index(Fields):
  weight_map: dict[str, FileName]


class _Entry(Fields):
  dtype: str
  shape: Annotated[list[_Length], pydantic.Field(max_length=8)]
  data_offsets: Annotated[list[Size], pydantic.Field(min_length=2, max_length=2)]


@dataclasses.dataclass(frozen=True)
class TensorFile:
  file: OpenFile
  metadata: dict[str, Any]
  tensors: dict[str, FileTensor]


def open_folder(folder: Location) -> list[TensorFile]:
  index = read_index(folder)
  return open_files(folder, file_names(folder, index), index)


def read_index(folder: Location) -> dict[str, str]:
  """The name of each tensor's file. It is empty where the folder has no index."""
  if not (folder / INDEX).exists():
    return {}
  return read_json(_Index, (folder / INDEX).read_bytes(), folder / INDEX).weight_map


def file_names(folder: Location, index: Mapping[str, str]) -> list[str]:
  """Those that the index lists, or all where there is none."""
  if index:
    return sorted(set(index.values()))
  names = [path.name for path in listed(folder, "[!.]*.safetensors")]
  matches = (re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", name) for name in names)
  for stem, ending, count in {(m[1], m[3], int(m[4])) for m in matches if m and int(m[2])}:
    for number in range(1, count + 1 - (f"{stem}00000{ending}" in names)):
      if (name := f"{stem}{number:05}{ending}") not in names:
        raise unfinished(f"{folder / name} is missing")
  return names


def open_files(folder: Location, names: list[str], index: Mapping[str, str]) -> list[TensorFile]:
  """A tensor that several of them hold is left only in the one that the index names."""
  for name in names:
    if not (folder / name).is_file():
      first = next((tensor for tensor, file in index.items() if file == name), "tensors")
      raise unfinished(f"{folder / name} is missing; it should hold {first}")
  paths = [folder / name for name in names]
  opened = dict(zip(names, read_each(open_file, paths, "reading headers"), strict=True))
  for name, file in opened.items():
    for tensor in [tensor for tensor in file.tensors if index.get(tensor, name) != name]:
      if index[tensor] in opened and tensor in opened[index[tensor]].tensors:
        del file.tensors[tensor]
  return list(opened.values())


def merged(files: list[TensorFile]) -> dict[str, Tensor]:
  tensors: dict[str, Tensor] = {}
  for opened in files:
    if repeated := opened.tensors.keys() & tensors.keys():
      path = opened.file.path
      raise FnxError(f"tensor {min(repeated)} is stored twice, the second time in {path}")
    tensors.update(opened.tensors)
  return tensors


def open_file(path: Location) -> TensorFile:
  file = open_location(path)
  file.refuse_lfs_pointer()
  header_size = int.from_bytes(file.read(0, min(8, file.size)), "little")
  if header_size > _HEADER_LIMIT:
    raise FnxError(f"{path} is not a safetensors file: it claims a header of {header_size} bytes")
  if file.size < 8 + header_size:
    raise unfinished(f"{path} is cut off inside its header")
  text = file.read(8, header_size)
  header = parse_object(text, f"the header of {path}")
  metadata = header.pop("__metadata__", None)
  if text.count(b'"data_offsets"') > len(header):  # a JSON parser keeps the last without a word
    raise FnxError(f"the header of {path} lists a tensor twice")
  entries = typed(dict[str, _Entry], header, f"the header of {path}")
  tensors = {name: _tensor(file, name, entry, 8 + header_size) for name, entry in entries.items()}
  return TensorFile(file, metadata if isinstance(metadata, dict) else {}, tensors)


def _tensor(file: OpenFile, name: str, entry: _Entry, data_start: int) -> FileTensor:
  path = file.path
  room = file.size - data_start
  kind = entry.dtype
  shape = tuple(entry.shape)
  start, stop = entry.data_offsets
  if kind not in _DTYPES:
    raise FnxError(f"tensor {name} in {path} has dtype {kind}, which fnx cannot read")
  if stop > room:
    raise unfinished(f"{path} is cut off: tensor {name} ends {stop - room} bytes past its end")
  needed = math.prod(shape) * np.dtype(_DTYPES[kind]).itemsize
  if stop - start != needed:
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

  homes: dict[str, str] = {}
  for number, group in enumerate(tqdm(groups, "saving", unit="file", delay=2, leave=False), 1):
    file = f"model-{number:05}-of-{len(groups):05}.safetensors"
    packed = {name: np.require(tensor, requirements="C") for name, tensor in group.items()}
    try:
      safetensors.numpy.save_file(packed, folder / file, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
      raise OSError(one_line(error)) from error
    del packed
    homes.update(dict.fromkeys(group, file))
  total = sum(tensor.nbytes for tensor in tensors.values())
  index = {"metadata": {"total_size": total}, "weight_map": homes}
  (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
  for file in set(homes.values()):
    shutil.copymode(folder / INDEX, folder / file)  # the library's files ignore the umask
