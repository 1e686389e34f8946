"""How long does a cold prefill wait for rows, and does it matter where the hints stop?"""

from typing import Any

import numpy as np
from absl import flags

import fnx
from experiments.support import disk, report
from fnx.diagnostics import harness

_SLICE = flags.DEFINE_bool("slice", False, "Use `slice`, and one short prompt, not a tiny model.")
_WAITING = "later_blocked_percent"
_MODES = {
  "off": "no prefetch",
  "to_frontier": "prefetch up to a checkpoint",
  "across": "prefetch across checkpoints",
}


def arm(
  engine: fnx.Engine, files: disk.Disk, mode: str, length: int, cached: int, chunk: int
) -> harness.Arm:
  def run(number: int) -> dict[str, float]:
    prompt = np.random.default_rng(number).integers(engine.config.vocab_size - 1, size=length)
    with files.table("records", prefetch=mode) as table:
      engine.use_table(table)
      if cached:
        engine.generate(prompt[:cached], 1, 0, chunk=chunk)
      files.evict("records")
      batch = engine.batch(1, drafter=None, chunk=chunk)
      ticket = batch.submit(prompt, 1)
      batch.step()
      first = ticket.counters.ngram_blocked_s
      result = ticket.result()
    assert result.cached_tokens == cached
    return {"seconds": result.prefill_s, "first": first, "later": result.ngram_blocked_s - first}

  return run


def measure(files: disk.Disk) -> report.Tables:
  report.refuse_with_model(_SLICE)
  quick = report.QUICK.value
  chunk, lengths = (64, [256, 512]) if quick else (256, [512, 2048, 8192, 32_768])
  if _SLICE.value:
    chunk = 64
    lengths = [256]
  results: list[dict[str, Any]] = []
  if _SLICE.value:
    files.use_preset("slice")
  # A frontier at every chunk's end, as far as the plan of checkpoints allows.
  engine = files.engine(prefix_budget=2**30, prefix_grid=chunk)
  for length in lengths:
    for cached in (0, length // 2):
      arms = {mode: arm(engine, files, mode, length, cached, chunk) for mode in _MODES}
      trials = harness.alternate(
        arms, 3 if length <= 2048 and not (quick or _SLICE.value) else 1, f"{length} tokens"
      )
      results += [
        {
          "tokens": length,
          "cached": cached,
          "prefetch": mode,
          "prefill_s": trial.median("seconds"),
          "against_off": trial.against(trials["off"], floor=harness.REQUEST_FLOOR_S),
          "first_chunk_blocked_ms": 1e3 * trial.median("first"),
          _WAITING: 100 * trial.median("later") / trial.median("seconds"),
        }
        for mode, trial in trials.items()
      ]
  with report.plot("ple_prefetch", 2, size=(7.6, 3.8), sharex=True, sharey=True) as panels:
    for axes, on_prefix in zip(panels, (False, True), strict=True):
      for mode, label in _MODES.items():
        own = [r for r in results if (r["prefetch"], bool(r["cached"])) == (mode, on_prefix)]
        percents = [row[_WAITING] for row in own]
        axes.semilogx(lengths, percents, "o-", base=2, label=label)
      axes.set(xticks=lengths, xticklabels=lengths, xlabel="prompt, tokens")
      axes.set_title("Half of it cached" if on_prefix else "A new prompt")
    panels[0].set(ylabel="waiting after the first chunk, % of prefill", ylim=(0, None))
    report.legend(panels[0])
  cells = (
    (x["prefetch"] + ", half cached" * bool(x["cached"]), f"{x['tokens']:,} tokens", x[_WAITING])
    for x in results
  )
  return {"prefills": results, "waiting_in_prefill_percent": report.crossed(cells, "prefetch")}
