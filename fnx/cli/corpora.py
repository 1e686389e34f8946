"""The flags that name a corpus, and reading it a piece at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from absl import flags
from tqdm import tqdm

from fnx.cli import outputs
from fnx.errors import FnxError
from fnx.storage.paths import read_tokens, user_path
from fnx.text.tokenizer import Tokenizer
from fnx.train import Recipe, corpus


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string("data", None, "A UTF-8 text file, or a folder of them.", values)
  flags.DEFINE_list("include", "*", "Globs for the file names to read.", values)
  flags.DEFINE_list("exclude", None, "Globs for file and folder names to skip.", values)
  flags.DEFINE_string("tokens", None, "A .npy or JSON file of ids, in place of --data.", values)


def check_flags(values: flags.FlagValues) -> None:
  if (values.data is None) == (values.tokens is None):
    raise FnxError("give either --data=FILE_OR_FOLDER or --tokens=IN.npy")
  if values.tokens and (values["include"].present or values["exclude"].present):
    raise FnxError("--include and --exclude choose among the files of --data")


def documents(
  values: flags.FlagValues, files: Mapping[str, bytes], out: Path | None = None
) -> Iterable[np.ndarray]:
  """For a command that counts a corpus, and may write a ranking. `files` are the checkpoint's."""
  if values.tokens:
    return tqdm(token_rows(values.tokens), "counting", unit="document", delay=2, leave=False)
  if "tokenizer.json" not in files:
    raise FnxError("this checkpoint has no tokenizer.json, so the corpus must be --tokens")
  paths = text_files(values, skip=out if out and outputs.is_a_ranking(out) else None)
  if out:
    outputs.spare_the_corpus(out, paths)
  return encoded(paths, Tokenizer(files).encode_literal)


def token_rows(path: str) -> np.ndarray:
  tokens = read_tokens(path)
  if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2):
    raise FnxError(f"{path} must hold integer ids, [tokens] or [documents, tokens]")
  return np.atleast_2d(tokens)


def text_files(values: flags.FlagValues, skip: Path | None) -> list[Path]:
  recipe = Recipe(include=tuple(values.include), exclude=tuple(values.exclude or ()))
  return corpus.list_files(user_path(values.data), recipe, skip)


def encoded(paths: list[Path], encode: Callable[[str], list[int]]) -> Iterator[np.ndarray]:
  """Each file, or each piece of a long one."""
  size = sum(path.stat().st_size for path in paths)
  bar = tqdm(desc="corpus", total=size or None, unit="B", unit_scale=True, delay=2, leave=False)
  with bar:
    for path in paths:
      for piece in corpus.read_pieces(path):
        yield np.array(encode(piece), np.int64)
        bar.update(len(piece.encode()))
