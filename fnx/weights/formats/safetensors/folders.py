"""A checkpoint folder: safetensors files under any tool's names, with their sidecars."""

import dataclasses
import functools
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnx.config import Config
from fnx.errors import FnxError
from fnx.ple.formats import layouts, row_files
from fnx.storage import tensor_files
from fnx.storage.files import OpenFile
from fnx.storage.remote import Location, RemotePath, listed, on_disk, open_location, read_each
from fnx.storage.tensor_files import TensorFile
from fnx.validation.json_files import parse_object
from fnx.weights import hub
from fnx.weights.formats import aliases, foreign, orbax_layout, unapplied
from fnx.weights.formats.contents import Contents, Head, HeadPlace
from fnx.weights.formats.gguf import places as gguf_places
from fnx.weights.formats.matrices import Tensors
from fnx.weights.formats.safetensors import table_sidecars
from fnx.weights.tower import is_of_tower
from fnx.weights.tree import TRUNK, table_prefixes

SMALL_FILES = (
  "config.json",
  "generation_config.json",
  "tokenizer.json",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "chat_template.jinja",
  "chat_template.json",
  "preprocessor_config.json",
  "processor_config.json",
  "video_preprocessor_config.json",
)
NORMS_KEY = "fnx_norms"  # in the config of a checkpoint that fnx wrote
TRACE_KEY = "fnx_trace_version"
_HEAD_SIDECAR = "mtp.safetensors"
_HEAD_FILE = re.compile(r"(model[-_])?mtp([-_].*)?\.safetensors")
_RENAMES = [
  (re.compile(r"^(language_model\.)?(model\.)?(language_model\.)?(?=mtp\.|lm_head\.)"), ""),
  (re.compile(r"^(language_model\.)?model\.(?!language_model\.)"), TRUNK),
  (re.compile(r"\.ple\.conv_weight$"), ".ple.conv1d.weight"),
]
# A layout is named after the first of these that is a tensor's name, or the last part of one.
_SIGNS = {
  "ngram.weight": "MTPLX",
  "weight_packed": "compressed-tensors",
  "weight_scale_2": "NVFP4",
  "weight_scale_inv": "FP8",
  "biases": "MLX affine",
  "scales": "MLX",
}


def small_files(folder: Location) -> tuple[Config, dict[str, bytes]]:
  """The config comes first: the wrong model is refused before more of it is fetched."""
  if not (folder / "config.json").exists():
    is_adapter = (folder / "adapter_config.json").exists()
    fault = "it is an adapter; give it as --adapter" if is_adapter else "it has no config.json"
    raise FnxError(f"{folder} is not a checkpoint: {fault}")
  published = parse_object(_read(folder / "config.json"), str(folder / "config.json"))
  config = Config.from_dict(published)
  return config, {name: _read(folder / name) for name in SMALL_FILES if (folder / name).exists()}


def find(folder: Location) -> Contents:
  config, files = small_files(folder)
  published = parse_object(files["config.json"], "config.json")
  index = tensor_files.read_index(folder)
  trunk_files, head_files = _sort_files(folder, index, published)
  opened = _open(folder, trunk_files, index)
  stored = tensor_files.merged(opened)
  vision = {name: stored.pop(name) for name in list(stored) if is_of_tower(name)}
  tensors = _renamed(stored)
  is_orbax = (folder / orbax_layout.MARKER).exists()
  if is_orbax:
    hub.download(each.file for each in opened)  # the marker has their digests
    tensors.update(orbax_layout.read_params(_with_orbax_files(folder)))
  if not tensors:
    pickles = any(listed(folder, pattern) for pattern in ("*.bin", "*.pt", "*.pth"))
    hint = "; fnx unpickles nothing" if pickles else "; is its download finished?"
    raise FnxError(f"{folder} holds no safetensors files{hint}")

  inside = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
  foreign.check(tensors, published)
  prefixes = table_prefixes(config)
  if sidecar := table_sidecars.open_file(folder, published, tensors, prefixes):
    tensors.update(sidecar.tensors)
    opened.append(sidecar)
  layout = "Orbax" if is_orbax else _layout(tensors)
  with foreign.naming_the_format(files):
    hash_buffers = layouts.take_hash_buffers(config, tensors, prefixes)
    rows = layouts.take_tables(config, tensors, prefixes)
  if any(name.startswith("lm_head.") for name in tensors):
    config = dataclasses.replace(config, tie_word_embeddings=False)

  opener = functools.partial(_own_head, folder, head_files, index, inside, layout == "MTPLX")
  norms = "raw" if is_orbax or published.get(NORMS_KEY) == "raw" else None
  return Contents(
    path=on_disk(folder),
    layout=layout,
    config=config,
    files=files,
    tensors=tensors,
    rows=rows,
    opened=[each.file for each in opened],
    head=HeadPlace(str(folder), opener) if inside or head_files else None,
    hash_buffers=hash_buffers,
    vision=vision,
    unapplied=unapplied.settings_in(files),
    norms=norms,
    draft_norms=norms if inside or index.keys() & {"mtp.fc_hidden.weight"} else None,
    stores_float32=getattr(tensors.get(f"{TRUNK}embed_tokens.weight"), "dtype", None) == "float32",
  )


