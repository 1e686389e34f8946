"""What does the table's layout cost on a cold disk: per round, in decoding, and in memory?"""

import contextlib
import dataclasses
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fnx
from experiments.support import disk, models, report
from fnx.diagnostics import harness
from fnx.ple import Counters, Table, TableOptions, rank_rows
from fnx.weights import PRESETS, Weights, read, read_table

PACKED = ("records", "padded")
_ROUND_ROWS = 64  # a token and three drafts


def cold_rounds(files: disk.Disk) -> list[dict[str, Any]]:
  def arm(layout: str) -> harness.Arm:
    def run(number: int) -> dict[str, float]:
      with files.table(layout) as table:
        rounds = np.random.default_rng(number).integers(
          len(table.stored[0]), size=(50, _ROUND_ROWS)
        )
        files.evict(layout)
        counters = Counters()
        seconds = []
        before = disk.page_ins()
        for ids in rounds:
          began = time.perf_counter()
          table.records(ids, counters)
          seconds.append(time.perf_counter() - began)
      return {
        "seconds": statistics.median(seconds),
        "page_ins": (disk.page_ins() - before) / len(rounds),
        "pages": counters.ngram_pages / counters.ngram_disk_reads,
      }

    return run

  trials = harness.alternate(
    {layout: arm(layout) for layout in (files.own_layout, *PACKED)},
    1 if report.QUICK.value else 4,
    "cold rounds",
  )
  return [
    {
      "layout": layout,
      "page_ins_per_round": trial.median("page_ins"),
      "pages_per_missed_row": trial.median("pages"),
      "us_per_round": 1e6 * trial.median("seconds"),
      f"against_{files.own_layout}": trial.against(trials[files.own_layout]),
    }
    for layout, trial in trials.items()
  ]


def decoding(
  files: disk.Disk, engine: fnx.Engine, model: str, tokens: int, repeats: int, all_arms: bool
) -> list[dict[str, Any]]:
  """Serial decoding, so that the rows of one token are all that a step can queue."""
  warm = files.table("padded", prewarm=True)
  default = TableOptions().cache_bytes
  warm_default = files.table("padded", cache_bytes=default)
  prompt = np.arange(8)
  hotness = files.folder / "hotness.npy"
  replies: dict[int, list[int]] = {}

  def generate(table: Table, seed: int) -> fnx.Generation:
    engine.use_table(table)
    result = engine.generate(prompt, tokens, 0, 1.0, seed, stop_tokens=[])
    if replies.setdefault(seed, result.tokens) != result.tokens:
      sys.exit("two layouts gave different tokens")
    return result

  def arm(layout: str | None, opened: Callable[[int], Table]) -> harness.Arm:
    def run(seed: int) -> dict[str, float]:
      engine.use_table(warm)  # lets go of the last arm's mapping
      table = opened(seed)
      with table if layout else contextlib.nullcontext():  # closing makes a table forget its pages
        if layout:
          files.evict(layout)
        result = generate(table, seed)
      return {"seconds": result.decode_s, "blocked": result.ngram_blocked_s / tokens}

    return run

  def seeded(seed: int) -> Table:
    """With the reply's own rows, which is the best case. `ple_cache` has real hit rates."""
    reply = replies.get(seed) or generate(warm, seed).tokens
    np.save(hotness, rank_rows(engine.config, [np.array([*prompt, *reply])]))
    return files.table("records", cache_bytes=2**24, hotness=hotness)

  def plain(read_around: bool) -> Table:
    table = disk.PlainMappedTable(engine.config, warm.stored)
    table.rows = disk.mapped_records(files, read_around=read_around)[1]
    return table

  own = files.own_layout
  arms = {
    "prewarmed": arm(None, lambda _: warm),
    "warm, default options": arm(None, lambda _: warm_default),
    "cold records": arm("records", lambda _: files.table("records")),
  }
  if all_arms:
    arms |= {
      "cold, row cache on": arm("records", lambda _: files.table("records", cache_bytes=default)),
      f"cold {own}": arm(own, lambda _: files.table(own)),
      "seeded": arm("records", seeded),
      "plain mapping": arm("records", lambda _: plain(read_around=True)),
      "plain, MADV_RANDOM": arm("records", lambda _: plain(read_around=False)),
    }
  generate(warm, 0)  # compiles
  warm_default.records(np.arange(0, len(warm.stored[0]), 311))  # as after a prefill
  trials = harness.alternate(arms, repeats, f"decoding on {model}")
  base = trials["prewarmed"]
  return [
    {
      "model": model,
      "arm": name,
      "tokens_per_s": (tokens - 1) / trial.median("seconds"),
      "against_prewarmed": trial.against(base, floor=harness.REQUEST_FLOOR_S),
      "blocked_us": 1e6 * trial.median("blocked"),
      "blocked_percent": 100 * trial.median("blocked") * (tokens - 1) / trial.median("seconds"),
      "penalty_us": 1e6 * (penalty := trial.median("blocked") - base.median("blocked")),
      "penalty_percent": 100 * penalty * (tokens - 1) / base.median("seconds"),
    }
    for name, trial in trials.items()
  ]


