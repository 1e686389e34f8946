"""Time by model part, from XLA's own trace of a compiled step."""

import collections
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments.support import runners

_PARTS = {
  "experts": "routed experts",
  "mlp": "router and shared expert",
  "linear_attn": "DeltaNet",
  "self_attn": "attention",
  "ple": "PLE",
  "hyper_connection": "hyper-connections",
  "lm_head": "lm_head",
}


def by_part(steps: runners.Steps, tokens: np.ndarray, repeats: int) -> list[dict[str, Any]]:
  """Milliseconds per step. XLA runs some ops at once, so the parts may add up to more."""
  steps.reset(1)
  arguments = steps.engine.weights.params, steps.state, tokens[None], len(tokens) > runners.WINDOW
  entry = str(steps.step.lower(*arguments).compile().as_text()).split("\nENTRY")[1]
  lines = dict(re.findall(r"^\s*(?:ROOT )?%?([\w.-]+) = (.*)$", entry, re.MULTILINE))
  steps.feed(*arguments[2:])
  steps.reset(1)
  with tempfile.TemporaryDirectory() as folder:
    with jax.profiler.trace(folder):
      wall = sum(runners.timed(lambda: steps.feed(*arguments[2:])) for _ in range(repeats))
    trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))

  spent: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
  for event in (event for plane in trace.planes for line in plane.lines for event in line.events):
    if text := lines.get(dict(event.stats).get("hlo_op", "")):
      kind = "kernels_ms" if 'custom_call_target="fnx_' in text else "xla_ms"
      spent[_part(text)][kind] += int(event.duration_ns)
  rows: list[dict[str, Any]] = [
    {"part": part} | {kind: ns[kind] / 1e6 / repeats for kind in ("kernels_ms", "xla_ms")}
    for part, ns in sorted(spent.items(), key=lambda item: -item[1].total())
  ]
  whole: dict[str, Any] = {
    "part": f"(a step takes {1e3 * wall / repeats:.1f} ms)",
    "kernels_ms": None,
    "xla_ms": None,
  }
  return [{"tokens": len(tokens)} | row for row in (*rows, whole)]


def _part(instruction: str) -> str:
  scopes = re.findall(r"\w+", "".join(re.findall(r'op_name="([^"]*)"', instruction)))
  for module, part in _PARTS.items():
    if module in scopes or (module == "hyper_connection" and module in "".join(scopes)):
      return part
  return "commit, table and the rest"
