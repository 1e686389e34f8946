"""From what a user names to the reader of its layout."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

from fnx.config import Config
from fnx.errors import FnxError
from fnx.storage import staging
from fnx.storage.paths import user_path
from fnx.storage.remote import Location, listed, on_disk
from fnx.weights import hub
from fnx.weights.formats import orbax_layout, tuned, unapplied
from fnx.weights.formats.contents import Contents, Head, HeadPlace
from fnx.weights.formats.gguf import layout as gguf_layout
from fnx.weights.formats.gguf import places as gguf_places
from fnx.weights.formats.gguf import tower as gguf_tower
from fnx.weights.formats.safetensors import folders

Source = str | os.PathLike[str] | None

Result = TypeVar("Result")

_BUNDLED = Path(__file__).parent.parent / "bundled"


def is_hub_id(source: Source) -> bool:
  return (
    isinstance(source, str)
    and not staging.current(user_path(source)).exists()
    and hub.is_id(source)
  )


def find(
  source: Source, draft_head: Source | Literal[False] = None, above: tuple[Path, ...] = ()
) -> Contents:
  """A head kept apart is found beside a checkpoint that has none. `draft_head` replaces any.

  `above` are the tuned models that have led here.
  """
  if is_hub_id(source):
    with hub.visiting(str(source)) as (root, tag):
      found = _find_at(_model_in(root, tag))
  else:
    found = from_one_save(source, lambda: _find_at(_locate(source), above))
  if draft_head is None:
    return found
  head = None
  if draft_head is not False:
    opener = functools.partial(_open_named_head, draft_head, found.config)
    head = HeadPlace(str(draft_head), opener, is_named=True)
  changed = {name: x for name, x in found.tuned.items() if not name.startswith("mtp.")}
  return dataclasses.replace(found, head=head, tuned=changed, draft_norms=None)


def from_one_save(source: Source, read: Callable[[], Result]) -> Result:
  """Calls `read` again if a save replaces the checkpoint meanwhile."""
  folder = _BUNDLED if source is None else user_path(source)
  anchor = tuned.MARKER if (folder / tuned.MARKER).exists() else "config.json"
  return staging.read_whole(folder, anchor, read)


def config_without_headers(source: Source) -> Config | None:
  """That of a repository in the Orbax layout, which cannot be opened before its download."""
  if not is_hub_id(source):
    return None
  with hub.visiting(str(source)) as (root, _):
    if (root / orbax_layout.MARKER).exists() and not on_disk(root / orbax_layout.MARKER).exists():
      return folders.small_files(root)[0]
  return None


def _locate(source: Source) -> Location:
  """A checkpoint's folder, or the first file of a GGUF model."""
  if source is None:
    return _BUNDLED
  given = user_path(source)
  if given.suffix == ".gguf" and not given.is_dir():
    # Only its folder is resolved: in the Hugging Face cache, the file is a link to a nameless blob.
    path = given.parent.resolve() / given.name
    if not path.exists():
      raise FnxError(f"{source} does not exist")
    return path
  folder = staging.current(given)
  if not folder.exists() and not given.exists():
    raise FnxError(f"{source} does not exist{hub.hint_for(str(source))}")
  if not folder.is_dir():
    kind = "a file" if folder.is_file() else "a pipe, but a model is read in place"
    raise FnxError(f"{source} is {kind}; name the folder that holds config.json, or a .gguf file")
  if (folder / "refs/main").is_file():  # a repository's root in that cache
    folder = folder / "snapshots" / (folder / "refs/main").read_text().strip()
  return folder if (folder / tuned.MARKER).exists() else _model_in(folder)


def _model_in(folder: Location, tag: str | None = None) -> Location:
  if not tag and (folder / "config.json").exists() and listed(folder, "*.safetensors"):
    return folder
  return gguf_places.model_in(folder, tag) or folder


def _find_at(path: Location, above: tuple[Path, ...] = ()) -> Contents:
  found = _open_layout(path, above)
  beside = unapplied.adapters_in(path if path.is_dir() else path.parent)
  return dataclasses.replace(found, unapplied=found.unapplied | beside)


def _open_layout(path: Location, above: tuple[Path, ...]) -> Contents:
  if isinstance(path, Path) and (path / tuned.MARKER).exists():
    if path in above:
      raise FnxError(f"{path} is among its own bases; correct base in {tuned.MARKER}")
    return tuned.find(path, functools.partial(find, above=(*above, path)))
  if path.suffix == ".gguf" and not path.is_dir():
    found = gguf_tower.found_beside(gguf_layout.find(path), path)
    beside = gguf_places.head_beside(path)
  else:
    found = folders.find(path)
    beside = folders.head_beside(path)
  if found.head or not beside:
    return found
  head = HeadPlace(str(beside), functools.partial(_open_head, beside, found.config))
  return dataclasses.replace(found, head=head, draft_norms=None)


def _open_named_head(source: str | os.PathLike[str], config: Config) -> Head:
  if is_hub_id(source):
    with hub.visiting(str(source)) as (root, tag):
      return _open_head(root, config, tag)
  if not (path := user_path(source)).exists():
    raise FnxError(f"the draft head {source} does not exist{hub.hint_for(str(source))}")
  return _open_head(path, config)


def _open_head(path: Location, config: Config, tag: str | None = None) -> Head:
  if path.is_dir() and (tag or not listed(path, "*.safetensors")):
    heads = gguf_places.heads_in(path) or listed(path, "[!.]*.gguf")
    path = [*(gguf_places.tagged(path, heads, tag) if tag else heads), path][0]
  if path.suffix == ".gguf" and not path.is_dir():
    return gguf_layout.open_head(path, config)
  return folders.open_head(path)
