"""Which other n-grams read the rows that a phrase reads. An edit to a row reaches them all."""

import collections
from collections.abc import Iterable

import numpy as np

from fnx.ple.hashing import with_blank_history
from fnx.ple.table import Table

Ngram = tuple[int, ...]
Readers = dict[tuple[int, int], collections.Counter[Ngram]]  # by PLE layer and row id
_TOKENS_AT_ONCE = 2**16


def ngram_at(table: Table, started: np.ndarray, position: int, head: int) -> Ngram:
  """`started` has the blank history first. An n-gram reaches back to an end of text at most."""
  config = table.config
  stop = position + config.ngram_size
  tokens = started[stop - 2 - head // config.heads_per_ngram : stop].tolist()
  ends = [i for i, token in enumerate(tokens[:-1]) if token == config.eos_token_id]
  return tuple(tokens[max(ends, default=0) :])


def readers_of(table: Table, row_ids: np.ndarray, documents: Iterable[np.ndarray]) -> Readers:
  """How often each n-gram of the documents reads each of row_ids [T, PLE layers, heads]."""
  found: Readers = collections.defaultdict(collections.Counter)
  history = table.config.ngram_size - 1
  for document in documents:
    whole = with_blank_history(table.config, document)
    for start in range(0, len(document), _TOKENS_AT_ONCE):
      started = whole[start : start + history + _TOKENS_AT_ONCE]
      for layer, hash_ in enumerate(table.hashes):
        ids = hash_.row_ids(started)
        for position, head in np.argwhere(np.isin(ids, row_ids[:, layer])).tolist():
          found[layer, int(ids[position, head])][ngram_at(table, started, position, head)] += 1
  return found
