"""Train a model from scratch, or with --only tune a part of one. Run it again to resume."""

import dataclasses
import json
from typing import Any

from absl import flags

from fnx.cli import inputs
from fnx.config import Config
from fnx.errors import FnxError
from fnx.storage.paths import read_input, read_tokens
from fnx.train import Recipe, standard_library, train, tune
from fnx.train.teaching import KL, TEACHING
from fnx.train.tuning import PARTS, TUNING
from fnx.validation.json_files import parse_object
from fnx.weights.adapter import RANK

_OF_TUNING = ("weights", "targets", "rank", "alpha", "other_data", "kl")


def define_flags(values: flags.FlagValues) -> None:
  default = Recipe()
  inputs.define_model_flags(values)
  flags.DEFINE_enum("only", None, PARTS, "What to tune of --model.", values)
  inputs.define_weights_flag(values)
  flags.DEFINE_list("targets", None, "The adapter's matrices; else the mixers' main ones.", values)
  flags.DEFINE_integer("rank", None, f"The adapter's; else {RANK}.", flag_values=values)
  flags.DEFINE_float("alpha", None, "The adapter's; else twice the rank.", flag_values=values)
  flags.DEFINE_string(
    "other_data", None, "Text for rows to leave alone; else Python's own.", values
  )
  flags.DEFINE_float("kl", None, f"The weight of the change on it; else {KL}.", flag_values=values)
  flags.DEFINE_string("tokens", None, "With --only, a file of token ids in place of text.", values)
  flags.DEFINE_string("data", None, "A UTF-8 text file, or a folder of them.", values)
  flags.DEFINE_bool("stdlib", False, "Read this Python's standard library instead.", values)
  flags.DEFINE_string("out", None, "The run's folder, which gets what was trained.", values)
  flags.DEFINE_string(
    "config", None, "A config.json; by default the bundled model's shape.", values
  )
  flags.DEFINE_list("include", None, "Globs for the file names to read; else all.", values)
  flags.DEFINE_list("exclude", None, "Globs for file and folder names to skip.", values)
  for define, name, meaning in (
    (flags.DEFINE_integer, "steps", "How many"),
    (flags.DEFINE_integer, "batch", "Windows or texts per step"),
    (flags.DEFINE_integer, "window", "Tokens per window"),
    (flags.DEFINE_float, "learning_rate", "Its peak"),
  ):
    new, tuning, rows = (getattr(recipe, name) for recipe in (default, TUNING, TEACHING))
    usual = f"{new}; with --only {tuning}, or for rows {rows}"
    define(name, None, f"{meaning}: {usual}.", flag_values=values)
  flags.DEFINE_integer("seed", default.seed, "For weights and data order.", flag_values=values)
  flags.DEFINE_integer("save_every", 200, "Steps between checkpoints.", flag_values=values)


def run(values: flags.FlagValues) -> None:
  if not values.out or sum(map(bool, (values.data, values.stdlib, values.tokens))) != 1:
    raise FnxError("train needs --out=FOLDER, and one of --data=FOLDER, --stdlib and --tokens")
  options = inputs.checkpoint_options(values)
  options |= {name: values[name].value for name in _OF_TUNING if values[name].present}
  if not values.only and (
    values.model or values.tokens or any(x not in (None, [], {}) for x in options.values())
  ):
    raise FnxError(
      "flags that name a model, an adapter or tokens need --only=mtp, ple, lora or rows"
    )
  if values.only and values.config:
    raise FnxError("--config is for a new model, and --only for an existing one")
  data, globs = standard_library() if values.stdlib else (values.data, Recipe())
  names = ("steps", "batch", "window", "learning_rate", "seed")
  changes: dict[str, Any] = {
    name: values[name].value for name in names if values[name].value is not None
  }
  if values.config is not None:
    changes["config"] = Config.from_dict(parse_object(read_input(values.config), values.config))
  recipe = dataclasses.replace(
    {None: Recipe(), "rows": TEACHING}.get(values.only, TUNING),
    include=tuple(values.include or globs.include),
    exclude=(*globs.exclude, *(values.exclude or ())),
    **changes,
  )
  if values.only:
    text = read_tokens(values.tokens) if values.tokens else data
    report = tune(
      values.model, values.only, text, values.out, recipe, save_every=values.save_every, **options
    )
  else:
    report = train(data, values.out, recipe, save_every=values.save_every)
  print(json.dumps(report, indent=2))
