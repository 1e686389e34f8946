"""A fine-tuned model: a folder with what changed, and the name of the checkpoint it changes."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fnx.errors import FnxError, check_version, parse_json_object
from fnx.ple.formats import layouts, provenance
from fnx.ple.formats.stored import Patch
from fnx.storage import staging, tensor_files
from fnx.weights.contents import Contents
from fnx.weights.matrices import Matrix, peek
from fnx.weights.norms import DRAFT_CHOICES
from fnx.weights.tree import TRUNK, table_prefixes

MARKER = "fnx_tuned.json"
_VERSION = 1


def write(
  folder: Path,
  base: Contents,
  source: str | None,
  options: Mapping[str, str],
  params: Mapping[str, np.ndarray],
  patches: Sequence[Patch],
) -> None:
  """`source` names the base as `load` takes it, and `options` are those that it was opened with."""
  tensors = dict(params)
  for prefix, patch in zip(table_prefixes(base.config), patches, strict=False):
    tensors.update(layouts.patch_tensors(patch, prefix))
  is_path = source is not None and Path(source).expanduser().exists()
  marker = {
    "version": _VERSION,
    # Relative too, so that the two folders can move together.
    "base": [os.path.relpath(base.path, folder.resolve()), str(base.path)] if is_path else [source],
    "base_digest": digest(base),
    "options": dict(options),
  }
  with staging.replacing(folder, lambda name: name.startswith(("model", MARKER))) as staged:
    tensor_files.write_folder(staged, tensors)
    (staged / MARKER).write_text(json.dumps(marker, indent=2) + "\n")


def find(folder: Path, find_base: Callable[..., Contents]) -> Contents:
  marker = parse_json_object((folder / MARKER).read_bytes(), str(folder / MARKER))
  check_version(folder, marker.get("version"), _VERSION)
  try:
    names = marker["base"]
    expected = marker["base_digest"]
    options = dict(marker["options"])
    paths = [folder / name for name in names if len(names) > 1 and (folder / name).exists()]
    source = paths[0] if paths else names[-1]
  except (KeyError, TypeError, IndexError, ValueError) as error:
    raise FnxError(f"{folder / MARKER} is damaged at {error}") from error
  if len(names) > 1 and (not paths or paths[0].samefile(folder)):
    raise FnxError(f"{folder} was tuned from {source}, which is gone; correct base in {MARKER}")
  base = find_base(source, options.get("draft_head"))
  if digest(base) != expected:
    raise FnxError(f"{folder} was tuned from another checkpoint than {base.path} now holds")
  tensors = tensor_files.merged(tensor_files.open_folder(folder))
  rows = [
    layouts.take_patch(tensors, prefix, layer)
    for prefix, layer in zip(table_prefixes(base.config), base.rows, strict=True)
  ]
  return dataclasses.replace(
    base,
    path=folder,
    layout=f"{base.layout}, fine-tuned",
    rows=rows,
    tuned=base.tuned | tensors,
    norms=options.get("norms", base.norms),
    draft_norms=_draft_norms(options, tensors) or base.draft_norms,
  )


def _draft_norms(options: Mapping[str, str], tuned: Mapping[str, Any]) -> str | None:
  """A base without a head is recorded as "raw", which must not bind one that is found later."""
  recorded = options.get("draft_norms")
  had_head = "draft_head" in options or any(name.startswith("mtp.") for name in tuned)
  return recorded if recorded in DRAFT_CHOICES and (had_head or recorded != "raw") else None


def digest(base: Contents) -> str:
  """Of samples of the table and of the embedding, which tell checkpoints apart at once."""
  name = f"{TRUNK}embed_tokens.weight"
  embedding = peek(base.tensors, f"{name}_packed" if f"{name}_packed" in base.tensors else name)
  rows = embedding.read(0, 16) if isinstance(embedding, Matrix) else embedding[:16]
  return hashlib.sha256(
    np.asarray(rows).tobytes() + provenance.sample_digest(base.rows).encode()
  ).hexdigest()
