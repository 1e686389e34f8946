"""Warnings of settings and files that would change a checkpoint's output, which fnx leaves out."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Mapping

from fnx.config import unread_rope_settings
from fnx.errors import FnxError
from fnx.storage.remote import Location
from fnx.validation.json_files import parse_object

# PEFT's and MLX's.
ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
# The first two name code that comes with a checkpoint. The rest are for other architectures'
# forms of attention, routing and logits, which some engines apply to any model.
_CONFIG_KEYS = (
  "auto_map",
  "model_file",
  "dual_chunk_attention_config",
  "use_sliding_window",
  "attn_logit_softcapping",
  "final_logit_softcapping",
)
_NEUTRAL_AT_ONE = ("logit_scale", "routed_scaling_factor")


def warn(setting: str, place: object) -> None:
  logging.getLogger("fnx").warning("fnx does not apply %s, in %s.", setting, place)


def adapters_in(folder: Location) -> tuple[Location, ...]:
  """The first file that shows one, there or in a folder named `adapter`."""
  names = (*ADAPTERS, "adapter_config.json")
  files = (place / name for place in (folder, folder / "adapter") for name in names)
  return tuple(itertools.islice((file for file in files if file.exists()), 1))


def warn_of_adapters(files: Iterable[Location]) -> None:
  for file in files:
    logging.getLogger("fnx").warning(
      "Running without the adapter %s, in %s. --adapter applies one in PEFT's format.",
      file.name,
      file.parent,
    )


def warn_of_settings(files: Mapping[str, bytes]) -> None:
  published = parse_object(files["config.json"], "config.json")
  for setting in unread_rope_settings(published):
    warn(setting, "config.json")
  both_levels = {**published, **published.get("text_config", {})}
  for key, value in both_levels.items():
    if value and (key in _CONFIG_KEYS or (key in _NEUTRAL_AT_ONE and value != 1)):
      warn(key, "config.json")
  with contextlib.suppress(FnxError):  # damage is reported when the file is needed
    settings = parse_object(files.get("tokenizer_config.json", b"{}"), "")
    for key in filter(settings.get, ("add_bos_token", "add_eos_token")):
      warn(key, "tokenizer_config.json")
