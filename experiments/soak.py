"""Over 100,000 drafted tokens with mixed settings, does one differ, stall, or leak memory?"""

import itertools
import resource
import sys
from typing import Any

import numpy as np
from tqdm import tqdm

import fnx
from experiments import report
from experiments.prompts import held_out_prompts
from fnx.engine.chunks import CHUNK

_MODES: list[dict[str, Any]] = [
  {"drafter": "mtp", "rollback": "trail"},
  {"drafter": "lookup+mtp", "rollback": "slots"},
  {"drafter": "lookup", "rollback": "replay"},
]
_REQUESTS_PER_WAVE = 6
_GRID = 16


def draw_request(
  generator: np.random.Generator, prompts: list[np.ndarray], vocab_size: int
) -> dict[str, Any]:
  """Prompts recur with other lengths, so that some resume from a saved prefix."""

  def pick(*choices: Any) -> Any:
    return choices[generator.integers(len(choices))]

  return {
    "prompt": pick(*prompts)[: generator.integers(33, 65)],
    "max_tokens": pick(1, 2, 40, 150, 400, 700),
    "temperature": pick(0.0, 0.4, 0.7, 1.0),
    "top_k": pick(0, 20, 200),
    "top_p": pick(1.0, 0.9),
    "min_p": pick(0.0, 0.05),
    "presence_penalty": pick(0.0, 0.0, 0.8),
    "stop_tokens": pick([], [0], [int(generator.integers(vocab_size))]),
    "seed": int(generator.integers(2**63)),
  }


def peak_mib() -> float:
  peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
  return peak / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
  quick = report.QUICK.value
  goal = 1000 if quick else 100_000
  depth = 2 if quick else 5
  chunk = _GRID if quick else CHUNK  # the narrowest makes one prefill program serve all prompts
  checkpoint = report.checkpoint(tokenizer=True, draft_head=True)
  engine = fnx.load(checkpoint, prefix_budget=16 * 2**20, prefix_grid=_GRID)
  vocab_size = engine.config.vocab_size
  plain = fnx.Engine(engine.weights)
  generator = np.random.default_rng(0)
  prompts = held_out_prompts(engine, 12)
  totals = dict.fromkeys(("requests", "tokens", "accepted", "cached", "differing", "stalls"), 0)
  memory = []
  modes = itertools.cycle(_MODES[:1] if quick else _MODES)
  with tqdm(desc="soak", total=goal, unit="token", leave=False) as bar:
    while totals["tokens"] < goal:
      batch = engine.batch(2, chunk=chunk, **next(modes))
      requests = [draw_request(generator, prompts, vocab_size) for _ in range(_REQUESTS_PER_WAVE)]
      tickets = [batch.submit(**request, depth=depth) for request in requests]
      while not all(ticket.done for ticket in tickets):
        decoding = [
          (ticket, len(ticket.tokens)) for ticket in tickets if ticket.tokens and not ticket.done
        ]
        batch.step()
        if any(len(ticket.tokens) == before for ticket, before in decoding):
          totals["stalls"] += 1
          for ticket in tickets:
            ticket.cancel()
      for request, ticket in zip(requests, tickets, strict=True):
        result = ticket.result()
        totals["requests"] += 1
        totals["tokens"] += len(result.tokens)
        totals["accepted"] += result.accepted
        totals["cached"] += result.cached_tokens
        serial = plain.generate(**request, depth=0, chunk=chunk)
        totals["differing"] += result.tokens != serial.tokens
      memory.append((totals["tokens"], peak_mib()))
      bar.update(totals["tokens"] - bar.n)

  # Programs are compiled in the first waves, so growth is measured after the first quarter.
  settled = next(mib for tokens, mib in memory if tokens >= goal / 4)
  row = {**totals, "peak_mib": memory[-1][1], "growth_mib": memory[-1][1] - settled}
  report.publish({"soak": [row]}, memory=memory)
  with report.plot("soak") as (axes,):
    axes.plot(*zip(*memory, strict=True), ".-")
    axes.set(
      title="Memory during the soak",
      xlabel="tokens generated with drafts",
      ylabel="peak resident memory, MiB",
      ylim=(0, 1.1 * memory[-1][1]),
    )
  if totals["differing"] or totals["stalls"]:
    sys.exit("the soak failed")


if __name__ == "__main__":
  report.run(main)
