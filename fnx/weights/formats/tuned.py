"""A fine-tuned model: a folder with what changed, and the name of the checkpoint it changes."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from fnx.errors import FnxError
from fnx.ple.formats import layouts, provenance
from fnx.ple.formats.stored import Overlay
from fnx.storage import digests, staging, tensor_files
from fnx.storage.paths import user_path
from fnx.validation.json_files import Fields, FileName, read_versioned
from fnx.weights.formats.contents import Contents
from fnx.weights.formats.gguf.earlier import as_held_earlier
from fnx.weights.formats.matrices import Matrix, peek
from fnx.weights.formats.norms import DRAFT_CHOICES
from fnx.weights.tree import TRUNK, table_prefixes

MARKER = "fnx_tuned.json"
_VERSION = 1


class _Options(Fields):
  norms: Literal["raw", "folded"] | None = None
  draft_norms: str | None = None
  draft_head: FileName | None = None


class _Marker(Fields):
  base: Annotated[list[FileName | None], pydantic.Field(min_length=1, max_length=2)]
  base_digest: str
  options: _Options
  files: dict[FileName, digests.FileDigest] = {}  # earlier releases wrote none


def write(
  folder: Path,
  base: Contents,
  source: str | None,
  options: Mapping[str, str],
  params: Mapping[str, np.ndarray],
  overlays: Sequence[Overlay],
) -> None:
  """`source` names the base as `load` takes it, and `options` are those that it was opened with."""
  tensors = dict(params)
  for prefix, overlay in zip(table_prefixes(base.config), overlays, strict=False):
    tensors.update(layouts.overlay_tensors(overlay, prefix))
  is_path = source is not None and user_path(source).exists()
  marker: dict[str, Any] = {
    "version": _VERSION,
    # Relative too, so that the two folders can move together.
    "base": [os.path.relpath(base.path, folder.resolve()), str(base.path)] if is_path else [source],
    "base_digest": known_digests(base)[0],
    "options": dict(options),
  }
  size = sum(tensor.nbytes for tensor in tensors.values())
  with staging.replacing(folder, lambda name: name.startswith(("model", MARKER)), size) as staged:
    tensor_files.write_folder(staged, tensors)
    marker["files"] = {name: x.model_dump() for name, x in digests.of_tensor_files(staged).items()}
    (staged / MARKER).write_text(json.dumps(marker, indent=2) + "\n")


def find(folder: Path, find_base: Callable[..., Contents]) -> Contents:
  marker = read_versioned(_Marker, (folder / MARKER).read_bytes(), folder / MARKER, _VERSION)
  source: Path | str | None = marker.base[-1]
  if len(marker.base) > 1:
    paths = [folder / name for name in marker.base if name and (folder / name).exists()]
    if not paths or paths[0].samefile(folder):
      raise FnxError(f"{folder} was tuned from {source}, which is gone; correct base in {MARKER}")
    source = paths[0]
  base = find_base(source, marker.options.draft_head)
  if marker.base_digest not in known_digests(base):
    raise FnxError(f"{folder} was tuned from another checkpoint than {base.path} now holds")
  digests.check_files(folder, marker.files)
  tensors = tensor_files.merged(tensor_files.open_folder(folder))
  rows = [
    layouts.take_overlay(tensors, prefix, layer)
    for prefix, layer in zip(table_prefixes(base.config), base.rows, strict=True)
  ]
  return dataclasses.replace(
    base,
    path=folder,
    bases=(base.path, *base.bases),
    layout=f"{base.layout}, fine-tuned",
    rows=rows,
    unapplied={},  # it was tuned without them
    tuned=base.tuned | tensors,
    norms=marker.options.norms or base.norms,
    draft_norms=_draft_norms(marker.options, tensors) or base.draft_norms,
  )


def _draft_norms(options: _Options, tuned: Mapping[str, Any]) -> str | None:
  """A base without a head is recorded as "raw", which must not bind one that is found later."""
  recorded = options.draft_norms
  had_head = options.draft_head or any(name.startswith("mtp.") for name in tuned)
  return recorded if recorded in DRAFT_CHOICES and (had_head or recorded != "raw") else None


def identities(base: Contents, dtype: np.dtype) -> list[list[str]]:
  """What a run records of the model that it tunes, for each of its `known_digests`."""
  return [[str(base.path), digest, dtype.name] for digest in known_digests(base)]


def known_digests(base: Contents) -> list[str]:
  """Of samples of the table and of the embedding, which tell checkpoints apart at once.

  Today's comes first, and then that which earlier releases gave the same checkpoint.
  """
  name = f"{TRUNK}embed_tokens.weight"
  embedding = peek(base.tensors, f"{name}_packed" if f"{name}_packed" in base.tensors else name)
  rows = embedding.read(0, 16) if isinstance(embedding, Matrix) else embedding[:16]
  of_table = provenance.sample_digest(base.rows).encode()
  samples = (np.asarray(each).tobytes() + of_table for each in (rows, as_held_earlier(rows)))
  return [hashlib.sha256(sample).hexdigest() for sample in samples]
