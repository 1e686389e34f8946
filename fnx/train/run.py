"""A training run in a folder: resuming, checkpoints, the final report and the finished model."""

import dataclasses
import functools
import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fnx import weights
from fnx.errors import FnxError, check_integer
from fnx.storage.paths import user_path
from fnx.system import forks
from fnx.text.tokenizer import parse_tokenizer
from fnx.train import corpus, run_folder
from fnx.train.learner import STRIDE, Learner, Progress
from fnx.train.recipe import Recipe
from fnx.validation.arguments import checked

_EVALUATED_WINDOWS = 512


@checked
def train(
  data: str | os.PathLike[str],
  out: str | os.PathLike[str],
  recipe: Recipe | None = None,
  *,
  save_every: int = 200,
) -> dict[str, Any]:
  """Trains on the text under `data`, writes the model to `out`/model, and returns a report.

  Called again with the same text and recipe, it resumes from the last checkpoint in `out`.
  """
  check_integer("save_every", save_every, 1)
  forks.check_jax_runs()
  recipe = recipe or Recipe()
  folder = user_path(out).absolute()
  documents = corpus.read_documents(user_path(data), recipe, skip=folder)
  training_text, held_out_text = corpus.hold_out(documents)
  settings = _settings(recipe, documents)
  with run_folder.opened(folder, settings) as run:
    vocab_size = recipe.config.vocab_size
    stored = run.tokenizer if run else corpus.train_tokenizer(training_text, vocab_size).to_str()
    tokenizer = parse_tokenizer(stored.encode(), f"the tokenizer in {folder / 'run.json'}")
    training, held_out = (corpus.encode(tokenizer, x) for x in (training_text, held_out_text))
    corpus.check_enough(training, held_out, recipe, str(data))
    if not run:
      run_folder.start(folder, run_folder.Run(settings=settings, tokenizer=stored))

    learner = Learner(recipe)
    progress = _optimise(learner, recipe, training, folder, save_every)
    evaluate = functools.partial(learner.evaluate, progress)
    report = {
      "steps": recipe.steps,
      "corpus_tokens": len(training),
      "trained_tokens": recipe.steps * recipe.batch * recipe.window,
      "held_out": corpus.mean_terms(evaluate, held_out, recipe.window, _EVALUATED_WINDOWS),
    }
    end = learner.config.eos_token_id
    files = {
      "tokenizer.json": stored.encode(),
      "generation_config.json": json.dumps({"do_sample": False, "eos_token_id": end}).encode(),
    }
    weights.save(dataclasses.replace(learner.weights(progress), files=files), folder / "model")
    run_folder.write_report(folder, report)
  return report


def _settings(recipe: Recipe, documents: list[str]) -> dict[str, Any]:
  settings = dataclasses.asdict(recipe)
  settings.update(settings.pop("config"))
  settings["model_seed"] = recipe.config.seed
  settings["seed"] = recipe.seed
  settings["text"] = hashlib.sha256("\0".join(documents).encode()).hexdigest()
  return settings


def _optimise(
  learner: Learner, recipe: Recipe, tokens: np.ndarray, folder: Path, save_every: int
) -> Progress:
  resumed = run_folder.resume(folder, lambda step, arrays: (step, learner.restored(arrays)))
  step, progress = resumed or (0, learner.start())
  with tqdm(desc="training", initial=step, total=recipe.steps, unit="step") as bar:
    while step < recipe.steps:
      stop = min(step + STRIDE, (step // save_every + 1) * save_every, recipe.steps)
      batches = np.stack([corpus.training_batch(tokens, recipe, i) for i in range(step, stop)])
      progress, terms = learner.advance(progress, batches)
      if not all(map(math.isfinite, terms.values())):
        raise FnxError(f"the loss is not finite at step {stop}; lower --learning_rate")
      step = stop
      bar.set_postfix(terms, refresh=False)
      bar.update(len(batches))
      if step % save_every == 0 or step == recipe.steps:
        run_folder.save_checkpoint(folder, step, progress)
  return progress
