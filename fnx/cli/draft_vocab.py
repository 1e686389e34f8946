"""List the tokens that a corpus uses most, for the draft head to choose among."""

import json
import sys
from collections.abc import Iterable

import numpy as np
from absl import flags

from fnx.cli import corpora, inputs, outputs
from fnx.errors import FnxError, check_integer
from fnx.weights import sources
from fnx.weights.formats.contents import Contents

_USUAL_SIZE = 2**15


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_source_flag(values)
  corpora.define_flags(values)
  flags.DEFINE_integer("size", None, f"Ids to list; else up to {_USUAL_SIZE}.", 1, None, values)
  flags.DEFINE_string("out", None, "The .npy file to write, for --draft_vocab.", values)


def run(values: flags.FlagValues) -> None:
  corpora.check_flags(values)
  out = outputs.npy_file(values, "draft-vocab.npy")
  found = sources.find(values.model)
  outputs.spare_the_model(out, found, outputs.is_a_ranking)
  vocab_size = found.config.vocab_size
  size = values.size or min(_USUAL_SIZE, vocab_size)
  check_integer("--size", size, 1, vocab_size)
  counts = _counts(corpora.documents(values, found.files, out), vocab_size)
  if not counts.any():
    raise FnxError(f"{values.data or values.tokens} holds no text")
  listed = ranked(counts, _control_tokens(found))[:size]
  outputs.write_npy(out, listed)
  share = counts[listed].sum() / counts.sum()
  print(f"{out} lists {size:,} ids, which make up {share:.1%} of the corpus.", file=sys.stderr)


def ranked(counts: np.ndarray, first: Iterable[int]) -> np.ndarray:
  """Of equals the lower id comes first, since tokenizers number their commonest pieces first."""
  is_first = np.isin(np.arange(len(counts)), list(first))
  return np.lexsort((-counts, ~is_first)).astype(np.int64)


def _counts(documents: Iterable[np.ndarray], vocab_size: int) -> np.ndarray:
  counts = np.zeros(vocab_size, np.int64)
  for tokens in filter(len, documents):
    for extreme in (tokens.min(), tokens.max()):
      check_integer("a token id", int(extreme), 0, vocab_size - 1)
    np.add.at(counts, tokens, 1)
  return counts


def _control_tokens(found: Contents) -> list[int]:
  """Replies hold these, such as the end of a turn, although a corpus of plain text has none."""
  tokenizer = json.loads(found.files.get("tokenizer.json", "{}"))
  return [found.config.eos_token_id, *(each["id"] for each in tokenizer.get("added_tokens", ()))]
