"""Settings and files that would change a checkpoint's output, and that fnx does not apply.

Each is refused, unless the user names its key as one to `ignore`.
"""

import contextlib
from collections.abc import Collection, Mapping

from fnx.config import unread_rope_settings
from fnx.errors import FnxError
from fnx.storage.remote import Location
from fnx.validation.json_files import parse_object

Unapplied = dict[str, str]  # by key: what it is, and where

ADAPTER = "adapter"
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


def refuse(found: Unapplied, ignored: Collection[str]) -> None:
  if keys := [key for key in found if key not in ignored]:
    hint = "--adapter applies one in PEFT's format, and " * (ADAPTER in keys)
    raise FnxError(
      f"fnx does not apply {'; '.join(found[key] for key in keys)}."
      f" {hint}--ignore={','.join(keys)} runs without {'it' if len(keys) == 1 else 'them'}"
    )


def adapters_in(folder: Location) -> Unapplied:
  """There or in a folder named `adapter`. Nothing says whether the weights have it merged in."""
  for place in (folder, folder / "adapter"):
    for name in (*ADAPTERS, "adapter_config.json"):
      if (place / name).exists():
        return {ADAPTER: f"the adapter {name} in {place} unasked"}
  return {}


def settings_in(files: Mapping[str, bytes]) -> Unapplied:
  published = parse_object(files["config.json"], "config.json")
  found = {key: f"{what} in config.json" for key, what in unread_rope_settings(published).items()}
  both_levels = {**published, **published.get("text_config", {})}
  for key, value in both_levels.items():
    if value and (key in _CONFIG_KEYS or (key in _NEUTRAL_AT_ONE and value != 1)):
      found[key] = f"{key} in config.json"
  with contextlib.suppress(FnxError):  # damage is reported when the file is needed
    settings = parse_object(files.get("tokenizer_config.json", b"{}"), "")
    for token in ("bos_token", "eos_token"):
      if settings.get(f"add_{token}") and settings.get(token, True):
        found[f"add_{token}"] = f"add_{token} in tokenizer_config.json"
  return found
