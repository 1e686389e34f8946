"""Write a random checkpoint in the published layout."""

from absl import flags

from fnx.cli import outputs
from fnx.weights import PRESETS, random_weights, save
from fnx.weights.synthetic import TOWER_PRESETS


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_enum("preset", "tiny", PRESETS, "slice has the published widths.", values)
  flags.DEFINE_string("out", None, "A new or empty folder.", values)
  flags.DEFINE_integer("seed", 0, "Of the weights.", 0, None, values)
  flags.DEFINE_bool("tower", False, "Add a vision tower; slice gets the published shape.", values)


def run(values: flags.FlagValues) -> None:
  # `save` would replace a checkpoint, and random weights should never replace trained ones.
  out = outputs.folder(values)
  vision = TOWER_PRESETS[values.preset] if values.tower else None
  save(random_weights(PRESETS[values.preset], seed=values.seed, vision=vision), out)
