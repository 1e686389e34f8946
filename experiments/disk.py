"""A large table on a real disk, and the means to make it cold."""

import contextlib
import ctypes
import dataclasses
import json
import mmap
import os
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from absl import flags
from tqdm import tqdm

import fnx
from experiments import report
from fnx.ple import Counters, Table, TableOptions, ngram_hashes, pack
from fnx.weights import PRESETS, Weights, random_weights, read_table

_TABLES = flags.DEFINE_string("tables", None, "A folder in which to keep the 13 GB of test tables.")
_RECORD_BYTES = 100  # 160 values in 4 bits, with a scale and a bias for every 32


def write_regions(folder: Path, config: fnx.Config, *, sparse: bool = False) -> Path:
  """A random 4-bit table in MTPLX's three regions, or with `sparse` a hole of that size."""
  rows, width = ngram_hashes(config)[0].table_shape
  regions = {"weight": ("U32", width // 8, 4), "scales": ("BF16", width // 32, 2)}
  header = {}
  end = 0
  for name, (dtype, count, size) in {**regions, "biases": regions["scales"]}.items():
    offsets = [end, end := end + rows * count * size]
    header[f"ngram.{name}"] = {"dtype": dtype, "shape": [rows, count], "data_offsets": offsets}
  text = json.dumps(header).encode()
  generator = np.random.default_rng(0)
  text += b" " * (-len(text) % 8)
  folder.mkdir(parents=True, exist_ok=True)
  with (folder / "ngram-table.safetensors").open("wb") as file:
    file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    pieces = [min(2**18, rows - start) for start in range(0, 0 if sparse else rows, 2**18)]
    for count in tqdm(pieces, "writing a table", leave=False, delay=2):
      file.write(generator.bit_generator.random_raw(count * width // 16).data)
    for typical in (0.25, -1.9):  # scales, then biases
      for count in pieces:
        values = typical * (0.8 + 0.4 * generator.random(count * width // 32, np.float32))
        file.write(values.astype(ml_dtypes.bfloat16).view(np.uint8).data)
  (folder / "config.json").write_text(json.dumps(config.to_dict()))
  return folder / "ngram-table.safetensors"


@dataclasses.dataclass
class Disk:
  """The same rows in three files: "regions", "records" and "padded"."""

  folder: Path
  base: int  # rows per head
  worst_resident: float = 0.0  # the largest share of a file's pages that outlived an eviction

  def config(self, preset: str = "tiny") -> fnx.Config:
    return dataclasses.replace(PRESETS[preset], ple_embed_dim=2560, ngram_vocab_size_base=self.base)

  def path(self, layout: str) -> Path:
    return self.folder / ("model/ngram-table.safetensors" if layout == "regions" else layout)

  def table(self, layout: str, preset: str = "tiny", **options: Any) -> Table:
    file = None if layout == "regions" else self.path(layout)
    stored = read_table(self.folder / "model", table_file=file).stored
    return Table(self.config(preset), stored, TableOptions(**{"cache_bytes": 0, **options}))

  def engine(self, preset: str = "tiny", **options: Any) -> fnx.Engine:
    """Random weights around this table."""
    small = dataclasses.replace(self.config(preset), ngram_vocab_size_base=2)
    params = random_weights(small).params
    return fnx.Engine(
      Weights(self.config(preset), params, self.table("records", preset)), **options
    )

  def evict(self, layout: str) -> None:
    """Pages that are mapped stay in, so no mapping of this file may be in use."""
    with self.path(layout).open("rb") as file:
      if hasattr(os, "posix_fadvise"):
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    self.worst_resident = max(self.worst_resident, resident_share(self.path(layout)))

  def facts(self) -> dict[str, Any]:
    evicted = self.worst_resident < 0.001
    if not evicted:
      print(
        f"NOT COLD: {self.worst_resident:.1%} of the table's pages could not be evicted here.",
        file=sys.stderr,
      )
    size = self.path("records").stat().st_size
    return {"table_bytes": size, "evicted": evicted, "worst_resident_share": self.worst_resident}


@contextlib.contextmanager
def tables() -> Iterator[Disk]:
  """4.3 GB in each layout, or 51 MB with --quick."""
  base = 32_000 if report.QUICK.value else 2_700_000
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as scratch:
    disk = Disk(Path(_TABLES.value or scratch).expanduser() / f"table-{base}", base)
    if not (disk.folder / "model/config.json").exists():
      write_regions(disk.folder / "model", disk.config())
    for layout in ("records", "padded"):
      if not disk.path(layout).exists():
        pack(disk.table("regions"), disk.path(layout), pad=layout == "padded")
    yield disk


def mapped_records(disk: Disk, *, read_around: bool = False) -> tuple[mmap.mmap, np.ndarray]:
  """The "records" file as a plain mapped array, which is what the baselines read."""
  with disk.path("records").open("rb") as file:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
  if not read_around:
    mapping.madvise(mmap.MADV_RANDOM)
  start = 8 + int.from_bytes(mapping[:8], "little")
  return mapping, np.frombuffer(mapping, np.uint8, offset=start).reshape(-1, _RECORD_BYTES)


class PlainMappedTable(Table):
  """Indexes a mapping, with no cache, no queue and no threads."""

  rows: np.ndarray

  def records(
    self, ids: np.ndarray, counters: Counters | None = None, *, layer: int = 0
  ) -> np.ndarray:
    return self.rows.take(ids, 0)


def resident_share(path: Path) -> float:
  """By mincore, which touches no page."""
  data = np.memmap(path, np.uint8, "r")
  pages = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
  address = ctypes.c_void_p(data.ctypes.data)
  out = ctypes.c_void_p(pages.ctypes.data)
  if ctypes.CDLL(None, use_errno=True).mincore(address, ctypes.c_size_t(len(data)), out):
    raise OSError(ctypes.get_errno(), f"mincore failed on {path}")
  return float((pages & 1).mean())


def page_ins() -> float:
  """Pages that this process has read from a disk so far. Linux counts them; others may give 0."""
  return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512 / mmap.PAGESIZE
