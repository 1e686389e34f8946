"""How much does a scratch pool strand under sparse-attention prefill?

All of it is simulated, and peaks are in MiB. The published figures are strix-llama.cpp's, before
and after it changed from `best_fit` to `pow2`. Its pool also served other buffers, and the
simulation is not fitted to close that gap.
"""

from typing import Any

import numpy as np

import fnx
from experiments.support import report
from experiments.support.published import PUBLISHED
from fnx.memory import Pool, StaleGraph, Trace, prefill_trace

_MIB = 2**20
_POLICIES = {
  "best_fit": "Best fit",
  "pow2": "Powers of two when growing",
  "pow2_always": "Powers of two always",
}
# What the llama.cpp fork measured in MiB, before and after. Its pool had other users too.
_PUBLISHED = {
  "256Ki at 4096": (12_774, 2344),
  "256Ki at 8192": (7072, 2556),
  "256Ki at 12288": (4022, 2508),
  "256Ki at 16384": (4146, 2974),
  "80 turns": (12_792, 2476),
}


def workloads(config: fnx.Config) -> dict[str, Trace]:
  traces = {
    f"{length}Ki at {batch}": prefill_trace(config, length * 1024, batch)
    for length in (256, 512)
    for batch in (4096, 8192, 12_288, 16_384)
  }
  varied = np.random.default_rng(0).integers(256, 4097, 123).tolist()
  return traces | {
    "80 turns": prefill_trace(config, [3000] * 80, 4096),
    "123 turns": prefill_trace(config, varied, 4096),
    "one step of 4200": prefill_trace(config, 4200, 8192),  # nothing grows, so rounding is waste
  }


def peak_mib(trace: Trace, policy: str, growth: float = 2) -> int:
  trace.replay(pool := Pool(policy, growth=growth))
  return round(pool.peak / _MIB)


def worst_waste(growth: float) -> float:
  """Over one slowly growing buffer: the most bytes reserved beyond it, per byte of it."""
  pool = Pool("pow2_always", growth=growth)
  worst = 0.0
  for nbytes in np.geomspace(1, 2**36, 2000 if report.QUICK.value else 20_000, dtype=int).tolist():
    pool.release(pool.alloc(nbytes))
    worst = max(worst, pool.reserved / nbytes - 1) if nbytes > _MIB else 0
  return worst


def hazard(config: fnx.Config, policy: str, trace: Trace) -> dict[str, Any]:
  """A graph is captured on the first step of a prefill, and replayed after the last."""
  pool = Pool(policy)
  with pool.capture() as graph:
    prefill_trace(config, 4096, 4096).replay(pool)
  trace.replay(pool)
  try:
    graph.replay()
    outcome = "works"
  except StaleGraph:
    outcome = "reads a freed block"
  return {"policy": policy, "simulated_mib": round(pool.peak / _MIB), "graph_replay": outcome}


def draw_growth(traces: dict[str, Trace]) -> None:
  titles = {
    "256Ki at 4096": "256Ki tokens in steps of 4,096",
    "512Ki at 16384": "512Ki tokens in steps of 16,384",
    "80 turns": "80 turns of 3,000 tokens",
    "123 turns": "123 turns of varied length",
  }
  with report.plot("pool_growth", len(titles), sharex=True, sharey=True) as panels:
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
      for (policy, label), style in zip(_POLICIES.items(), ("-", "-", "--"), strict=True):
        tokens, reserved = np.array(traces[name].replay(Pool(policy))).T
        axes.step(tokens / 1024, reserved / _MIB, style, where="post", label=label)
      axes.set(xlabel="context, Ki tokens", title=title)
    panels[0].set_ylabel("reserved (simulated), MiB")
    report.legend(panels[0])


def draw_peaks(peaks: list[dict[str, Any]]) -> None:
  known = [row for row in peaks if row["workload"] in _PUBLISHED]
  places = np.arange(len(known))
  with report.plot("pool_peaks", 2, size=(8, 3.8), sharex=True, sharey=True) as panels:
    for axes, policy in zip(panels, ("best_fit", "pow2"), strict=True):
      for shift, source in ((-0.2, "simulated"), (0.2, "published")):
        sizes = [row[f"{source}_{policy}"] for row in known]
        if None not in sizes:
          axes.barh(places + shift, sizes, 0.4, label=source)
      axes.set(xlabel="peak reserved, MiB", title=_POLICIES[policy])
    panels[0].set(yticks=places, yticklabels=list(_PUBLISHED), ylabel="tokens at a step size")
    panels[0].invert_yaxis()
    report.legend(panels[0])


def draw_factors(sweep: list[dict[str, Any]]) -> None:
  factors = [row["factor"] for row in sweep]
  with report.plot("pool_factors", 2, sharex=True) as (waste, peak):
    predicted = [row["predicted_cost"] for row in sweep]
    waste.plot(factors, predicted, "C7", label="predicted: f + 1/(f-1)")
    waste.plot(factors, [row["simulated_cost"] for row in sweep], "o", label="simulated")
    waste.set(xlabel="growth factor f", ylabel="bytes wasted per byte needed", ylim=(0, None))
    waste.set_title("One growing buffer, at worst")
    peak.plot(factors, [row["256Ki_at_4096_mib"] for row in sweep], "o-")
    peak.set(xlabel="growth factor f", ylabel="peak reserved, MiB", ylim=(0, None))
    peak.set_title("256Ki tokens in steps of 4,096")
    report.legend(waste)


def main() -> None:
  config = report.checkpoint().config if report.MODEL.value else PUBLISHED
  traces = workloads(config)
  # The fork's figures are for the published attention, and say nothing of another's buffers.
  measured = _PUBLISHED if traces == workloads(PUBLISHED) else {}
  peaks = list[dict[str, Any]]()
  for name, trace in traces.items():
    published = zip(_POLICIES, measured.get(name, (None, None)), strict=False)
    peaks.append(
      {"workload": name}
      | {f"simulated_{policy}": peak_mib(trace, policy) for policy in _POLICIES}
      | {f"published_{policy}": mib for policy, mib in published}
    )
  sweep = [
    {
      "factor": factor,
      "predicted_cost": factor + 1 / (factor - 1),
      "simulated_cost": worst_waste(factor),
      "256Ki_at_4096_mib": peak_mib(traces["256Ki at 4096"], "pow2", factor),
    }
    for factor in (1.1, 1.25, 1.5, 1.75, 2.0, 2.25, 2.5, 3.0, 4.0)
  ]
  graphs = [
    hazard(config, name, traces["256Ki at 4096"]) for name in (*_POLICIES, "free_superseded")
  ]
  report.publish({"peak_mib": peaks, "factors": sweep, "graphs": graphs}, simulated=True)
  draw_growth(traces)
  draw_peaks(peaks)
  draw_factors(sweep)


if __name__ == "__main__":
  report.run(main)
