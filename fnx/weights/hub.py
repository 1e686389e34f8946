"""Downloading a checkpoint by its Hugging Face id."""

from collections.abc import Sequence
from pathlib import Path

from fnx.config import Config
from fnx.errors import FnxError, one_line, parse_json_object


def download(repo_id: str, patterns: Sequence[str]) -> Path:
  """Fetches the config first: the wrong model is refused before its weights are downloaded."""
  import huggingface_hub  # slow to import, and not needed for a folder

  try:
    config = Path(huggingface_hub.hf_hub_download(repo_id, "config.json"))
    Config.from_dict(parse_json_object(config.read_bytes(), f"config.json of {repo_id}"))
    return Path(huggingface_hub.snapshot_download(repo_id, allow_patterns=list(patterns)))
  except FnxError:
    raise
  except Exception as error:  # the hub's own errors and its HTTP client's share no base
    raise FnxError(
      f"{repo_id} is not a folder, and the Hugging Face Hub did not serve it: {one_line(error)}"
    ) from error
