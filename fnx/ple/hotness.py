"""`ngram-hotness.npy`, as MTPLX defines it: int64 row ids, the most often read first.

With several PLE layers, each layer's ids follow the last id of the layer before.
"""

import os
from collections.abc import Iterable

import numpy as np

from fnx.config import Config
from fnx.errors import FnxError
from fnx.ple.hashing import ngram_hashes, with_blank_history
from fnx.storage.paths import read_npy
from fnx.validation.arguments import checked

FILE = "ngram-hotness.npy"
_TOKENS_AT_ONCE = 2**16


@checked
def rank_rows(config: Config, documents: Iterable[np.ndarray]) -> np.ndarray:
  """The rows that the documents' tokens read, the most often read first."""
  hashes = ngram_hashes(config)
  span = config.ngram_size - 1
  starts = np.cumsum([0, *(hash_.table_shape[0] for hash_ in hashes)])
  counts = np.zeros(starts[-1], np.uint32)
  for document in documents:
    tokens = with_blank_history(config, np.asarray(document))
    for at in range(0, len(document), _TOKENS_AT_ONCE):
      for start, hash_ in zip(starts, hashes, strict=False):
        ids = hash_.row_ids(tokens[at : at + span + _TOKENS_AT_ONCE])
        np.add.at(counts, start + ids.ravel(), np.uint32(1))
  read = np.flatnonzero(counts)
  return read[np.argsort(~counts[read], kind="stable")].astype(np.int64)


def read_hotness(path: str | os.PathLike[str], rows: int, most: int) -> np.ndarray:
  """Its first `most` ids, checked against a table of `rows` rows. Repeats are dropped."""
  ids = read_npy(path)
  if ids.ndim != 1 or ids.dtype.kind not in "iu":
    raise FnxError(f"{path} must hold one sequence of row ids, not {ids.dtype} {list(ids.shape)}")
  if ids.size and not 0 <= ids.min() <= ids.max() < rows:
    raise FnxError(f"{path} lists rows outside this table's {rows}; is it another model's?")
  first = np.asarray(ids[:most], np.int64)
  return first[np.sort(np.unique(first, return_index=True)[1])]