def published_size(folder: Path, tokens: int) -> dict[str, Any]:
  """Gathers from a sparse file with marked rows. It runs alone, to own its memory."""
  config = dataclasses.replace(PRESETS["slice"], ngram_vocab_size_base=20_000_000)
  path = disk.write_regions(folder, config, sparse=True)
  text = np.random.default_rng(0).integers(config.vocab_size, size=tokens + 2)
  marked = np.unique(read_table(folder).hashes[0].row_ids(text[:66]))
  with path.open("r+b") as file:
    start = 8 + int.from_bytes(file.read(8), "little")
    for row in marked.tolist():
      file.seek(start + 80 * row)
      file.write(row.to_bytes(8, "little"))

  before = report.private_memory()
  right = True
  with read_table(folder) as table:
    for at in range(0, tokens, 512):
      table.gather(text[at : at + 514])
      if at in (0, tokens - 512):
        right &= np.array_equal(table.records(marked)[:, :8].view(np.int64)[:, 0], marked)
    growth = report.private_memory() - before
  return {
    "sparse_file_gb": path.stat().st_size / 1e9,
    "rows_gathered": tokens * config.ngram_heads,
    "marked_rows_right": bool(right),
    "cache_budget_mb": table.options.cache_bytes / 1e6,
    "private_growth_mb": growth / 1e6,
  }


def draw(rounds: list[dict[str, Any]], decoded: list[dict[str, Any]]) -> None:
  layouts = [row["layout"] for row in rounds]
  with report.plot("ple_layout", 3, size=(11.5, 3.6)) as (pages, times, blocked):
    pages.bar(layouts, [row["page_ins_per_round"] for row in rounds])
    pages.set(xlabel="layout", ylabel="pages read", title=f"Disk reads for {_ROUND_ROWS} cold rows")
    times.bar(layouts, [row["us_per_round"] for row in rounds])
    times.set(xlabel="layout", ylabel="time, microseconds", title="Time to gather them")
    blocked.barh([row["arm"] for row in decoded], [row["blocked_us"] for row in decoded])
    blocked.set(xlabel="time per token, microseconds", ylabel="table", title="Waiting in decoding")
    blocked.invert_yaxis()


def measure(files: disk.Disk) -> report.Tables:
  report.refuse_with_model(models.FOLDER)
  quick = report.QUICK.value
  given = report.MODEL.value
  rounds = cold_rounds(files)
  sizes = (32, 1) if quick else (200, 4)
  decoded = decoding(files, files.engine(), given or "tiny", *sizes, all_arms=True)
  tables = {"rounds": rounds, "decoding": list(decoded)}
  if not (quick or given):
    files.use_preset("slice")
    with models.folder() as kept:
      params = read(harness.alone(models.written, kept, "4bit")).params
    engine = fnx.Engine(Weights(files.config, params, files.table("records")))
    tables["decoding"] += decoding(files, engine, "slice", 100, 4, all_arms=False)
  if not given:
    with tempfile.TemporaryDirectory(dir=report.OUT.value) as folder:
      memory = harness.alone(published_size, Path(folder), 1024 if quick else 65_536)
    tables["published_size"] = [memory]
  draw(rounds, decoded)
  return tables
