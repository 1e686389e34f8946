"""The host side of the n-gram table: hash, layouts, cache, reads, prefetch, and the callback."""

# ruff: noqa: F401 (what is not in `__all__` is for fnx's other packages)
from fnx.ple.callback import HostGather
from fnx.ple.counters import Counters
from fnx.ple.formats.codecs import Affine
from fnx.ple.formats.packing import pack
from fnx.ple.hashing import NgramHash, ngram_hashes
from fnx.ple.hotness import rank_rows
from fnx.ple.options import TableOptions
from fnx.ple.prefetch import Prefetcher
from fnx.ple.table import Table

__all__ = ["Counters", "HostGather", "Prefetcher", "Table", "TableOptions", "pack"]
