"""On which kinds of work do drafts pay?"""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fnx
from experiments.support import published_gguf, report
from experiments.support.downloads import DOWNLOADS
from experiments.support.prompts import held_out_prompts
from experiments.support.published import PUBLISHED
from experiments.support.scripted import ScriptedDrafter, following
from fnx.diagnostics import harness
from fnx.speculative import MtpDrafter
from fnx.weights import PRESETS, random_weights

_TITLES = {"fresh": "Fresh text", "edit": "An edit (simulated)", "deep": "A deep model (simulated)"}
_ADAPTIVE = {"adaptive": True, "depth": 7}
_EDITED_EVERY = 64  # tokens, of which the edit replaces a few
_EDITED = 6

Arms = dict[str, dict[str, Any]]
Reply = Callable[..., fnx.Generation]  # from the number of a pass and an arm's settings


def fixed_depths(*depths: int) -> Arms:
  chosen = (3,) if report.QUICK.value else depths
  return {"serial": {"depth": 0}} | {f"depth {depth}": {"depth": depth} for depth in chosen}


def fresh_text() -> list[dict[str, Any]]:
  engine = fnx.load(report.checkpoint(tokenizer=True, draft_head=True))
  prompts = held_out_prompts(engine, 2 if report.QUICK.value else 48)
  length = 24 if report.QUICK.value else 96

  def reply(number: int, **settings: Any) -> fnx.Generation:
    prompt = prompts[number % len(prompts)]
    return engine.generate(prompt, length, temperature=0.7, seed=number, stop_tokens=[], **settings)

  return compare("fresh", reply, _with_lookup(), len(prompts))


def copying_edit() -> list[dict[str, Any]]:
  """The reply is the prompt again, with a tenth of it replaced by other text."""
  engine = fnx.load(report.checkpoint(tokenizer=True, draft_head=True))
  _, prompt, other, _ = held_out_prompts(engine, 4, 256)
  edited = np.where(np.arange(len(prompt)) % _EDITED_EVERY < _EDITED, other, prompt).tolist()
  engine.model = engine.model.clone(parts=following((*prompt.tolist(), *edited)))

  def reply(_: int, **settings: Any) -> fnx.Generation:
    result = engine.generate(prompt, len(edited), temperature=0.0, stop_tokens=[], **settings)
    if result.tokens != edited:
      raise fnx.FnxError("the model did not follow its script")
    return result

  return compare("edit", reply, _with_lookup(), 2 if report.QUICK.value else 24)


def _with_lookup() -> Arms:
  arms = fixed_depths(1, 2, 3, 5, 7)
  if report.QUICK.value:
    return arms
  return arms | {
    "lookup+mtp": {"drafter": "lookup+mtp"},
    "adaptive": _ADAPTIVE,
    "lookup+mtp, adaptive": {"drafter": "lookup+mtp", **_ADAPTIVE},
  }


def deep_model() -> list[dict[str, Any]]:
  """Sampled, since random weights repeat one token when greedy, and so need fewer experts."""
  quick = report.QUICK.value
  engine = _deep_engine()
  prompt = list(range(1, 17))
  settings: dict[str, Any] = {"temperature": 1.0, "top_k": 20, "seed": 0, "stop_tokens": []}
  generate = functools.partial(engine.generate, prompt, 16 if quick else 64, **settings)
  drafter = ScriptedDrafter(MtpDrafter(engine.model), (*prompt, *generate(depth=0).tokens))
  arms = fixed_depths(1, 2, 3) | {"adaptive": _ADAPTIVE | {"depth": 1 if quick else 7}}
  if not quick:
    size = min(2**15, engine.config.vocab_size)
    arms[f"depth 3, {size:,} ids"] = {"draft_vocab": size}
    arms[f"adaptive, {size:,} ids"] = {"draft_vocab": size, **_ADAPTIVE}
  return compare("deep", lambda _, **own: generate(drafter=drafter, **own), arms, 2 if quick else 4)


def _deep_engine() -> fnx.Engine:
  if report.MODEL.value:
    return fnx.load(report.checkpoint(draft_head=True))
  if report.QUICK.value:
    return fnx.Engine(random_weights(PRESETS["tiny"]))
  config = dataclasses.replace(PUBLISHED, num_experts=64, ngram_vocab_size_base=20_000)
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as folder:
    download = DOWNLOADS["ud-q4_k_xl"]
    return fnx.load(published_gguf.write(Path(folder), config, download, config.num_experts))


def compare(work: str, reply: Reply, arms: Arms, passes: int) -> list[dict[str, Any]]:
  replies: dict[int, list[int]] = {}

  def run(settings: dict[str, Any], number: int) -> dict[str, float]:
    result = reply(number, **settings)
    if replies.setdefault(number, result.tokens) != result.tokens:
      raise fnx.FnxError(f"{settings} changed a token")
    tokens = len(result.tokens) - 1
    return {"seconds": result.decode_s / tokens, "tokens_per_round": result.tokens_per_round}

  runs = {name: functools.partial(run, settings) for name, settings in arms.items()}
  trials = harness.alternate(runs, passes // 2, _TITLES[work])

  def speed(name: str, base: str) -> float:
    return harness.ratios(trials[name], trials[base], "seconds")["seconds_speed"]

  fixed = [name for name, settings in arms.items() if set(settings) == {"depth"}]
  best = max(fixed, key=lambda name: speed(name, "serial"))
  return [
    {
      "work": work,
      "arm": name,
      "tokens_per_round": float(np.mean(trial.values("tokens_per_round"))),
      "ms_per_token": 1e3 * trial.median("seconds"),
      "against_serial": speed(name, "serial"),
      "verdict": trial.against(trials["serial"]),
      "against_depth_3": speed(name, "depth 3"),
      "against_best_fixed": speed(name, best),
    }
    for name, trial in trials.items()
  ]


def measure(chosen: list[str]) -> report.Tables:
  kinds = {"fresh": fresh_text, "edit": copying_edit, "deep": deep_model}
  tables = {work: kinds[work]() for work in chosen}
  with report.plot("draft_work", len(tables), size=(4.2 * len(tables), 3.6), sharex=True) as panels:
    for axes, (work, rows) in zip(panels, tables.items(), strict=True):
      axes.barh([row["arm"] for row in rows], [row["against_serial"] for row in rows])
      axes.axvline(1, color="grey", linewidth=0.8)
      axes.set(title=_TITLES[work], xlabel="times serial decoding's speed", ylabel="drafts")
      axes.invert_yaxis()
  return tables
