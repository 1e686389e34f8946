"""Which planted faults do the probes of `fnx conform` find?

Each fault is planted alone in a small engine that runs the bundled model, and probed from its top
20 log-probabilities. The right engine runs in bfloat16 and in 4 bits.
"""

import tempfile
from typing import Any

import numpy as np
from tqdm import tqdm

import fnx
from experiments.support import report
from experiments.support.faults import FAULTS
from experiments.support.faulty_engine import Fault, FaultyEngine
from fnx.diagnostics import check_logprobs
from fnx.diagnostics.probes import longest_sample, run_probes
from fnx.weights import Checkpoint, convert

_RIGHT_RUNS = 10  # in each of the two forms
_QUICK_FAULTS = ("batch rows share one history", "the hash reaches past an end of text")


def trials(source: Any, runs: list[tuple[str, Fault, int]]) -> list[dict[str, Any]]:
  reference = fnx.load(source, dtype="float32", draft_head=False)
  weights = Checkpoint(source, dtype="bfloat16", draft_head=False).load()
  rows = []
  for name, fault, seed in tqdm(runs, "engines", unit="run", leave=False):
    engine = FaultyEngine(weights, fault, longest_sample(weights.config))
    samples = run_probes(engine, weights.config, reference.tokenizer, seed)
    findings = check_logprobs(reference, samples)
    failed = [each.probe for each in findings if each.passed is False]
    rows.append(
      {
        "engine": name,
        "seed": seed,
        "alarm": bool(failed),
        "failed_probes": len(failed),
        "probes": [each.probe for each in findings],
        "failed": failed,
        "outlier_shares": [each.outliers / len(each.errors) for each in findings],
      }
    )
  return rows


def draw(faults: list[dict[str, Any]], right: list[dict[str, Any]]) -> None:
  forms = dict.fromkeys(row["engine"] for row in right)
  groups = {row["engine"]: [row] for row in faults}
  groups |= {f"{x}, worst run": [row for row in right if row["engine"] == x] for x in forms}
  shares = [np.max([row["outlier_shares"] for row in rows], 0) for rows in groups.values()]
  probes = faults[0]["probes"]
  with report.plot("planted_faults", size=(8, 2.6 + 0.24 * len(groups))) as (axes,):
    image = axes.imshow(100 * np.array(shares), vmin=0, vmax=100, cmap="Oranges", aspect="auto")
    for y, rows in enumerate(groups.values()):
      for probe in {probe for row in rows for probe in row["failed"]}:
        x = probes.index(probe)
        colour = "white" if shares[y][x] > 0.6 else "black"
        axes.text(x, y, "failed", ha="center", va="center", fontsize=8, color=colour)
    axes.set_yticks(range(len(groups)), groups)
    axes.set_xticks(range(len(probes)), probes, rotation=30, ha="right")
    axes.set(title="What each probe finds", xlabel="probe", ylabel="engine")
    axes.figure.colorbar(image, label="outliers, % of positions")


def experiment() -> None:
  checkpoint = report.checkpoint(table=True)
  names = _QUICK_FAULTS if report.QUICK.value else FAULTS
  seeds = range(1 if report.QUICK.value else _RIGHT_RUNS)
  runs = [(name, FAULTS[name], 0) for name in names]
  rows = trials(report.MODEL.value, runs + [("right, bfloat16", Fault(), x) for x in seeds])
  faults = rows[: len(runs)]
  right = rows[len(runs) :]
  if not report.QUICK.value:
    with tempfile.TemporaryDirectory(dir=report.OUT.value) as folder:
      convert(checkpoint, folder, bits=4)
      right += trials(folder, [("right, 4 bits", Fault(), _RIGHT_RUNS + x) for x in seeds])
  summary = {
    "planted": len(faults),
    "found": sum(row["alarm"] for row in faults),
    "right_runs": len(right),
    "false_alarms": sum(row["alarm"] for row in right),
  }
  report.publish({"faults": faults, "right": right, "summary": [summary]})
  draw(faults, right)


if __name__ == "__main__":
  report.run(experiment)
