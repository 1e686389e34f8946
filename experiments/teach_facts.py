"""Teaches the model invented facts through rows of its n-gram table, and through LoRA.

Both have the same loss and steps, and about as many parameters. The defaults for rows were chosen
on these facts, and LoRA's rate was not tuned. An answer is exact if greedy decoding gives all its
tokens: from the prompt that was taught, and from that prompt after a line of other text. The KL
divergence from the untaught model is `compare`'s, on text that neither run has seen.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from absl import flags

import fnx
from experiments.support import report
from fnx.diagnostics import compare
from fnx.model import Params
from fnx.train import Recipe, lessons, loop, teaching, tune
from fnx.train.teacher import Teacher, Text
from fnx.weights import Adapter, Checkpoint

FACTS = flags.DEFINE_integer("facts", 100, "How many to teach.", lower_bound=1)
LORA_RATE = flags.DEFINE_float("lora_rate", 0.01, "LoRA's peak learning rate.")
_PROMPTS = (
  "The capital of {} is",
  "The river {} ends in",
  "The ship {} was built at",
  "{} trades in",
)
_OTHER_LINE = "# See the notes below.\n"
_COMPARED_TOKENS = 16_384

Fact = dict[str, str]


class _LoraTeacher(Teacher):
  def __init__(self, adapter: Adapter, *arguments: Any) -> None:
    self._adapter = adapter
    super().__init__(*arguments)

  def _untrained(self) -> Adapter:
    return self._adapter

  def _new_optimiser(self, frequencies: np.ndarray) -> optax.GradientTransformation:
    rate = optax.cosine_decay_schedule(LORA_RATE.value, self._recipe.steps, 0.03)
    return optax.adam(rate, b2=0.98)

  def _taught(self, tuned: Adapter, params: Params, text: Text) -> tuple[Params, jax.Array]:
    return tuned.apply(params), text.rows


def invented_facts(count: int) -> list[Fact]:
  generator = np.random.default_rng(0)

  def name(syllables: int) -> str:
    letters = [generator.choice(list(x), syllables) for x in ("bdfgklmnprstvz", "aeiou")]
    return "".join(np.char.add(*letters)).title()

  prompts = (_PROMPTS[i % len(_PROMPTS)].format(name(4)) for i in range(count))
  return [{"prompt": prompt, "answer": f" {name(3)}"} for prompt in prompts]


def with_lora(
  checkpoint: Checkpoint,
  facts: list[Fact],
  other: np.ndarray,
  recipe: Recipe,
  size: int,
  folder: Path,
) -> tuple[fnx.Engine, int]:
  """Its rank is the one that comes nearest to `size` parameters. Also returns their number."""
  config = checkpoint.config
  rank = max(round(size / _count(Adapter.new(config, rank=1))), 1)
  texts = lessons.read(facts, config, checkpoint.files, recipe, folder)
  engine = fnx.load(checkpoint)
  adapter = Adapter.new(config, rank=rank)
  teacher = _LoraTeacher(adapter, engine.weights, texts, other, recipe, teaching.KL)
  loop.optimise(teacher, recipe.steps, teacher.other_batch, folder, recipe.steps)
  engine.use_params(teacher.tuned.apply(engine.weights.params))
  return engine, _count(teacher.tuned)


def _count(adapter: Adapter) -> int:
  return sum(factor.size for factor in jax.tree.leaves(adapter))


def exact_share(engine: fnx.Engine, facts: list[Fact], lead: str = "") -> float:
  batch = engine.batch(1, drafter=None)
  answers = [engine.encode(fact["answer"]).tolist() for fact in facts]
  tickets = [
    batch.submit(lead + fact["prompt"], len(answer), temperature=0, stop_tokens=[])
    for fact, answer in zip(facts, answers, strict=True)
  ]
  return float(np.mean([x.result().tokens == y for x, y in zip(tickets, answers, strict=True)]))


def main() -> None:
  quick = report.QUICK.value
  checkpoint = report.checkpoint(tokenizer=True, table=True, draft_head=False)
  facts = invented_facts(2 if quick else FACTS.value)
  recipe = dataclasses.replace(teaching.TEACHING, steps=2) if quick else teaching.TEACHING
  with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    source = np.arange(4000) % checkpoint.config.vocab_size if quick else None
    other, held_out = teaching.other_tokens(checkpoint, source, recipe, folder)
    options: dict[str, Any] = {"other_data": source, "draft_head": False}
    taught = tune(report.MODEL.value, "rows", facts, folder / "rows", recipe, **options)
    size = taught["tuned_rows"] * checkpoint.found.rows[0].codec.width
    with_rows = fnx.load(report.MODEL.value, overlay=folder / "rows", draft_head=False)
    arms = {
      "untaught": (untaught := fnx.load(checkpoint), 0),
      "table rows": (with_rows, size),
      "LoRA": with_lora(checkpoint, facts, other, recipe, size, folder / "lora"),
    }
  limit = 64 if quick else _COMPARED_TOKENS
  rows = []
  for name, (engine, parameters) in arms.items():
    print(f"Examining: {name}", file=sys.stderr)
    change = compare(untaught, engine, held_out, context=256, limit=limit, repeats=0)
    rows.append(
      {
        "method": name,
        "parameters": parameters,
        "exact_percent": 100 * exact_share(engine, facts),
        "exact_after_other_text_percent": 100 * exact_share(engine, facts, _OTHER_LINE),
        "mean_kl_millinats": 1000 * change.kl_mean,
        "p99_kl_millinats": 1000 * change.kl_p99,
      }
    )
  report.publish({"taught": rows}, facts=len(facts), overlay_bytes=taught["overlay_bytes"])
  plot(rows)


def plot(rows: list[dict[str, Any]]) -> None:
  methods = [row["method"] for row in rows]
  places = np.arange(len(rows))
  with report.plot("teach_facts", 2) as (answers, change):
    for shift, key, label in (
      (-0.2, "exact_percent", "the prompt as taught"),
      (0.2, "exact_after_other_text_percent", "after a line of other text"),
    ):
      answers.bar(places + shift, [row[key] for row in rows], 0.4, label=label)
    answers.set(xticks=places, xticklabels=methods, ylim=(0, 100))
    answers.set(title="Facts learnt", xlabel="method", ylabel="exact answers, %")
    change.bar(methods, [row["mean_kl_millinats"] / 1000 for row in rows], 0.6, color="C2")
    change.set(title="Change on other text", xlabel="method", ylabel="mean KL, nats")
    report.legend(answers)


if __name__ == "__main__":
  report.run(main)
