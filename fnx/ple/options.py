"""The table's switches."""

import dataclasses
import os

from fnx.errors import check_choice, check_integer
from fnx.validation.arguments import checked_fields

PREFETCH_MODES = ("across", "to_frontier", "off")


@checked_fields
@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions:
  """How the n-gram table is read.

  Each changes the speed and the counters, and never a bit of a row.
  """

  cache_bytes: int = 256 * 2**20  # of the row cache, its index included; 0 is off
  hotness: str | os.PathLike[str] | bool = True  # seeds the cache; True is the checkpoint's own
  prewarm: bool = False  # page the table in at load, and read it through its mapping
  workers: int = 8  # threads that help with a slow read or a large gather; 0 is off
  read_ahead: bool = True  # queue a gather's reads before waiting for one, where the OS can
  prefetch: str = "across"  # whether prefill's hints look past a checkpoint frontier
  native: bool | None = None  # False is a plain reader in Python, with no cache or threads

  def __post_init__(self) -> None:
    check_integer("cache_bytes", self.cache_bytes, 0)
    check_integer("workers", self.workers, 0, 256)
    check_choice("prefetch", self.prefetch, PREFETCH_MODES)
