"""Say how much memory a run needs, and whether it fits. Nothing is loaded."""

import json
import sys

from absl import flags

from fnx.cli import ideas, inputs
from fnx.config import Config, with_overrides, with_yarn
from fnx.engine import plan
from fnx.engine.chunks import CHUNK, SCORE_CHUNK
from fnx.engine.drafting import STRATEGIES
from fnx.errors import FnxError
from fnx.storage.paths import read_input, user_path
from fnx.validation.json_files import parse_object
from fnx.weights import PRESETS, Checkpoint, sources

_DOES_NOT_FIT = 2  # an exit status; 1 is bad input


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_model_flags(values)
  inputs.define_device_flags(values)
  ideas.define_idea_flag(values)
  flags.DEFINE_string("config", None, "A config.json, in place of --model.", values)
  flags.DEFINE_enum("preset", None, PRESETS, "A shape, in place of --model.", values)
  flags.DEFINE_integer("context", 4096, "Tokens in each sequence.", 1, None, values)
  flags.DEFINE_integer("batch", 1, "Sequences at once.", 1, None, values)
  flags.DEFINE_integer("depth", 3, "Drafts per round.", 0, None, values)
  flags.DEFINE_integer("chunk", CHUNK, "Most tokens per prefill step.", 1, None, values)
  flags.DEFINE_integer("image_tokens", 0, "Of the largest image; 0 is no tower.", 0, None, values)
  flags.DEFINE_enum("rollback", "trail", STRATEGIES, "How drafts are undone.", values)
  flags.DEFINE_bool("score", False, "Plan for `fnx score`, with its logits.", values)
  flags.DEFINE_bool("json", False, "Print one JSON object of bytes.", values)


def run(values: flags.FlagValues) -> None:
  if values.score:
    values.set_default("chunk", SCORE_CHUNK)
    values.set_default("depth", 0)
  model = _model(values)
  if isinstance(model, Config) and values.yarn:
    model = with_yarn(model, values.yarn)
  if isinstance(model, Config):
    model = with_overrides(model, ideas.overrides(values.set))
  planned = plan(
    model,
    values.context,
    values.batch,
    mesh=values.mesh or 1,
    parts=ideas.parts(values.idea),
    dtype=values.dtype or "bfloat16",
    image_tokens=values.image_tokens,
    device_bytes=inputs.device_bytes(values),
    **{name: getattr(values, name) for name in ("depth", "chunk", "rollback", "weights", "score")},
  )
  sizes = {**planned.parts, "total": planned.total, "device": planned.device}
  sizes["mapped"] = planned.mapped
  if values.json:
    print(json.dumps({**sizes, "fits": planned.fits}))
  else:
    for name, size in sizes.items():
      print(f"{name:10}{size:20,} bytes{size / 2**30:10.2f} GiB")
    each = f" on each of {values.mesh} devices" if (values.mesh or 1) > 1 else ""
    print(f"\nIt {'fits' if planned.fits else 'does not fit'}{each}.")
    if planned.mapped:
      print("The routed experts are mapped: they stay in their files. The rest is resident.")
    if isinstance(model, Config):
      print("This is from the config alone, so the weights count as unquantised.")
  if not planned.fits:
    sys.exit(_DOES_NOT_FIT)


def _model(values: flags.FlagValues) -> Checkpoint | Config:
  if sum(given is not None for given in (values.model, values.config, values.preset)) > 1:
    raise FnxError("give only one of --model, --config and --preset")
  if values.preset:
    return PRESETS[values.preset]
  if config := sources.config_without_headers(values.model):
    return config
  path = user_path(values.config or values.model or "")
  if (
    values.model
    and path.is_dir()
    and not any(path.rglob("*.safetensors"))
    and not any(path.rglob("*.gguf"))
  ):
    path /= "config.json"
  if values.config or path.suffix == ".json":
    return Config.from_dict(parse_object(read_input(path), path))
  return inputs.open_checkpoint(values, needs_head=bool(values.depth))
