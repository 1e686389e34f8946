"""List the table rows that a corpus reads most, to seed the row cache."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from absl import flags
from tqdm import tqdm

from fnx.cli import corpora, inputs, outputs
from fnx.engine import Tokenizer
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
  out = outputs.file(values, hotness.FILE)
  if out.suffix != ".npy":
    raise FnxError(f"--out must name a .npy file, not {values.out}")
  found = sources.find(values.model)
  outputs.spare_the_model(out, found, outputs.is_hotness)
  config = found.config
  files = found.files
  if not config.ple_layer_ids:
    raise FnxError("this model has no n-gram table")
  documents = _token_rows(values.tokens) if values.tokens else _texts(values, files, out)
  ranked = hotness.rank_rows(config, documents)
  if not len(ranked):
    raise FnxError(f"{values.data or values.tokens} holds no text")
  outputs.write_npy(out, ranked[: values.rows])
  listed = min(len(ranked), values.rows)
  print(f"The corpus reads {len(ranked):,} distinct rows; {out} lists {listed:,}.", file=sys.stderr)


def _token_rows(path: str) -> Iterator[np.ndarray]:
  yield from tqdm(corpora.token_rows(path), "counting", unit="document", delay=2, leave=False)


def _texts(values: flags.FlagValues, files: Mapping[str, bytes], out: Path) -> Iterator[np.ndarray]:
  if "tokenizer.json" not in files:
    raise FnxError("this checkpoint has no tokenizer.json, so the corpus must be --tokens")
  paths = corpora.text_files(values, skip=out if outputs.is_hotness(out) else None)
  outputs.spare_the_corpus(out, paths)
  return corpora.encoded(paths, Tokenizer(files).encode_literal)
