"""Write a random checkpoint in the published layout."""

from absl import flags

from fnx.cli import outputs
from fnx.weights import PRESETS, random_weights, save


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_enum("preset", "tiny", PRESETS, "slice has the published widths.", values)
  flags.DEFINE_string("out", None, "A new or empty folder.", values)
  flags.DEFINE_integer("seed", 0, "Of the weights.", 0, None, values)


def run(values: flags.FlagValues) -> None:
  # `save` would replace a checkpoint, and random weights should never replace trained ones.
  out = outputs.folder(values)
  save(random_weights(PRESETS[values.preset], seed=values.seed), out)
