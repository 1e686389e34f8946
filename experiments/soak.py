"""Over a long run with drafts, does one differ, stall, or leak memory?

It batches requests with mixed sampling, penalties, stop strings, cancellations, drafters, rollback
strategies and saved prefixes, on the bundled model with mapped experts. Each is compared with its
serial run. `--tokens` sets its length, which is a million by default.
"""

import itertools
import sys
from typing import Any

import numpy as np
from absl import flags
from tqdm import tqdm

import fnx
from experiments.support import report
from experiments.support.prompts import held_out_prompts
from fnx.engine import Batch, Ticket
from fnx.memory.size_classes import CHUNK

_TOKENS = flags.DEFINE_integer("tokens", 1_000_000, "To generate with drafts.", 1)
_MODES: list[tuple[int | None, dict[str, Any]]] = [  # a depth, and the batch's keywords
  (None, {}),
  (3, {"drafter": "mtp", "rollback": "trail"}),
  (3, {"drafter": "lookup+mtp", "rollback": "slots"}),
  (3, {"drafter": "lookup", "rollback": "replay"}),
]
_WIDTH = 4
_REQUESTS_PER_WAVE = 24
_TOKENS_PER_DISTINCT_REQUEST = 1500  # so each recurs about ten times, in other company
_CANCELLED = 0.1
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
    "frequency_penalty": pick(0.0, 0.0, 0.3),
    "repetition_penalty": pick(1.0, 1.0, 1.2),
    "stop": pick([], [], ["return "], ["):\n", "elf._"]),
    "stop_tokens": pick([], [0], [int(generator.integers(vocab_size))]),
    "seed": int(generator.integers(2**63)),
  }


def run_wave(batch: Batch, tickets: list[Ticket], patience: list[float]) -> bool:
  """Cancels each request once it has that many tokens. Returns whether a round stalled."""
  while unfinished := [ticket for ticket in tickets if not ticket.done]:
    decoding = [(ticket, len(ticket.tokens)) for ticket in unfinished if ticket.tokens]
    batch.step()
    has_stalled = any(len(ticket.tokens) == before for ticket, before in decoding)
    for ticket, limit in zip(tickets, patience, strict=True):
      if has_stalled or len(ticket.tokens) >= limit:
        ticket.cancel()
    if has_stalled:
      return True
  return False


def differs(result: fnx.Generation, serial: fnx.Generation) -> bool:
  if result.finish_reason == "cancelled":
    return result.tokens != serial.tokens[: len(result.tokens)]
  return (result.tokens, result.text) != (serial.tokens, serial.text)


def main() -> None:
  quick = report.QUICK.value
  goal = 1000 if quick and not _TOKENS.present else _TOKENS.value
  width = 2 if quick else _WIDTH
  chunk = _GRID if quick else CHUNK  # the narrowest makes one prefill program serve all prompts
  checkpoint = report.checkpoint(tokenizer=True, draft_head=True)
  engine = fnx.load(checkpoint, prefix_budget=16 * 2**20, prefix_grid=_GRID, weights="mapped")
  generator = np.random.default_rng(0)
  prompts = held_out_prompts(engine, 12)
  distinct = max(goal // _TOKENS_PER_DISTINCT_REQUEST, 6)
  requests = [draw_request(generator, prompts, engine.config.vocab_size) for _ in range(distinct)]
  plain = fnx.load(checkpoint)
  serial = [
    plain.generate(**request, depth=0, chunk=chunk)
    for request in tqdm(requests, "serial decoding", unit="request", leave=False)
  ]
  counts = "requests", "cancelled", "tokens", "accepted", "cached", "differing", "stalls"
  totals = dict.fromkeys(counts, 0)
  memory = []
  modes = itertools.cycle(_MODES[1:2] if quick else _MODES)
  with tqdm(desc="soak", total=goal, unit="token", leave=False) as bar:
    while totals["tokens"] < goal:
      depth, keywords = next(modes)
      batch = engine.batch(width, chunk=chunk, **keywords)
      drawn = generator.integers(distinct, size=min(distinct, _REQUESTS_PER_WAVE))
      tickets = [batch.submit(**requests[number], depth=depth) for number in drawn]
      is_cancelled = generator.random(len(drawn)) < _CANCELLED
      patience = np.where(is_cancelled, generator.integers(40, size=len(drawn)), np.inf)
      totals["stalls"] += run_wave(batch, tickets, patience.tolist())
      for number, ticket in zip(drawn, tickets, strict=True):
        result = ticket.result()
        totals["requests"] += 1
        totals["cancelled"] += result.finish_reason == "cancelled"
        totals["tokens"] += len(result.tokens)
        totals["accepted"] += result.accepted
        totals["cached"] += result.cached_tokens
        totals["differing"] += differs(result, serial[number])
      memory.append((totals["tokens"], report.peak_memory() / 2**20))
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
