"""Say how much memory a run needs, and whether it fits. Nothing is loaded."""

import json
import sys

from absl import flags

from fnx.cli import ideas, inputs
from fnx.config import Config, with_overrides, with_yarn
from fnx.engine import plan
from fnx.errors import FnxError
from fnx.memory.size_classes import SCORE_CHUNK
from fnx.speculative import STRATEGIES
from fnx.storage.paths import read_input, user_path
from fnx.validation.json_files import parse_object
from fnx.weights import PRESETS, Checkpoint, sources

_DOES_NOT_FIT = 2  # an exit status; 1 is bad input


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_model_flags(values)
  inputs.define_device_flags(values)
  inputs.define_backend_flag(values)
  flags.DEFINE_float("host_gib", None, "Beside a card; else as found.", 0.001, 2**20, values)
  ideas.define_idea_flag(values)
  flags.DEFINE_string("config", None, "A config.json, in place of --model.", values)
  flags.DEFINE_enum("preset", None, PRESETS, "A shape, in place of --model.", values)
  flags.DEFINE_integer("context", 4096, "Tokens in each sequence.", 1, None, values)
  flags.DEFINE_integer("batch", 1, "Sequences at once.", 1, None, values)
  flags.DEFINE_integer("depth", None, "Drafts in each round, if that is fixed.", 0, None, values)
  inputs.define_chunk_flag(values)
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
    parts=ideas.given(values),
    dtype=values.dtype or "bfloat16",
    image_tokens=values.image_tokens,
    backend=values.backend,
    device_bytes=inputs.device_bytes(values),
    host_bytes=values.host_gib and round(values.host_gib * 2**30),
    **{name: getattr(values, name) for name in ("depth", "chunk", "rollback", "weights", "score")},
  )
  on_device = {**planned.parts, "total": planned.total, "device": planned.device}
  on_host = {"mapped": planned.mapped}
  if planned.host is not None:
    on_host = {**planned.host_parts, "host_total": planned.host_total, "host": planned.host}
  if values.json:
    print(json.dumps({**on_device, **on_host, "fits": planned.fits}))
  else:
    _print_sizes(on_device)
    print(end="" if planned.host is None else "\n")
    _print_sizes(on_host)
    each = f" on each of {values.mesh} devices" if (values.mesh or 1) > 1 else ""
    print(f"\nIt {'fits' if planned.fits else 'does not fit'}{each}.")
    if planned.mapped and planned.host is None:
      print("The routed experts are mapped: they stay in their files. The rest is resident.")
    elif planned.mapped:
      share = planned.expert_cache / planned.mapped
      print(f"The routed experts are mapped: the host holds them, and the card caches {share:.0%}.")
    if isinstance(model, Config):
      print("This is from the config alone, so the weights count as unquantised.")
  if not planned.fits:
    sys.exit(_DOES_NOT_FIT)


def _print_sizes(sizes: dict[str, int]) -> None:
  for name, size in sizes.items():
    print(f"{name:12}{size:18,} bytes{size / 2**30:10.2f} GiB")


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
  return inputs.open_checkpoint(values, needs_head=values.depth != 0)
