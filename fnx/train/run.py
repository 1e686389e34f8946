"""A run from scratch in a folder: its text and tokenizer, the report and the finished model."""

import dataclasses
import functools
import json
import os
from typing import Any

from fnx import weights
from fnx.errors import check_integer
from fnx.storage.paths import user_path
from fnx.system import forks
from fnx.text.tokenizer import parse_tokenizer
from fnx.train import corpus, loop, run_folder
from fnx.train.learner import Learner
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
  text = corpus.read_text(user_path(data), recipe, skip=folder)
  training_text, held_out_text = corpus.hold_out(text)
  settings = _settings(recipe, text)
  with run_folder.opened(folder, settings) as run:
    vocab_size = recipe.config.vocab_size
    stored = run.tokenizer if run else corpus.train_tokenizer(training_text, vocab_size).to_str()
    tokenizer = parse_tokenizer(stored.encode(), f"the tokenizer in {folder / 'run.json'}")
    training, held_out = (corpus.encode(tokenizer, x) for x in (training_text, held_out_text))
    corpus.check_enough(training, held_out, recipe, str(data))
    if not run:
      run_folder.start(folder, run_folder.Run(settings=settings, tokenizer=stored))

    learner = Learner(recipe)
    batch_at = functools.partial(corpus.training_batch, training, recipe)
    loop.optimise(learner, recipe.steps, batch_at, folder, save_every)
    report = {
      "steps": recipe.steps,
      "corpus_tokens": len(training),
      "trained_tokens": recipe.steps * recipe.batch * recipe.window,
      "held_out": corpus.mean_terms(learner.evaluate, held_out, recipe.window, _EVALUATED_WINDOWS),
    }
    end = learner.config.eos_token_id
    files = {
      "tokenizer.json": stored.encode(),
      "generation_config.json": json.dumps({"do_sample": False, "eos_token_id": end}).encode(),
    }
    weights.save(dataclasses.replace(learner.weights(), files=files), folder / "model")
    run_folder.write_report(folder, report)
  return report


def _settings(recipe: Recipe, text: corpus.Text) -> dict[str, Any]:
  settings = dataclasses.asdict(recipe)
  settings.update(settings.pop("config"))
  settings["model_seed"] = recipe.config.seed
  settings["seed"] = recipe.seed
  settings["text"] = text.digest()
  return settings
