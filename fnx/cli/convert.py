"""Write a checkpoint of any layout in the published one or in Orbax, quantised if you like."""

from absl import flags

from fnx.cli import inputs, outputs
from fnx.weights import convert
from fnx.weights.save import LAYOUTS


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_model_flags(values)
  flags.DEFINE_string("out", None, "A new or empty folder.", values)
  flags.DEFINE_enum(
    "layout",
    "safetensors",
    LAYOUTS,
    "Without --bits, safetensors decodes quantised weights.",
    values,
  )
  flags.DEFINE_integer("bits", None, "Quantise to 4 or 8.", flag_values=values)
  flags.DEFINE_integer(
    "table_bits", None, "The table's own; 16 is unquantised.", flag_values=values
  )
  flags.DEFINE_integer("group_size", 64, "Inputs per scale, with --bits.", flag_values=values)


def run(values: flags.FlagValues) -> None:
  out = outputs.folder(values)
  checkpoint = inputs.open_checkpoint(values)
  convert(
    checkpoint,
    out,
    layout=values.layout,
    bits=values.bits,
    group_size=values.group_size,
    table_bits=values.table_bits,
  )
