"""Train a model and its tokenizer on a folder of text. Run it again to resume."""

import json
from pathlib import Path

from absl import flags

from fnx.config import Config
from fnx.errors import FnxError, parse_json_object
from fnx.train import Recipe, standard_library, train


def define_flags(values: flags.FlagValues) -> None:
  default = Recipe()
  flags.DEFINE_string("data", None, "A folder of UTF-8 text files.", values)
  flags.DEFINE_bool("stdlib", False, "Read this Python's standard library instead.", values)
  flags.DEFINE_string("out", None, "The run's folder. The model is written to OUT/model.", values)
  flags.DEFINE_string(
    "config", None, "A config.json; by default the bundled model's shape.", values
  )
  flags.DEFINE_list("include", None, "Globs for the file names to read; else all.", values)
  flags.DEFINE_list("exclude", None, "Globs for file and folder names to skip.", values)
  flags.DEFINE_integer("steps", default.steps, "Optimiser steps.", flag_values=values)
  flags.DEFINE_integer("batch", default.batch, "Windows per step.", flag_values=values)
  flags.DEFINE_integer("window", default.window, "Tokens per window.", flag_values=values)
  flags.DEFINE_float("learning_rate", default.learning_rate, "Its peak.", flag_values=values)
  flags.DEFINE_integer("seed", default.seed, "For weights and data order.", flag_values=values)
  flags.DEFINE_integer("save_every", 200, "Steps between checkpoints.", flag_values=values)


def run(values: flags.FlagValues) -> None:
  if not values.out or bool(values.data) == values.stdlib:
    raise FnxError("train needs --out=FOLDER, and either --data=FOLDER or --stdlib")
  data, base = standard_library() if values.stdlib else (values.data, Recipe())
  config = base.config
  if values.config is not None:
    config = Config.from_dict(parse_json_object(Path(values.config).read_bytes(), values.config))
  recipe = Recipe(
    config=config,
    include=tuple(values.include or base.include),
    exclude=(*base.exclude, *(values.exclude or ())),
    **{
      name: getattr(values, name) for name in ("steps", "batch", "window", "learning_rate", "seed")
    },
  )
  print(json.dumps(train(data, values.out, recipe, save_every=values.save_every), indent=2))
