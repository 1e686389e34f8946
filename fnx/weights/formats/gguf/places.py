"""Which of the GGUF files in a folder or a repository are models, their parts, heads or towers."""

import re
from pathlib import Path

from fnx.errors import FnxError
from fnx.storage.remote import Location, listed

HEAD_FOLDERS = ("MTP", "mtp")
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_FILES = "[!.]*.gguf"
_TOWER = re.compile(r"(.*[-_.])?mmproj")
_TOWER_TYPES = ("bf16", "f32", "f16", "q8_0")  # the most faithful first
_NO_MODEL = re.compile(rf"mtp-|imatrix|{_TOWER.pattern}")  # heads, calibrations, vision towers


def parts(path: Location) -> list[Location]:
  if not (match := _PART.fullmatch(path.name)):
    return [path]
  numbers = range(1, max(int(match[3]), 1) + 1)
  return [path.parent / f"{match[1]}-{i:05}-of-{match[3]}.gguf" for i in numbers]


def model_in(folder: Location, tag: str | None = None) -> Location | None:
  """The first file of the one model that is there, or of the one that `tag` picks."""
  models = _models(folder, _FILES)
  is_local = isinstance(folder, Path)
  if not (is_local and models):  # each quantisation may have a folder
    models += _models(folder, f"[!.]*/{_FILES}")
  chosen = tagged(folder, models, tag) if tag else models
  if len(chosen) > 1:
    names = ", ".join(str(path).removeprefix(f"{folder}/") for path in chosen)
    how = "" if is_local else f", by its ending as in {folder}:{_tag(chosen[0])}"
    raise FnxError(f"{folder} holds several models; name one{how}: {names}")
  return chosen[0] if chosen else None


def tagged(folder: Location, paths: list[Location], tag: str) -> list[Location]:
  """Those that end with the tag, in any case. Q4_K_M means UD-Q4_K_M only if nothing else does."""
  ending = re.compile(rf"(.*[-._])?{re.escape(tag.removesuffix('.gguf'))}", re.IGNORECASE)
  matches = [
    path
    for path in paths
    if ending.fullmatch(_stem(path)) or path.parent.name.lower() == tag.lower()
  ]
  if not matches:
    known = ", ".join(sorted(set(map(_tag, paths)))) or "none"
    raise FnxError(f"{folder} has no GGUF file for {tag}; it has {known}")
  return [path for path in matches if _tag(path).lower() == tag.lower()] or matches


def heads_in(folder: Location) -> list[Location]:
  """The best comes first."""
  return [*listed(folder, "mtp-*.gguf"), *_in_head_folder(folder)]


def head_beside(path: Location) -> Location | None:
  """Each quantisation of a model often has a folder of its own, with the heads one level up."""
  folder = path.parent
  heads = sorted(listed(folder, "mtp-*.gguf"), key=lambda head: head.name != f"mtp-{path.name}")
  if folder.name.lower() in path.name.lower():
    heads += listed(folder.parent, "mtp-*.gguf")
  heads += _in_head_folder(folder) + _in_head_folder(folder.parent)
  return heads[0] if heads else None


def towers_beside(path: Location) -> list[Location]:
  """The likeliest comes first: it is named most like the model, and has the published values."""
  folder = path.parent
  places = [folder, folder.parent] if folder.name.lower() in path.name.lower() else [folder]
  towers = [x for place in places for x in listed(place, _FILES) if _TOWER.match(x.name)]

  def rank(tower: Location) -> tuple[int, int]:
    words = _words(tower)
    kinds = (i for i, kind in enumerate(_TOWER_TYPES) if kind in words)
    return -len(words & _words(path) - set(_TOWER_TYPES)), next(kinds, len(_TOWER_TYPES))

  return sorted(towers, key=rank)


def _words(path: Location) -> set[str]:
  return set(re.split(r"[-.]", _stem(path).lower()))


def _in_head_folder(folder: Location) -> list[Location]:
  """A shared head leaves out the trunk's embedding, and Q8_0 is half the size of BF16."""
  heads = [path for name in HEAD_FOLDERS for path in listed(folder / name, _FILES)]
  return sorted(heads, key=lambda x: ("shared" not in x.name.lower(), "q8_0" not in x.name.lower()))


def _models(folder: Location, pattern: str) -> list[Location]:
  paths = (path for path in listed(folder, pattern) if not _NO_MODEL.match(path.name))
  outside = (
    path for path in paths if path.parent == folder or path.parent.name not in HEAD_FOLDERS
  )
  return list(dict.fromkeys(parts(path)[0] for path in outside))


def _stem(path: Location) -> str:
  match = _PART.fullmatch(path.name)
  return match[1] if match else path.name.removesuffix(".gguf")


def _tag(path: Location) -> str:
  """The quantisation's name, such as Q8_0 or UD-Q4_K_XL."""
  match = re.search(r"(UD-)?[^-.]*$", _stem(path), re.IGNORECASE)
  return match[0] if match else ""
