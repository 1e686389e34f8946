"""What do deeper drafts buy on held-out text, and what does each rollback strategy cost?"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import fnx
from experiments.support import report
from experiments.support.prompts import held_out_prompts
from fnx.diagnostics import harness
from fnx.model import FlashNext
from fnx.ple import HostGather
from fnx.speculative import (
  STRATEGIES,
  Cursor,
  Decoder,
  MtpDrafter,
  Sampler,
  Strategy,
)

_NEW_TOKENS = 96


@dataclasses.dataclass
class Arm:
  label: str
  settings: dict[str, Any]
  yields: list[int] = dataclasses.field(default_factory=list)  # tokens of each round
  seconds: float = 0.0
  replies: list[list[int]] = dataclasses.field(default_factory=list)

  def run(self, engine: fnx.Engine, prompts: list[np.ndarray], seed: int) -> dict[str, float]:
    steps: list[list[int]] = []
    result = engine.generate(
      prompts[seed], _NEW_TOKENS, seed=seed, on_tokens=steps.append, **self.settings
    )
    self.yields += map(len, steps[1:])  # the first step is the prefill
    self.seconds += result.decode_s
    self.replies.append(result.tokens)
    return {"seconds": result.decode_s}

  @property
  def name(self) -> str:
    return f"{self.label} {self.settings}"

  def row(self, serial: "Arm", trials: dict[str, harness.Trial]) -> dict[str, Any]:
    same = sum(ours == theirs for ours, theirs in zip(self.replies, serial.replies, strict=True))
    drafts = range(1, self.settings["depth"] + 1)
    return {
      "arm": self.label,
      "temperature": self.settings["temperature"],
      "depth": self.settings["depth"],
      "tokens_per_round": float(np.mean(self.yields)),
      "ms_per_round": 1e3 * self.seconds / len(self.yields),
      "speed_up": serial.seconds / self.seconds,
      "verdict": trials[self.name].against(trials[serial.name], floor=harness.REQUEST_FLOOR_S),
      "equal_to_serial": f"{same}/{len(self.replies)}",
      "survival": [float(np.mean(np.array(self.yields) > draft)) for draft in drafts],
    }


def plan(quick: bool) -> list[Arm]:
  arms = [
    Arm("mtp" if depth else "serial", {"depth": depth, "temperature": temperature})
    for temperature in (0.0, 0.7)
    for depth in ((0, 3) if quick else (0, 1, 2, 3, 7))
  ]
  variants: dict[str, dict[str, Any]] = {}
  if not quick:  # each is a program to compile
    variants |= {name: {"rollback": name} for name in ("slots", "replay")}
    variants |= {"lookup": {"drafter": "lookup"}, "256 ids": {"draft_vocab": 256}}
  return arms + [
    Arm(name, {"depth": 3, "temperature": 0.7, **own}) for name, own in variants.items()
  ]


def scratch_bytes(engine: fnx.Engine, strategy: Strategy, capacity: int) -> int:
  """The temporary memory that XLA plans for a round at depth 3, with the context donated."""
  model: FlashNext = engine.model
  decoder = Decoder(model, HostGather(engine.weights.table), MtpDrafter(model), strategy)
  cursor = Cursor.of(Sampler.of(engine.config.vocab_size), 9, 3)
  context = jax.eval_shape(lambda: decoder.start(1, capacity))
  program = jax.jit(decoder.round, static_argnums=3, donate_argnums=1)
  analysis: Any = (
    program.lower(engine.weights.params, context, cursor, 3).compile().memory_analysis()
  )
  return analysis.temp_size_in_bytes


def draw(rows: list[dict[str, Any]], strategies: list[dict[str, Any]]) -> None:
  with report.plot("draft_depth", 3) as (survival, per_round, speed):
    for temperature in (0.0, 0.7):
      own = [
        row for row in rows if row["temperature"] == temperature and row["arm"] in ("serial", "mtp")
      ]
      depths = [row["depth"] for row in own]
      deepest = 100 * np.array(own[-1]["survival"])
      survival.plot(range(1, len(deepest) + 1), deepest, "o-", label=f"temperature {temperature}")
      per_round.plot(depths, [row["tokens_per_round"] for row in own], "o-")
      speed.plot(depths, [row["speed_up"] for row in own], "o-")
    survival.set(xlabel="draft's place in the round", ylabel="rounds that accept it, %")
    survival.set(title="Acceptance", ylim=(0, 100))
    per_round.set(xlabel="drafts per round", ylabel="tokens per round", title="Yield")
    speed.set(xlabel="drafts per round", ylabel="times serial decoding's speed", title="Speed")
    for axes in (survival, per_round, speed):
      axes.locator_params(axis="x", integer=True)
      axes.set_ylim(bottom=0)
    report.legend(survival)
    speed.axhline(1, color="grey", linewidth=0.8)
  with report.plot("strategies", 2) as (times, sizes):
    names = [row["strategy"] for row in strategies]
    times.bar(names, [row["ms_per_round"] for row in strategies])
    times.set(xlabel="rollback strategy", ylabel="time, ms", title="A round with 3 drafts")
    sizes.bar(names, [row["scratch_kib"] for row in strategies])
    sizes.set(xlabel="rollback strategy", ylabel="memory, KiB", title="Its scratch memory")


def measure() -> report.Tables:
  engine = fnx.load(report.checkpoint(tokenizer=True, draft_head=True))
  arms = plan(report.QUICK.value)
  prompts = held_out_prompts(engine, 4 if report.QUICK.value else 32)
  runs = {arm.name: functools.partial(arm.run, engine, prompts) for arm in arms}
  trials = harness.alternate(runs, len(prompts) // 2, "decoding")
  serial = {arm.settings["temperature"]: arm for arm in arms if arm.label == "serial"}
  rows = [arm.row(serial[arm.settings["temperature"]], trials) for arm in arms]

  at_depth_3 = {row["arm"]: row for row in rows if (row["temperature"], row["depth"]) == (0.7, 3)}
  at_depth_3["trail"] = at_depth_3["mtp"]
  timed = [name for name in STRATEGIES if name in at_depth_3]
  strategies = [
    {
      "strategy": name,
      "ms_per_round": at_depth_3[name]["ms_per_round"],
      "scratch_kib": scratch_bytes(engine, STRATEGIES[name], 1024) // 1024,
    }
    for name in tqdm(timed, "sizing", leave=False)
  ]
  draw(rows, strategies)
  return {"depths": rows, "strategies": strategies}
