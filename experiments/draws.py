"""How long does it take to draw one token from 248,320 simulated logits?

Times are in milliseconds. Flat logits are normal with a deviation of 2. In peaked ones, 50 ids
stand out.
"""

import functools
import time
from typing import Any

import jax
import numpy as np

from experiments.support import published, report
from fnx import ops
from fnx.diagnostics import harness
from fnx.ops.sampling import Draws
from fnx.speculative import Sampler

_SETTINGS: dict[str, dict[str, Any]] = {
  "greedy": {},
  "temperature 1": {"temperature": 1.0},
  "top-p 0.95": {"temperature": 1.0, "top_p": 0.95},
  "top-k 20, top-p 0.95": {"temperature": 1.0, "top_p": 0.95, "top_k": 20},
}
_LIKELY = 50  # ids that stand out of peaked logits, by 8 to 22


def simulated_logits(size: int) -> dict[str, np.ndarray]:
  flat = 2 * np.random.default_rng(0).standard_normal((1, 1, size), np.float32)
  peaked = flat.copy()
  peaked[..., :_LIKELY] += np.linspace(22, 8, min(_LIKELY, size), dtype=np.float32)
  return {"flat": flat, "peaked": peaked}


def timed(draws: Draws, _: int) -> dict[str, float]:
  began = time.perf_counter()
  jax.block_until_ready(_draw(draws))
  return {"ms": 1e3 * (time.perf_counter() - began)}


_draw = jax.jit(ops.draw)


def main() -> None:
  config = report.checkpoint().config if report.MODEL.value else published.with_layers(4)
  size = 4096 if report.QUICK.value else config.vocab_size
  place = np.zeros((1, 1), np.int32), np.zeros((1, 1, 0), np.int32)
  shapes = simulated_logits(size)
  rows: list[dict[str, Any]] = []
  for name, settings in _SETTINGS.items():
    arms = {}
    for shape, logits in shapes.items():
      draws = Sampler.of(size, **settings).draws(logits, *place)
      arms[shape] = functools.partial(timed, jax.device_put(draws))
    trials = harness.alternate(arms, 20, name)
    rows.append({"settings": name} | {f"{x}_ms": trial.median("ms") for x, trial in trials.items()})
  report.publish({"draws": rows}, ids=size)
  with report.plot("draws", size=(6, 3.4)) as (axes,):
    for offset, shape in zip((-0.2, 0.2), shapes, strict=True):
      times = [row[f"{shape}_ms"] for row in rows]
      axes.barh(np.arange(len(rows)) + offset, times, 0.4, label=f"{shape} logits")
    axes.set(yticks=range(len(rows)), yticklabels=list(_SETTINGS), ylabel="settings")
    axes.set(xlabel="time, ms", title=f"One draw from {size:,} simulated logits")
    axes.invert_yaxis()
    report.legend(axes)


if __name__ == "__main__":
  report.run(main)
