"""From what a user names to the reader of its layout."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Literal

from fnx.errors import FnxError
from fnx.storage import staging
from fnx.weights import folders, gguf_layout, hub, tuned
from fnx.weights.found import Found
from fnx.weights.matrices import Tensors

Source = str | os.PathLike[str] | None

_BUNDLED = Path(__file__).parent.parent / "bundled"


def is_hub_id(source: Source) -> bool:
  is_like_one = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source)
  return bool(is_like_one) and not staging.current(Path(str(source))).exists()


def locate(source: Source) -> Path:
  """A checkpoint's folder, or the first file of a GGUF model."""
  if source is None:
    return _BUNDLED
  given = hub.download(str(source)) if is_hub_id(source) else Path(source).expanduser()
  if given.suffix == ".gguf" and not given.is_dir():
    # Only its folder is resolved: in the Hugging Face cache, the file is a link to a nameless blob.
    path = given.parent.resolve() / given.name
    if not path.exists():
      raise FnxError(f"{source} does not exist")
    return path
  folder = staging.current(given)
  if not folder.is_dir():
    is_file = "is a file; name the folder that holds config.json, or a .gguf file"
    raise FnxError(f"{source} {is_file if folder.exists() else 'does not exist'}")
  if (folder / "refs/main").is_file():  # a repository's root in that cache
    folder = folder / "snapshots" / (folder / "refs/main").read_text().strip()
  has_safetensors = (folder / "config.json").exists() and any(folder.glob("*.safetensors"))
  if has_safetensors or not (models := gguf_layout.models_in(folder)):
    return folder
  if len(models) > 1:
    raise FnxError(f"{source} holds several models; name one: {', '.join(m.name for m in models)}")
  return models[0]


def find(source: Source, draft_head: Source | Literal[False] = None) -> Found:
  """A head kept apart is found beside a checkpoint that has none. `draft_head` replaces any."""
  path = locate(source)
  if (path / tuned.MARKER).exists():
    found, beside = tuned.find(path, find), None
  elif path.is_dir():
    found, beside = folders.find(path), path.with_name(f"{path.name}-mtp")
  else:
    found, beside = gguf_layout.find(path), gguf_layout.head_beside(path)
  trunk = {name: tensor for name, tensor in found.tensors.items() if not name.startswith("mtp.")}
  if draft_head is None and len(trunk) == len(found.tensors) and beside and beside.exists():
    draft_head = beside
  if draft_head is not None:
    tensors = {} if draft_head is False else _find_head(draft_head, found)
    found = dataclasses.replace(
      found,
      tensors=trunk | tensors,
      tuned={name: x for name, x in found.tuned.items() if not name.startswith("mtp.")},
      has_published_names=found.has_published_names
      and "mtp.layers.0.mlp.switch_mlp.up_proj.weight" not in tensors,
      draft_norms=None,
    )
  has_head = any(name.startswith("mtp.") for name in found.tensors)
  config = dataclasses.replace(found.config, mtp_num_hidden_layers=int(has_head))
  return dataclasses.replace(found, config=config)


def _find_head(source: str | os.PathLike[str], trunk: Found) -> Tensors:
  path = hub.download_head(str(source)) if is_hub_id(source) else Path(source).expanduser()
  if not path.exists():
    raise FnxError(f"the draft head {source} does not exist")
  if path.suffix == ".gguf":
    return gguf_layout.find_head(path, trunk.config)
  return folders.find_head(path)
