"""Does tuning the draft head on new text raise acceptance there, and leave the output alone?"""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import fnx
from experiments import report
from fnx.train import Recipe, tune

_PROMPT, _NEW_TOKENS = 64, 64


def replies(
  engine: fnx.Engine, prompts: list[np.ndarray], temperature: float
) -> list[fnx.Generation]:
  return [
    engine.generate(prompt, _NEW_TOKENS, 3, temperature, seed, stop_tokens=[])
    for seed, prompt in enumerate(prompts)
  ]


def tokens_per_round(results: list[fnx.Generation]) -> float:
  return 1 + sum(result.accepted for result in results) / sum(result.rounds for result in results)


def main() -> None:
  """The text is the prose of Python's language reference, which the bundled model never saw."""
  quick, base = report.QUICK.value, fnx.load()
  # Topics quote one another, so repeated paragraphs are dropped before the text is split.
  paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
  tokens = base.encode("\n\n".join(paragraphs))
  training, unseen = np.split(tokens, [len(tokens) * 9 // 10])
  starts = np.linspace(0, len(unseen) - _PROMPT, 4 if quick else 48, dtype=int)
  prompts = [unseen[start : start + _PROMPT] for start in starts]
  recipe = Recipe(steps=4 if quick else 200, learning_rate=2e-3)
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as folder:
    losses = tune(None, "mtp", training, folder, recipe)
    tuned = fnx.load(Path(folder, "model"))

  rows: list[dict[str, Any]] = []
  for temperature in (0.0, 0.7):
    before, after = (replies(engine, prompts, temperature) for engine in (base, tuned))
    same = sum(old.tokens == new.tokens for old, new in zip(before, after, strict=True))
    rows.append(
      {
        "temperature": temperature,
        "tokens_per_round_before": tokens_per_round(before),
        "tokens_per_round_after": tokens_per_round(after),
        "same_replies": f"{same}/{len(prompts)}",
      }
    )
  report.publish({"acceptance": rows}, tuning=losses)
  with report.plot("tune_head") as (axes,):
    for shift, when in ((-0.2, "before"), (0.2, "after")):
      axes.bar(
        np.arange(2) + shift, [row[f"tokens_per_round_{when}"] for row in rows], 0.4, label=when
      )
    axes.set(xticks=[0, 1], xticklabels=["greedy", "temperature 0.7"], title="Tokens per round")
    axes.legend(frameon=False)


if __name__ == "__main__":
  report.run(main)
