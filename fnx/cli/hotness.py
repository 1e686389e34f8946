"""List the table rows that a corpus reads most, to seed the row cache."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from absl import flags
from tqdm import tqdm

from fnx.cli import inputs, outputs
from fnx.engine import Tokenizer
from fnx.errors import FnxError
from fnx.ple import hotness
from fnx.storage.paths import read_tokens, user_path
from fnx.train import Recipe, corpus
from fnx.weights import sources

# Tokenizing takes many times a text's size in memory. A cut changes only the n-grams across it.
_CHARACTERS_AT_ONCE = 2**20


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_source_flag(values)
  flags.DEFINE_string("data", None, "A UTF-8 text file, or a folder of them.", values)
  flags.DEFINE_list("include", "*", "Globs for the file names to read.", values)
  flags.DEFINE_list("exclude", None, "Globs for file and folder names to skip.", values)
  flags.DEFINE_string("tokens", None, "A .npy or JSON file of ids, in place of --data.", values)
  flags.DEFINE_integer("rows", 2**24, "The most rows to list.", 1, None, values)
  flags.DEFINE_string(
    "out", None, f"The file to write; a model loads its own {hotness.FILE}.", values
  )


def run(values: flags.FlagValues) -> None:
  if (values.data is None) == (values.tokens is None):
    raise FnxError("give either --data=FILE_OR_FOLDER or --tokens=IN.npy")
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
  tokens = read_tokens(path)
  if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2):
    raise FnxError(f"{path} must hold integer ids, [tokens] or [documents, tokens]")
  yield from tqdm(np.atleast_2d(tokens), "counting", unit="document", delay=2, leave=False)


def _texts(values: flags.FlagValues, files: Mapping[str, bytes], out: Path) -> Iterator[np.ndarray]:
  if "tokenizer.json" not in files:
    raise FnxError("this checkpoint has no tokenizer.json, so the corpus must be --tokens")
  tokenizer = Tokenizer(files)
  data = user_path(values.data)
  recipe = Recipe(include=tuple(values.include), exclude=tuple(values.exclude or ()))
  paths = corpus.list_files(data, recipe, skip=out if outputs.is_hotness(out) else None)
  outputs.spare_the_corpus(out, paths)
  size = sum(path.stat().st_size for path in paths)
  with tqdm(
    desc="counting", total=size or None, unit="B", unit_scale=True, delay=2, leave=False
  ) as bar:
    for text in map(corpus.read_document, paths):
      for start in range(0, len(text), _CHARACTERS_AT_ONCE):
        piece = text[start : start + _CHARACTERS_AT_ONCE]
        yield np.array(tokenizer.encode_literal(piece), np.int64)
        bar.update(len(piece.encode()))
