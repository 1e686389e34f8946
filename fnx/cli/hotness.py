"""List the table rows that a corpus reads most, to seed the row cache."""

import sys

from absl import flags

from fnx.cli import corpora, inputs, outputs
from fnx.errors import FnxError
from fnx.ple import hotness
from fnx.weights import sources


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_source_flag(values)
  corpora.define_flags(values)
  flags.DEFINE_integer("rows", 2**24, "The most rows to list.", 1, None, values)
  flags.DEFINE_string(
    "out", None, f"The file to write; a model loads its own {hotness.FILE}.", values
  )


def run(values: flags.FlagValues) -> None:
  corpora.check_flags(values)
  out = outputs.npy_file(values, hotness.FILE)
  found = sources.find(values.model)
  outputs.spare_the_model(out, found, outputs.is_a_ranking)
  config = found.config
  if not config.ple_layer_ids:
    raise FnxError("this model has no n-gram table")
  ranked = hotness.rank_rows(config, corpora.documents(values, found.files, out))
  if not len(ranked):
    raise FnxError(f"{values.data or values.tokens} holds no text")
  outputs.write_npy(out, ranked[: values.rows])
  listed = min(len(ranked), values.rows)
  print(f"The corpus reads {len(ranked):,} distinct rows; {out} lists {listed:,}.", file=sys.stderr)
