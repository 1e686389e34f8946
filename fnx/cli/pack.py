"""Rewrite the n-gram table as one record per row, for --table."""

import sys

from absl import flags

from fnx.cli import inputs
from fnx.errors import FnxError
from fnx.ple import TableOptions, pack
from fnx.storage.paths import user_path
from fnx.weights import read_table


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_source_flag(values)
  flags.DEFINE_string("out", None, "The file to write.", values)
  flags.DEFINE_integer(
    "bits", None, "Quantise to 2 to 6, or 8; else every bit is kept.", flag_values=values
  )
  flags.DEFINE_integer("group_size", None, "Values per scale; 32 if it fits.", 1, None, values)
  flags.DEFINE_bool("pad", False, "Let no record straddle a page.", values)


def run(values: flags.FlagValues) -> None:
  if not values.out:
    raise FnxError("give --out=FILE")
  table = read_table(values.model, table_options=TableOptions(cache_bytes=0, hotness=False))
  pack(table, values.out, bits=values.bits, group_size=values.group_size, pad=values.pad)
  rows = sum(map(len, table.stored))
  size = user_path(values.out).stat().st_size
  print(
    f"Wrote and checked {rows:,} rows in {size:,} bytes. Use them with --table={values.out}",
    file=sys.stderr,
  )
