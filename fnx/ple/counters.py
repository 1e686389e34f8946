"""What a request has asked of the table."""

import dataclasses


@dataclasses.dataclass
class Counters:
  """How many rows were gathered, and from where.

  Every row gathered is a duplicate within its gather, a cache hit, or a read of the file.
  """

  ngram_rows: int = 0
  ngram_dedup_rows: int = 0
  ngram_cache_hits: int = 0
  ngram_disk_reads: int = 0
  ngram_pages: int = 0  # that those reads touched, whether or not the OS held them
  ngram_prefetch_unused: int = 0  # rows that were prefetched and never claimed
  ngram_blocked_s: float = 0.0  # that the model spent waiting for rows

  def __str__(self) -> str:
    return " ".join(f"{name}={round(value, 4)}" for name, value in vars(self).items())

  def count_gather(self, duplicates: int, hits: int, reads: int, pages: int) -> None:
    self.ngram_rows += duplicates + hits + reads
    self.ngram_dedup_rows += duplicates
    self.ngram_cache_hits += hits
    self.ngram_disk_reads += reads
    self.ngram_pages += pages

  def add(self, other: "Counters") -> None:
    for name, value in vars(other).items():
      setattr(self, name, getattr(self, name) + value)
