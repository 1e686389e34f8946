"""A fine-tuning run in a folder: its text, resuming, the report and the tuned model."""

import hashlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fnx.errors import FnxError, check_choice, check_integer
from fnx.storage.paths import user_path
from fnx.text.tokenizer import parse_tokenizer
from fnx.train import corpus, run_folder
from fnx.train.recipe import Recipe
from fnx.train.tuner import PARTS, Tuner
from fnx.validation.arguments import as_array, checked
from fnx.weights import Checkpoint, sources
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
  **options: Any,
) -> dict[str, Any]:
  """Tunes the "mtp" head or the "ple" layers on a folder of text, or on token ids.

  `out`/model holds only what changed, and loads on top of `model`, which is never written to.
  The recipe's config is not used. `options` are those of `Checkpoint`. A second call resumes.
  """
  check_choice("only", only, PARTS)
  check_integer("save_every", save_every, 1)
  if options.get("overrides"):
    raise FnxError(
      "a tuned model lies on its base as that is; save the changed config with `convert`"
    )
  checkpoint = Checkpoint(model, **options)
  folder = user_path(out).absolute()
  config = checkpoint.config
  check_integer(
    "window", recipe.window, max(4, config.indexer_compress_ratio), config.context_limit
  )
  training, held_out = _tokens(checkpoint, data, recipe, folder)
  corpus.check_enough(training, held_out, recipe, "the data")
  settings = {name: value for name, value in vars(recipe).items() if name != "config"} | {
    "only": only,
    "model": [str(checkpoint.found.path), tuned.digest(checkpoint.found), checkpoint.dtype.name],
    "text": hashlib.sha256(training.tobytes() + held_out.tobytes()).hexdigest(),
  }
  with run_folder.opened(folder, settings) as run:
    tuner = Tuner(checkpoint.load(weights="resident"), only, recipe)
    if not run:
      before = _evaluate(tuner, recipe, held_out)
      run = run_folder.start(folder, run_folder.Run(settings=settings, before=before))
    _optimise(tuner, recipe, training, folder, save_every)

    patches = [layer.patch() for layer in tuner.rows] if only == "ple" else []
    params = {published_name(path): np.asarray(value) for path, value in tuner.tuned.items()}
    opened = dict(zip(("norms", "draft_norms"), checkpoint.norms, strict=True))
    if head := options.get("draft_head"):
      opened["draft_head"] = str(head if sources.is_hub_id(head) else user_path(head).absolute())
    source = None if model is None else os.fspath(model)
    tuned.write(folder / "model", checkpoint.found, source, opened, params, patches)
    report = {
      "steps": recipe.steps,
      "corpus_tokens": len(training),
      "tuned_weights": sum(value.size for value in params.values()),
      "tuned_rows": sum(len(patch.ids) for patch in patches),
      "held_out_before": run.before,
      "held_out": _evaluate(tuner, recipe, held_out),
    }
    run_folder.write_report(folder, report)
  return report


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
  documents = corpus.read_documents(user_path(data), recipe, skip=folder)
  return [
    corpus.encode(tokenizer, text, config.eos_token_id) for text in corpus.hold_out(documents)
  ]


def _optimise(
  tuner: Tuner, recipe: Recipe, tokens: np.ndarray, folder: Path, save_every: int
) -> None:
  run_folder.resume(folder, tuner.restore)
  with tqdm(desc="tuning", initial=tuner.steps, total=recipe.steps, unit="step") as bar:
    while tuner.steps < recipe.steps:
      terms = tuner.advance(corpus.training_batch(tokens, recipe, tuner.steps))
      if not all(map(math.isfinite, terms.values())):
        raise FnxError(f"the loss is not finite at step {tuner.steps}; lower --learning_rate")
      bar.set_postfix(terms, refresh=False)
      bar.update()
      if tuner.steps % save_every == 0 or tuner.steps == recipe.steps:
        run_folder.save_checkpoint(folder, tuner.steps, tuner.saved())


def _evaluate(tuner: Tuner, recipe: Recipe, tokens: np.ndarray) -> dict[str, float]:
  return corpus.mean_terms(tuner.evaluate, tokens, recipe.window, _EVALUATED_WINDOWS)
