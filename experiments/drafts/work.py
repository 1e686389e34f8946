"""On which kinds of work do drafts pay?"""

import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fnx
from experiments.support import published_gguf, report
from experiments.support.downloads import DOWNLOADS
from experiments.support.prompts import held_out_prompts
from experiments.support.published import PUBLISHED
from experiments.support.scripted import (
  ScriptedDrafter,
  bundled_confidences,
  following,
  sliding_router,
)
from fnx.diagnostics import harness
from fnx.speculative import MtpDrafter
from fnx.weights import PRESETS, random_weights

_TITLES = {
  "fresh": "Fresh text",
  "batch": "A batch of 16",
  "edit": "An edit (simulated)",
  "deep": "A deep model (simulated)",
}
_WIDTH = 16
_EDITED_EVERY = 64  # tokens, of which the edit replaces a few
_EDITED = 6

Arms = dict[str, dict[str, Any]]
Replies = Callable[..., list[fnx.Generation]]  # from the number of a pass and an arm's settings


def depths(*fixed: int) -> Arms:
  named = {f"depth {depth}": {"depth": depth} for depth in ((3,) if report.QUICK.value else fixed)}
  return {"serial": {"depth": 0}, **named, "default": {}}


def fresh_text(width: int) -> list[dict[str, Any]]:
  quick = report.QUICK.value
  engine = fnx.load(report.checkpoint(tokenizer=True, draft_head=True))
  passes = 2 if quick else 96 if width == 1 else 16
  prompts = held_out_prompts(engine, passes * width)

  def replies(number: int, **settings: Any) -> list[fnx.Generation]:
    batch = engine.batch(width)
    tickets = [
      batch.submit(
        prompts[i], 24 if quick else 96, temperature=0.7, seed=i, stop_tokens=[], **settings
      )
      for i in range(number * width, (number + 1) * width)
    ]
    return [ticket.result() for ticket in tickets]

  return compare("fresh" if width == 1 else "batch", replies, depths(1, 2, 3, 7), passes)


def copying_edit() -> list[dict[str, Any]]:
  """The reply is the prompt again, with a tenth of it replaced by other text."""
  engine = fnx.load(report.checkpoint(tokenizer=True, draft_head=True))
  _, prompt, other, _ = held_out_prompts(engine, 4, 256)
  edited = np.where(np.arange(len(prompt)) % _EDITED_EVERY < _EDITED, other, prompt).tolist()
  engine.model = engine.model.clone(parts=following((*prompt.tolist(), *edited)))

  def replies(_: int, **settings: Any) -> list[fnx.Generation]:
    result = engine.generate(prompt, len(edited), temperature=0.0, stop_tokens=[], **settings)
    if result.tokens != edited:
      raise fnx.FnxError("the model did not follow its script")
    return [result]

  arms = depths(1, 3)
  if not report.QUICK.value:
    arms |= {f"lookup, depth {depth}": {"drafter": "lookup", "depth": depth} for depth in (3, 7)}
  return compare("edit", replies, arms, 2 if report.QUICK.value else 24)


def deep_model() -> list[dict[str, Any]]:
  """Sampled, since random weights repeat one token when greedy, and so need fewer experts."""
  quick = report.QUICK.value
  engine = _deep_engine()
  prompt = list(range(1, 17))
  sampling: dict[str, Any] = {"temperature": 1.0, "top_k": 20}
  length = 16 if quick else 96
  generate = functools.partial(engine.generate, prompt, length, stop_tokens=[], **sampling)
  script = *prompt, *generate(depth=0).tokens
  confidences = bundled_confidences(1 if quick else 24, **sampling)
  drafter = ScriptedDrafter(MtpDrafter(engine.model), script, confidences)

  def replies(_: int, **settings: Any) -> list[fnx.Generation]:
    return [generate(drafter=drafter, **settings)]

  return compare("deep", replies, depths(1, 2, 3), 2 if quick else 4)


def _deep_engine() -> fnx.Engine:
  if report.MODEL.value:
    return fnx.load(report.checkpoint(draft_head=True))
  parts = fnx.Parts(router=sliding_router)
  if report.QUICK.value:
    return fnx.Engine(random_weights(PRESETS["tiny"]), parts=parts)
  config = dataclasses.replace(PUBLISHED, num_experts=64, ngram_vocab_size_base=20_000)
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as folder:
    path = published_gguf.write(Path(folder), config, DOWNLOADS["ud-q4_k_xl"], config.num_experts)
    return fnx.load(path, parts=parts)


def compare(work: str, replies: Replies, arms: Arms, passes: int) -> list[dict[str, Any]]:
  """By the clock, less the prompts' steps and compiling. So the host's work counts."""
  known: dict[int, list[list[int]]] = {}

  def run(settings: dict[str, Any], number: int) -> dict[str, float]:
    began = time.perf_counter()
    results = replies(number, **settings)
    seconds = time.perf_counter() - began
    seconds -= sum(x.prefill_s for x in results) + max(x.compile_s for x in results)
    tokens = [result.tokens for result in results]
    if known.setdefault(number, tokens) != tokens:
      raise fnx.FnxError(f"{settings} changed a token")
    decoded = sum(len(each) - 1 for each in tokens)
    rounds = sum(result.rounds for result in results)
    return {"seconds": seconds / decoded, "tokens_per_round": decoded / rounds}

  runs = {name: functools.partial(run, settings) for name, settings in arms.items()}
  trials = harness.alternate(runs, passes // 2, _TITLES[work])

  def speed(name: str, base: str) -> float:
    return harness.ratios(trials[name], trials[base], "seconds")["seconds_speed"]

  best = max(arms.keys() - {"default"}, key=lambda name: speed(name, "serial"))
  return [
    {
      "drafts": name,
      "tokens_per_round": float(np.mean(trial.values("tokens_per_round"))),
      "ms_per_token": 1e3 * trial.median("seconds"),
      "against_serial": speed(name, "serial"),
      "against_best_fixed": speed(name, best),
    }
    for name, trial in trials.items()
  ]


def measure(chosen: list[str]) -> report.Tables:
  kinds: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "fresh": functools.partial(fresh_text, 1),
    "batch": functools.partial(fresh_text, 1 if report.QUICK.value else _WIDTH),
    "edit": copying_edit,
    "deep": deep_model,
  }
  tables = {work: kinds[work]() for work in chosen}
  with report.plot("draft_work", len(tables), size=(3.8 * len(tables), 3.2), sharex=True) as panels:
    for axes, (work, rows) in zip(panels, tables.items(), strict=True):
      axes.barh([row["drafts"] for row in rows], [row["against_serial"] for row in rows])
      axes.axvline(1, color="grey", linewidth=0.8)
      axes.set(title=_TITLES[work], xlabel="times serial decoding's speed", ylabel="drafts")
      axes.invert_yaxis()
  return tables
