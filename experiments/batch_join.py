"""What does it cost a request to join a batch of 8, or to leave it?

Each row holds the state of the published model at 32,768 tokens, which is 1.02 GB. No model runs.
"""

import time
import types
from typing import Any

import jax
import numpy as np

from experiments.support import published, report
from fnx.diagnostics import harness
from fnx.engine.programs import Programs
from fnx.engine.slots import Slots
from fnx.engine.steps import Rows
from fnx.model import FlashNext
from fnx.speculative import Decoder, MtpDrafter
from fnx.weights import PRESETS, random_weights
from fnx.weights.tree import nbytes

_WIDTH = 8


def main() -> None:
  quick = report.QUICK.value
  config = published.with_layers(4 if quick else 48)
  dtype = published.BFLOAT16
  if report.MODEL.value:
    checkpoint = report.checkpoint()
    config = checkpoint.config
    dtype = checkpoint.dtype
  capacity = 1024 if quick else 32_768
  model = FlashNext(config, dtype)
  decoder = Decoder(model, drafter=MtpDrafter(model) if config.mtp_num_hidden_layers else None)
  programs = Programs(model, random_weights(PRESETS["tiny"]))  # moving rows reads no weight
  slots = Slots(programs, decoder, _WIDTH)
  request: Any = types.SimpleNamespace()

  def new_row() -> Rows:
    cursor = published.cursor(config, depth=3)
    return Rows(
      programs.start(decoder, {}, capacity), *jax.device_put((cursor, np.zeros(1, np.int32)))
    )

  def join(row: Rows) -> float:
    began = time.perf_counter()
    slots.join(request, row, capacity, expected=_WIDTH)
    return time.perf_counter() - began

  slots.join(request, new_row(), capacity, expected=0)
  joining = new_row()
  widening_s = join(joining)

  def beside(count: int) -> harness.Arm:
    def arm(_: int) -> dict[str, float]:
      while len(slots.requests) > count:
        slots.leave(max(slots.requests))
      while len(slots.requests) < count:
        join(joining)
      seconds = join(joining)
      began = time.perf_counter()
      slots.leave(max(slots.requests))
      return {"seconds": seconds, "leave_s": time.perf_counter() - began}

    return arm

  trials = harness.alternate({str(count): beside(count) for count in (1, 3, 7)}, 3, "joining")
  rows = [
    {
      "rows_before": int(count),
      "join_ms": 1e3 * trial.median("seconds"),
      "leave_ms": 1e3 * trial.median("leave_s"),
      "against_one": trial.median("seconds") / trials["1"].median("seconds"),
    }
    for count, trial in trials.items()
  ]
  sizes = [{"tokens": capacity, "row_gb": nbytes(joining) / 1e9, "widening_s": widening_s}]
  report.publish({"joins": rows, "sizes": sizes})
  with report.plot("batch_join") as (axes,):
    axes.bar(list(trials), [row["join_ms"] for row in rows])
    axes.set(
      xlabel="requests in the batch before", ylabel="time, ms", title="One request joins a batch"
    )


if __name__ == "__main__":
  report.run(main)