def head_beside(folder: Location) -> Location | None:
  """mlx-vlm writes a sibling folder. Other tools use one inside."""
  places = [folder.parent / f"{folder.name}-mtp"] if isinstance(folder, Path) else []
  inside = (folder / name for name in gguf_places.HEAD_FOLDERS)
  with_tensors = [x for x in inside if listed(x, "*.safetensors") or listed(x, "*.gguf")]
  return next((place for place in (*places, *with_tensors) if place.exists()), None)


def open_head(path: Location) -> Head:
  """A draft head kept apart: one safetensors file, or a folder like mlx-vlm's `-mtp`."""
  if not path.is_dir():
    opened = [tensor_files.open_file(path)]
  else:
    index = tensor_files.read_index(path)
    # Of a whole model, only the files that hold its head are wanted.
    names = {file for name, file in index.items() if _is_of_head(name)}
    if not names and (path / _HEAD_SIDECAR).exists():
      names = {_HEAD_SIDECAR}
    opened = _open(path, sorted(names) or tensor_files.file_names(path, index), index)
  tensors = _renamed(tensor_files.merged(opened))
  if any(name.startswith("fc_hidden.") for name in tensors):  # as mlx-vlm names them
    return _head({f"mtp.{name}": tensor for name, tensor in tensors.items()}, opened, "raw")
  if not any(name.startswith("mtp.fc_hidden.") for name in tensors):
    raise FnxError(f"{path} holds no draft head: it has no fc_hidden.weight")
  return _head({name: x for name, x in tensors.items() if name.startswith("mtp.")}, opened, None)


def _own_head(
  folder: Location, names: list[str], index: Mapping[str, str], inside: Tensors, is_mtplx: bool
) -> Head:
  """From the trunk's files and from those that hold nothing else."""
  opened = _open(folder, names, index)
  apart = _renamed(tensor_files.merged(opened))
  apart = {"mtp." + name.removeprefix("mtp."): tensor for name, tensor in apart.items()}
  if repeated := inside.keys() & apart.keys():
    log = logging.getLogger("fnx")  # a head changes only the speed
    log.warning("The head in %s repeats %s, and is left out.", ", ".join(names), min(repeated))
    apart = {}
    opened = []
  return _head(inside | apart, opened, "mixed" if is_mtplx else None)


def _head(tensors: Tensors, opened: list[TensorFile], usual_norms: str | None) -> Head:
  foreign.check(tensors, {})
  has_published_names = not any(".switch_mlp." in name for name in tensors)
  usual_norms = usual_norms or ("raw" if has_published_names else None)
  return Head(tensors, [each.file for each in opened], usual_norms)


def _layout(tensors: Tensors) -> str:
  endings = {name.rpartition(".")[2] for name in tensors}
  return next((x for sign, x in _SIGNS.items() if sign in endings or sign in tensors), "published")


def _sort_files(
  folder: Location, index: Mapping[str, str], published: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
  """The names of the trunk's files, and of those that hold only the draft head."""
  names = tensor_files.file_names(folder, index)
  extras = table_sidecars.named_files(published).mlx_lm_extra_tensors
  sidecar = extras.mtp_file if extras and extras.mtp_file else _HEAD_SIDECAR
  if index:
    trunk = {file for name, file in index.items() if not _is_of_head(name)}
    head = set(names) - trunk
  else:
    head = {name for name in names if name == sidecar or _HEAD_FILE.fullmatch(name)}
    trunk = set(names) - head - set(unapplied.ADAPTERS)
  if not head and sidecar not in trunk and (folder / sidecar).is_file():
    head = {sidecar}
  return sorted(trunk), sorted(head)


def _open(folder: Location, names: list[str], index: Mapping[str, str]) -> list[TensorFile]:
  opened = tensor_files.open_files(folder, names, index)
  return [file for file in opened if not row_files.is_row_file(file) and not is_trace(file)]


def is_trace(opened: TensorFile) -> bool:
  """`fnx trace` may have been told to write beside the weights."""
  return TRACE_KEY in opened.metadata


def _read(path: Location) -> bytes:
  content = path.read_bytes()
  OpenFile(on_disk(path)).refuse_lfs_pointer()
  return content


def _with_orbax_files(folder: Location) -> Path:
  """Orbax opens only a folder on disk. The marker comes last, as a sign that the rest is there."""
  if isinstance(folder, RemotePath):
    names = (name for name in folder.server.names if name.startswith(f"{orbax_layout.PARAMS}/"))
    hub.download(read_each(open_location, [folder / name for name in names], "listing"))
    (folder / orbax_layout.MARKER).read_bytes()
  return on_disk(folder)


def _renamed(stored: Mapping[str, Any]) -> Tensors:
  return aliases.renamed(stored, _published_name)


def _is_of_head(name: str) -> bool:
  return "mtp." in name and _published_name(name).startswith("mtp.")


def _published_name(name: str) -> str:
  """A text-only fine-tune has no `language_model` level, and MLX has it first."""
  for pattern, replacement in _RENAMES:
    name = pattern.sub(replacement, name)
  return name
