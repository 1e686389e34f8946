"""A fine-tuning run in a folder: its text, resuming, the report and the tuned model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fnx.errors import FnxError, check_choice, check_integer
from fnx.storage import digests
from fnx.storage.paths import user_path
from fnx.text.tokenizer import parse_tokenizer
from fnx.train import corpus, loop, run_folder
from fnx.train.recipe import Recipe
from fnx.train.tuner import PARTS, Tuner
from fnx.validation.arguments import as_array, checked
from fnx.weights import Adapter, Checkpoint, sources
from fnx.weights.adapter import RANK
from fnx.weights.formats import tuned
from fnx.weights.tree import published_name

TUNING = Recipe(steps=300, learning_rate=1e-3)
_EVALUATED_WINDOWS = 64


@checked
def tune(
  model: str | os.PathLike[str] | None,
  only: str,
  data: str | os.PathLike[str] | np.ndarray,
  out: str | os.PathLike[str],
  recipe: Recipe = TUNING,
  *,
  save_every: int = 200,
  targets: Sequence[str] | None = None,
  rank: int | None = None,
  alpha: float | None = None,
  weights: str = "auto",
  **options: Any,
) -> dict[str, Any]:
  """Tunes the "mtp" head, the "ple" layers or a "lora" adapter on a folder of text, or on ids.

  `out`/model holds only what changed, and loads on top of `model`, which is never written to. An
  adapter goes to `out`/adapter, and `Adapter.new` explains its `targets`, `rank` and `alpha`.
  The recipe's config is not used. `weights` and `options` are those of `fnx.load` and `Checkpoint`.
  A second call resumes.
  """
  check_choice("only", only, PARTS)
  check_integer("save_every", save_every, 1)
  given = {"targets": targets, "rank": rank, "alpha": alpha}
  lora: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
  if lora and only != "lora":
    raise FnxError(f"{min(lora)} is for --only=lora")
  if options.get("overrides") or options.get("adapter"):
    raise FnxError("tuning starts from a checkpoint as it is; write the changed one with `convert`")
  checkpoint = Checkpoint(model, **options)
  folder = user_path(out).absolute()
  config = checkpoint.config
  check_integer(
    "window", recipe.window, max(4, config.indexer_compress_ratio), config.context_limit
  )
  adapter = Adapter.new(config, seed=recipe.seed, **lora) if only == "lora" else None
  training, held_out = _tokens(checkpoint, data, recipe, folder)
  corpus.check_enough(training, held_out, recipe, "the data")
  base, earlier_base = (
    [str(checkpoint.found.path), digest, checkpoint.dtype.name]
    for digest in tuned.known_digests(checkpoint.found)
  )
  settings = {name: value for name, value in vars(recipe).items() if name != "config"} | {
    "only": only,
    "model": base,
    "text": digests.of_parts([training.data, held_out.data]),
  }
  if adapter:
    settings["targets"] = list(adapter.factors)
    settings["rank"] = rank or RANK
    settings["alpha"] = adapter.scales[0][1] * (rank or RANK)
  with run_folder.opened(folder, settings, model=earlier_base) as run:
    tuner = Tuner(checkpoint.load(weights=weights), adapter or only, recipe)
    if not run:
      before = _evaluate(tuner, recipe, held_out)
      run = run_folder.start(folder, run_folder.Run(settings=settings, before=before))
    loop.optimise(tuner, recipe, training, folder, save_every)

    overlays = [layer.overlay() for layer in tuner.rows] if only == "ple" else []
    source = None if model is None else os.fspath(model)
    if adapter:
      tuner.tuned.save(folder / "adapter", base_model=source)
    else:
      params = {published_name(path): np.asarray(value) for path, value in tuner.tuned.items()}
      opened = _opened_with(checkpoint, options.get("draft_head"))
      tuned.write(folder / "model", checkpoint.found, source, opened, params, overlays)
    report = {
      "steps": recipe.steps,
      "corpus_tokens": len(training),
      "tuned_weights": sum(value.size for value in jax.tree.leaves(tuner.tuned)),
      "tuned_rows": sum(len(patch.ids) for patch in overlays),
      "held_out_before": run.before,
      "held_out": _evaluate(tuner, recipe, held_out),
    }
    run_folder.write_report(folder, report)
  return report


def _opened_with(checkpoint: Checkpoint, head: Any) -> dict[str, str]:
  options = dict(zip(("norms", "draft_norms"), checkpoint.norms, strict=True))
  if head:
    options["draft_head"] = str(head if sources.is_hub_id(head) else user_path(head).absolute())
  return options


def _tokens(checkpoint: Checkpoint, data: Any, recipe: Recipe, folder: Path) -> list[np.ndarray]:
  """Those to train on, and those to hold out."""
  config = checkpoint.config
  if not isinstance(data, str | os.PathLike):
    data = as_array("data", data)
    if data.dtype.kind not in "iu" or ((data < 0) | (data >= config.vocab_size)).any():
      raise FnxError(f"token ids must be integers from 0 to {config.vocab_size - 1}")
    return np.split(data.ravel().astype(np.int32), [int(data.size * (1 - corpus.HELD_OUT_SHARE))])
  if "tokenizer.json" not in checkpoint.files:
    raise FnxError("this checkpoint has no tokenizer.json, so the data must be --tokens")
  tokenizer = parse_tokenizer(checkpoint.files["tokenizer.json"])
  text = corpus.read_text(user_path(data), recipe, skip=folder)
  return [corpus.encode(tokenizer, part, config.eos_token_id) for part in corpus.hold_out(text)]


def _evaluate(tuner: Tuner, recipe: Recipe, tokens: np.ndarray) -> dict[str, float]:
  return corpus.mean_terms(tuner.evaluate, tokens, recipe.window, _EVALUATED_WINDOWS)
