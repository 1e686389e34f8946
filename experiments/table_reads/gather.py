"""How fast is a gather of undecoded rows, cold and warm, by the way its reads are made?"""

import itertools
import mmap
import os
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from experiments.support import disk, report
from fnx.diagnostics import harness
from fnx.ple import Counters, Table, TableOptions

_SIZES = (16, 64, 4096, 8192)
_ROWS_PER_TURN = 8192
_TITLES = {"cold": "Cold: rows are on the disk", "warm": "Warm: rows are in memory"}
_SEEDS = itertools.count()
_CACHE_BYTES = TableOptions().cache_bytes

Gather = Callable[[np.ndarray], Any]


def fresh_threads(rows: np.ndarray) -> Gather:
  """TensorFold's first design: new threads for each call, each copying its share."""

  def gather(ids: np.ndarray) -> np.ndarray:
    out = np.empty((len(ids), rows.shape[1]), np.uint8)
    count = min(128, len(ids) // 4)
    step = len(ids) // count
    shares = [
      (ids[at : at + step], 0, out[at : at + step], "clip") for at in range(0, len(ids), step)
    ]
    threads = [threading.Thread(target=rows.take, args=share) for share in shares]
    for thread in threads:
      thread.start()
    for thread in threads:
      thread.join()
    return out

  return gather


def counted(table: Table) -> Gather:
  counters = Counters()
  return lambda ids: table.records(ids, counters)


def arm(gather: Gather, size: int, rows: int, prepare: Callable[[np.ndarray], Any]) -> harness.Arm:
  """Times random rows. Arms share none, or one would warm the CPU's cache for another."""
  generator = np.random.default_rng(next(_SEEDS))

  def run(_: int) -> dict[str, float]:
    calls = generator.integers(rows, size=(min(_ROWS_PER_TURN // size, 48), size))
    prepare(calls)
    seconds = []
    before = disk.page_ins()
    for ids in calls:
      began = time.perf_counter()
      gather(ids)
      seconds.append(time.perf_counter() - began)
    pages = (disk.page_ins() - before) / calls.size
    return {"seconds": statistics.median(seconds), "page_ins_per_row": pages}

  return run


def compare(state: str, size: int, arms: dict[str, harness.Arm]) -> list[dict[str, Any]]:
  """Against the first arm."""
  trials = harness.alternate(arms, 1 if report.QUICK.value else 4, f"{size} rows, {state}")
  base = next(iter(trials.values()))
  return [
    {
      "pages": state,
      "rows": size,
      "arm": name,
      "us": 1e6 * trial.median("seconds"),
      "speed_up": base.median("seconds") / trial.median("seconds"),
      "verdict": trial.against(base),
      "page_ins_per_row": trial.median("page_ins_per_row"),
    }
    for name, trial in trials.items()
  ]


def cold(files: disk.Disk, size: int) -> list[dict[str, Any]]:
  mapping, rows = disk.mapped_records(files)

  def evict(_: np.ndarray) -> None:
    mapping.madvise(mmap.MADV_DONTNEED)
    files.evict("records")

  with (
    files.path("records").open("rb") as file,
    files.table("records", cache_bytes=_CACHE_BYTES, read_ahead=False) as parked,
    files.table("records", native=False) as python,
    files.table("records", cache_bytes=_CACHE_BYTES) as default,
  ):
    start = len(mapping) - rows.nbytes
    width = rows.shape[1]

    def one_by_one(ids: np.ndarray) -> list[bytes]:
      return [os.pread(file.fileno(), width, start + i * width) for i in ids.tolist()]

    def bare_calls(ids: np.ndarray) -> list[bytes]:
      """Queued reads with no bookkeeping: about the most that this disk allows."""
      for i in np.sort(ids).tolist():
        os.posix_fadvise(file.fileno(), start + i * width, width, os.POSIX_FADV_WILLNEED)
      return one_by_one(ids)

    gathers: dict[str, Gather] = {
      "one by one": one_by_one,
      "fresh threads": fresh_threads(rows),
      "no read_ahead": counted(parked),
      "in Python": counted(python),
      "default": counted(default),
    }
    if hasattr(os, "posix_fadvise"):
      gathers["bare system calls"] = bare_calls
    arms = {name: arm(gather, size, len(rows), evict) for name, gather in gathers.items()}
    return compare("cold", size, arms)


def warm(files: disk.Disk) -> list[dict[str, Any]]:
  quick = report.QUICK.value
  _, rows = disk.mapped_records(files, read_around=True)
  rows.ravel()[:: mmap.PAGESIZE].max()  # reads the file, and populates the baselines' mapping
  tables = {
    "default": files.table("records", cache_bytes=_CACHE_BYTES),
    "no row cache": files.table("records"),
    "in Python": files.table("records", native=False),
  }
  # As in a long run, these know that the file is warm, and their caches' memory is in use.
  filling = np.random.default_rng(0).integers(len(rows), size=(2 if quick else 200, _ROWS_PER_TURN))
  new = files.table("records", cache_bytes=_CACHE_BYTES)
  new.records(filling[0])
  for table, ids in itertools.product(tables.values(), filling):
    table.records(ids)
  tables["default, new cache"] = new
  gathers: dict[str, Gather] = {
    "fresh threads": fresh_threads(rows),
    "a bare take": lambda ids: rows.take(ids, 0),
    **{name: counted(table) for name, table in tables.items()},
  }
  default = tables["default"]
  results = []
  for size in _SIZES:
    arms = {name: arm(gather, size, len(rows), len) for name, gather in gathers.items()}
    arms["cache hits"] = arm(
      counted(default), size, len(rows), lambda ids: default.records(ids.ravel())
    )
    results += compare("warm", size, arms)
  return results


def measure(files: disk.Disk) -> report.Tables:
  results = [row for size in _SIZES for row in cold(files, size)] + warm(files)
  with report.plot("ple_gather", 2, size=(8.4, 4.2), sharex=True, sharey=True) as panels:
    colours = {name: f"C{i}" for i, name in enumerate(dict.fromkeys(row["arm"] for row in results))}
    for axes, (state, title) in zip(panels, _TITLES.items(), strict=True):
      for name, colour in colours.items():
        if own := [row["us"] for row in results if (row["pages"], row["arm"]) == (state, name)]:
          axes.loglog(_SIZES, own, "o-", color=colour, label=name)
      axes.set(xlabel="rows in a gather", title=title)
    panels[0].set_ylabel("time per gather, microseconds")
    report.legend(*panels)
  cells = ((f"{x['pages']}: {x['arm']}", f"{x['rows']:,} rows", x["us"]) for x in results)
  return {"gathers": results, "a_gather_us": report.crossed(cells, "arm")}
