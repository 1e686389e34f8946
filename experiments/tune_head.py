"""Does tuning the draft head on new text raise acceptance there, and leave the output alone?

The bundled model's head is tuned for 200 steps on the prose of Python's language reference, and
then continues unseen parts of it with 3 drafts a round. The experiment fails if a reply's tokens
change.
"""

import dataclasses
import itertools
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import fnx
from experiments.support import report
from fnx.train import Recipe, tune

_PROMPT = 64
# Reply lengths, and prompts for each. This model soon strays from prose back to Python.
_REPLIES = {8: 400, 64: 48}


def replies(
  engine: fnx.Engine, text: np.ndarray, length: int, temperature: float
) -> list[fnx.Generation]:
  starts = np.linspace(
    0, len(text) - _PROMPT, 4 if report.QUICK.value else _REPLIES[length], dtype=int
  )
  return [
    engine.generate(text[start : start + _PROMPT], length, 3, temperature, seed, stop_tokens=[])
    for seed, start in enumerate(starts)
  ]


def tokens_per_round(results: list[fnx.Generation]) -> float:
  return 1 + sum(result.accepted for result in results) / sum(result.rounds for result in results)


def main() -> None:
  """The text is the prose of Python's language reference, which the bundled model never saw."""
  quick = report.QUICK.value
  base = fnx.load(report.checkpoint(tokenizer=True, draft_head=True))
  # Topics quote one another, so repeated paragraphs are dropped before the text is split.
  paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
  tokens = base.encode("\n\n".join(paragraphs))
  training, unseen = np.split(tokens, [len(tokens) * 9 // 10])
  recipe = Recipe(steps=200, learning_rate=1e-3)
  if quick:
    recipe = dataclasses.replace(recipe, steps=4, window=16)
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as folder:
    losses = tune(report.MODEL.value, "mtp", training, folder, recipe)
    tuned = fnx.load(Path(folder, "model"))

  rows: list[dict[str, Any]] = []
  for length, temperature in itertools.product(_REPLIES, (0.0, 0.7)):
    before, after = (replies(engine, unseen, length, temperature) for engine in (base, tuned))
    same = sum(old.tokens == new.tokens for old, new in zip(before, after, strict=True))
    rows.append(
      {
        "reply_tokens": length,
        "temperature": temperature,
        "tokens_per_round_before": tokens_per_round(before),
        "tokens_per_round_after": tokens_per_round(after),
        "same_replies": f"{same}/{len(before)}",
      }
    )
  report.publish({"acceptance": rows}, tuning=losses)
  with report.plot("tune_head") as (axes,):
    for shift, when in ((-0.2, "before"), (0.2, "after")):
      axes.bar(
        np.arange(len(rows)) + shift,
        [row[f"tokens_per_round_{when}"] for row in rows],
        0.4,
        label=f"{when} tuning",
      )
    labels = [f"{row['reply_tokens']} tokens\nat {row['temperature']}" for row in rows]
    axes.set(xticks=range(len(rows)), xticklabels=labels, xlabel="reply length, and temperature")
    axes.set(ylabel="tokens per round", title="Yield of 3 drafts on unseen prose")
    report.legend(axes)


if __name__ == "__main__":
  report.run(main)
