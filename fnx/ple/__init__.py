"""The host side of the n-gram table: its hash, its mapped rows, and the callback into jit."""

from fnx.ple.callback import HostGather
from fnx.ple.hashing import NgramHash, ngram_hashes
from fnx.ple.table import Counters, Table

__all__ = ["Counters", "HostGather", "NgramHash", "Table", "ngram_hashes"]
