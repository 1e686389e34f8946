"""Write a random checkpoint in the published layout."""

from pathlib import Path

from absl import flags

from fnx.errors import FnxError
from fnx.weights import PRESETS, random_weights, save


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_enum("preset", "tiny", PRESETS, "slice has the published widths.", values)
  flags.DEFINE_string("out", None, "A new or empty folder.", values)
  flags.DEFINE_integer("seed", 0, "Of the weights.", 0, None, values)


def run(values: flags.FlagValues) -> None:
  if not values.out:
    raise FnxError("give --out=FOLDER")
  out = Path(values.out).expanduser()
  # `save` would replace a checkpoint, and random weights should never replace trained ones.
  if out.exists() and (out.is_file() or any(out.iterdir())):
    raise FnxError(f"{values.out} exists and is not an empty folder")
  save(random_weights(PRESETS[values.preset], seed=values.seed), out)
