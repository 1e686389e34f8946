"""A large table on a real disk, random or that of --model, and the means to make it cold."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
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
from experiments.support import report
from fnx.ple import Counters, Table, TableOptions, ngram_hashes, pack
from fnx.weights import PRESETS, Weights, random_weights, read_table

_TABLES = flags.DEFINE_string("tables", None, "A folder in which to keep the 13 GB of test tables.")
_PLAIN = TableOptions(cache_bytes=0, hotness=False)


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
  """The same rows in the model's own layout, and packed as "records" and "padded"."""

  folder: Path  # of the packed files
  source: str | Path
  own_layout: str
  config: fnx.Config
  worst_resident: float = 0.0  # the largest share of a file's pages that outlived an eviction

  def path(self, layout: str) -> Path:
    return self.folder / layout

  def table(self, layout: str, **options: Any) -> Table:
    file = None if layout == self.own_layout else self.path(layout)
    stored = read_table(self.source, table_file=file, table_options=_PLAIN).stored
    return Table(self.config, stored, TableOptions(**{"cache_bytes": 0, **options}))

  def use_preset(self, preset: str) -> None:
    """A random table serves either preset, each with its own hash."""
    self.config = _around_a_table(preset, self.config.ngram_vocab_size_base)

  def engine(self, **options: Any) -> fnx.Engine:
    """--model, or random weights around the random table."""
    if report.MODEL.value:
      return fnx.load(self.source, table_file=self.path("records"), table_options=_PLAIN, **options)
    params = random_weights(dataclasses.replace(self.config, ngram_vocab_size_base=2)).params
    return fnx.Engine(Weights(self.config, params, self.table("records")), **options)

  def evict(self, layout: str) -> None:
    """Pages that are mapped stay in, so no mapping of these files may be in use."""
    for path in self._own_files if layout == self.own_layout else [self.path(layout)]:
      with path.open("rb") as file:
        if hasattr(os, "posix_fadvise"):
          os.fsync(file.fileno())
          os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
      self.worst_resident = max(self.worst_resident, resident_share(path))

  @functools.cached_property
  def _own_files(self) -> list[Path]:
    return [file.path for file in self.table(self.own_layout).stored[0].files]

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
def tables(*layouts: str) -> Iterator[Disk]:
  """With packed copies in these layouts."""
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as scratch:
    folder = Path(_TABLES.value or scratch).expanduser()
    disk = _given(folder) if report.MODEL.value else _random(folder)
    disk.folder.mkdir(parents=True, exist_ok=True)
    for layout in layouts:
      if not disk.path(layout).exists():
        pack(disk.table(disk.own_layout), disk.path(layout), pad=layout == "padded")
    yield disk


def _given(folder: Path) -> Disk:
  checkpoint = report.checkpoint(table=True)
  if len(checkpoint.config.ple_layer_ids) > 1:
    raise fnx.FnxError(f"{report.MODEL.value} has several n-gram tables; this experiment times one")
  digest = hashlib.sha256(bytes(checkpoint.found.path)).hexdigest()[:12]
  return Disk(folder / f"table-of-{digest}", str(report.MODEL.value), "stored", checkpoint.config)


def _random(folder: Path) -> Disk:
  """4.3 GB in each layout, or 51 MB with --quick."""
  rows_per_head = 32_000 if report.QUICK.value else 2_700_000
  folder /= f"table-{rows_per_head}"
  config = _around_a_table("tiny", rows_per_head)
  if not (folder / "model/config.json").exists():
    write_regions(folder / "model", config)
  return Disk(folder, folder / "model", "regions", config)


def _around_a_table(preset: str, rows_per_head: int) -> fnx.Config:
  return dataclasses.replace(
    PRESETS[preset], ple_embed_dim=2560, ngram_vocab_size_base=rows_per_head
  )


def mapped_records(disk: Disk, *, read_around: bool = False) -> tuple[mmap.mmap, np.ndarray]:
  """The "records" file as a plain mapped array, which is what the baselines read."""
  with disk.path("records").open("rb") as file:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
  if not read_around:
    mapping.madvise(mmap.MADV_RANDOM)
  start = 8 + int.from_bytes(mapping[:8], "little")
  shape = json.loads(mapping[8:start])["records.0"]["shape"]
  return mapping, np.frombuffer(mapping, np.uint8, offset=start).reshape(shape)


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
