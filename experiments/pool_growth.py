"""How much does a scratch pool strand under sparse-attention prefill? All of it is simulated."""

from typing import Any

import numpy as np

from experiments import report
from fnx.memory import Pool, StaleGraph, Trace, prefill_trace
from fnx.weights import PRESETS

_MIB = 2**20
_CONFIG = PRESETS["slice"]  # it has the published attention
_POLICIES = ("best_fit", "pow2", "pow2_always")
# What the llama.cpp fork measured in MiB, before and after. Its pool had other users too.
_PUBLISHED = {
  "256Ki at 4096": (12_774, 2344),
  "256Ki at 8192": (7072, 2556),
  "256Ki at 12288": (4022, 2508),
  "256Ki at 16384": (4146, 2974),
  "80 turns": (12_792, 2476),
}


def workloads() -> dict[str, Trace]:
  traces = {
    f"{length}Ki at {batch}": prefill_trace(_CONFIG, length * 1024, batch)
    for length in (256, 512)
    for batch in (4096, 8192, 12_288, 16_384)
  }
  varied = np.random.default_rng(0).integers(256, 4097, 123).tolist()
  return traces | {
    "80 turns": prefill_trace(_CONFIG, [3000] * 80, 4096),
    "123 turns": prefill_trace(_CONFIG, varied, 4096),
    "one step of 4200": prefill_trace(_CONFIG, 4200, 8192),  # nothing grows, so rounding is waste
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


def hazard(policy: str, trace: Trace) -> dict[str, Any]:
  """A graph is captured on the first step of a prefill, and replayed after the last."""
  pool = Pool(policy)
  with pool.capture() as graph:
    prefill_trace(_CONFIG, 4096, 4096).replay(pool)
  trace.replay(pool)
  try:
    graph.replay()
    outcome = "works"
  except StaleGraph:
    outcome = "reads a freed block"
  return {"policy": policy, "simulated_mib": round(pool.peak / _MIB), "graph_replay": outcome}


def draw(
  traces: dict[str, Trace], peaks: list[dict[str, Any]], sweep: list[dict[str, Any]]
) -> None:
  shown = ("256Ki at 4096", "512Ki at 16384", "80 turns", "123 turns")
  with report.plot("pool_growth", len(shown)) as panels:
    for axes, name in zip(panels, shown, strict=True):
      for policy in _POLICIES:
        tokens, reserved = np.array(traces[name].replay(Pool(policy))).T
        axes.step(tokens / 1024, reserved / _MIB, where="post", label=policy)
      axes.set(xlabel="context, Ki tokens", title=name)
    panels[0].set_ylabel("MiB reserved (simulated)")
    panels[0].legend(frameon=False)
  with report.plot("pool_peaks", 4) as (before, after, factor, prefill):
    known = [row for row in peaks if row["workload"] in _PUBLISHED]
    for axes, policy in ((before, "best_fit"), (after, "pow2")):
      for shift, source in ((-0.2, "simulated"), (0.2, "published")):
        places = np.arange(len(known)) + shift
        axes.barh(places, [row[f"{source}_{policy}"] for row in known], 0.4, label=source)
      axes.set(yticks=range(len(known)), yticklabels=list(_PUBLISHED), title=f"{policy}, MiB")
      axes.invert_yaxis()
    before.legend(frameon=False)
    factors = [row["factor"] for row in sweep]
    factor.plot(factors, [row["predicted_cost"] for row in sweep], label="f + 1/(f-1)")
    factor.plot(factors, [row["simulated_cost"] for row in sweep], "o", label="simulated")
    factor.set(xlabel="growth factor f", title="Worst waste per byte needed")
    factor.legend(frameon=False)
    prefill.plot(factors, [row["256Ki_at_4096_mib"] for row in sweep], "o-")
    prefill.set(xlabel="growth factor f", title="MiB, 256Ki at 4096", ylim=(0, None))


def main() -> None:
  traces = workloads()
  peaks = list[dict[str, Any]]()
  for name, trace in traces.items():
    published = zip(_POLICIES, _PUBLISHED.get(name, (None, None)), strict=False)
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
  graphs = [hazard(name, traces["256Ki at 4096"]) for name in (*_POLICIES, "free_superseded")]
  report.publish({"peak_mib": peaks, "factors": sweep, "graphs": graphs}, simulated=True)
  draw(traces, peaks, sweep)


if __name__ == "__main__":
  report.run(main)
