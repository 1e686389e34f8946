"""Downloading a checkpoint by its Hugging Face id."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnx.config import Config
from fnx.errors import FnxError, one_line, parse_json_object
from fnx.ple import hotness
from fnx.storage import tensor_files
from fnx.weights import folders, orbax_layout

_TENSORS = ["*.safetensors", tensor_files.INDEX]


@contextlib.contextmanager
def _client(repo_id: str) -> Iterator[Any]:
  import huggingface_hub  # slow to import, and not needed for a folder

  try:
    yield huggingface_hub
  except FnxError:
    raise
  except Exception as error:  # the hub's own errors and its HTTP client's share no base
    hint = "; for GGUF, name a quantisation, as in OWNER/REPO:Q4_K_M" * ("GGUF" in repo_id)
    raise FnxError(
      f"{repo_id} is not a folder, and the Hugging Face Hub did not serve it:"
      f" {one_line(error)}{'' if ':' in repo_id else hint}"
    ) from error


def fetch_config(repo_id: str) -> Config:
  with _client(repo_id) as client:
    path = Path(client.hf_hub_download(repo_id, "config.json"))
    return Config.from_dict(parse_json_object(path.read_bytes(), f"config.json of {repo_id}"))


def download(repo_id: str) -> Path:
  """Fetches the config first: the wrong model is refused before its weights are downloaded."""
  if ":" in repo_id:
    return _download_gguf(repo_id)
  fetch_config(repo_id)
  orbax = orbax_layout.MARKER, f"{orbax_layout.PARAMS}/*"
  with _client(repo_id) as client:
    wanted = [*folders.SMALL_FILES, *_TENSORS, *orbax, hotness.FILE]
    return Path(client.snapshot_download(repo_id, allow_patterns=wanted))


def download_head(repo_id: str) -> Path:
  with _client(repo_id) as client:
    return Path(client.snapshot_download(repo_id, allow_patterns=_TENSORS))


def _download_gguf(name: str) -> Path:
  repo_id, quantisation = name.split(":")
  patterns = [f"*-{quantisation}.gguf", f"*-{quantisation}-?????-of-?????.gguf"]
  with _client(name) as client:
    folder = Path(client.snapshot_download(repo_id, allow_patterns=patterns))
  paths = sorted(path for pattern in patterns for path in folder.rglob(pattern))
  if not (models := [path for path in paths if not path.name.startswith(("mtp-", "mmproj"))]):
    raise FnxError(f"{repo_id} has no GGUF file for {quantisation}")
  return models[0]
