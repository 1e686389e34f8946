"""The host side of the n-gram table: hash, layouts, cache, reads, prefetch, and the callback."""

from fnx.ple.callback import HostGather
from fnx.ple.counters import Counters
from fnx.ple.formats.codecs import Affine
from fnx.ple.formats.packing import pack
from fnx.ple.hashing import NgramHash, ngram_hashes
from fnx.ple.hotness import rank_rows
from fnx.ple.options import TableOptions
from fnx.ple.prefetch import Prefetcher
from fnx.ple.table import Table

__all__ = [
  "Affine",
  "Counters",
  "HostGather",
  "NgramHash",
  "Prefetcher",
  "Table",
  "TableOptions",
  "ngram_hashes",
  "pack",
  "rank_rows",
]
