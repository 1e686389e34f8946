"""Write a checkpoint of any layout in the published one, Orbax or GGUF, quantised if you like."""

from collections.abc import Sequence

from absl import flags

from fnx.cli import inputs, outputs
from fnx.errors import FnxError
from fnx.storage.paths import read_tokens
from fnx.weights import convert
from fnx.weights.save import LAYOUTS


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_model_flags(values)
  flags.DEFINE_string("out", None, "A new or empty folder, or for GGUF a new file.", values)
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
  flags.DEFINE_list(
    "types", None, "For GGUF: PATTERN=TYPE, as in 'ffn_*_exps=Q4_0,*=Q8_0'.", values
  )
  flags.DEFINE_string("experts", None, "A .npy or JSON file of those to keep, by layer.", values)


def run(values: flags.FlagValues) -> None:
  is_a_file = (values.out or "").endswith(".gguf")
  if is_a_file and values.layout != "gguf":
    raise FnxError(
      f"--out names a GGUF file, but the layout is {values.layout}; give --layout=gguf"
    )
  out = values.out if is_a_file else outputs.folder(values)
  types = _types(values.types or ())
  checkpoint = inputs.open_checkpoint(values)
  convert(
    checkpoint,
    out,
    layout=values.layout,
    bits=values.bits,
    group_size=values.group_size,
    table_bits=values.table_bits,
    types=types,
    experts=read_tokens(values.experts) if values.experts else None,
  )


def _types(assignments: Sequence[str]) -> dict[str, str]:
  """A type alone is for every matrix."""
  types: dict[str, str] = {}
  for assignment in assignments:
    pattern, _, kind = assignment.rpartition("=")
    if types.setdefault(pattern or "*", kind.upper()) != kind.upper():
      raise FnxError(f"--types gives {pattern or '*'} two types")
  return types
