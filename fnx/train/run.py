"""A training run in a folder: resuming, checkpoints, the final report and the finished model."""

import dataclasses
import hashlib
import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tqdm import tqdm

from fnx import weights
from fnx.errors import FnxError, check_integer, check_version, parse_json_object
from fnx.train import corpus
from fnx.train.learner import STRIDE, Learner, Progress
from fnx.train.recipe import Recipe

_RUN_FILE, _RUN_VERSION = "run.json", 1
_EVALUATED_WINDOWS = 512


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
  recipe, folder = recipe or Recipe(), Path(out).expanduser().absolute()
  documents = corpus.read_documents(Path(data).expanduser(), recipe, skip=folder)
  training_text, held_out_text = corpus.hold_out(documents)
  run = _open_run(folder, recipe, documents, training_text)
  tokenizer = Tokenizer.from_str(run["tokenizer"])
  training, held_out = (corpus.encode(tokenizer, text) for text in (training_text, held_out_text))
  if len(training) <= recipe.window or len(held_out) <= recipe.shortest_window:
    raise FnxError(
      f"{data} holds too little text: {len(training)} tokens to train on and {len(held_out)} to"
      f" hold out, for a window of {recipe.window}"
    )
  if not (folder / _RUN_FILE).exists():
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".run.partial").write_text(json.dumps(run))
    (folder / ".run.partial").replace(folder / _RUN_FILE)

  learner = Learner(recipe)
  progress = _optimise(learner, recipe, training, folder / "checkpoints", save_every)
  report = {
    "steps": recipe.steps,
    "corpus_tokens": len(training),
    "trained_tokens": recipe.steps * recipe.batch * recipe.window,
    "held_out": _evaluate(learner, progress, recipe, held_out),
  }
  end = learner.config.eos_token_id
  files = {
    "tokenizer.json": run["tokenizer"].encode(),
    "generation_config.json": json.dumps({"do_sample": False, "eos_token_id": end}).encode(),
  }
  weights.save(dataclasses.replace(learner.weights(progress), files=files), folder / "model")
  (folder / "report.json").write_text(json.dumps(report, indent=2) + "\n")
  return report


def _open_run(
  folder: Path, recipe: Recipe, documents: list[str], training_text: list[str]
) -> dict[str, Any]:
  """The stored run, if these are its text and recipe, or else a new one."""
  settings = dataclasses.asdict(recipe)
  settings.update(settings.pop("config"))
  settings["model_seed"], settings["seed"] = recipe.config.seed, recipe.seed
  settings["text"] = hashlib.sha256("\0".join(documents).encode()).hexdigest()
  settings = json.loads(json.dumps(settings))  # as it reads back: tuples become lists

  if not (folder / _RUN_FILE).exists():
    if folder.exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
      raise FnxError(f"{folder} is not empty and holds no training run; choose another --out")
    tokenizer = corpus.train_tokenizer(training_text, recipe.config.vocab_size)
    return {"version": _RUN_VERSION, "settings": settings, "tokenizer": tokenizer.to_str()}

  run = parse_json_object((folder / _RUN_FILE).read_bytes(), str(folder / _RUN_FILE))
  check_version(folder, run.get("version"), _RUN_VERSION)
  if changed := [name for name, value in run["settings"].items() if settings[name] != value]:
    raise FnxError(
      f"{folder} was started with another {' and '.join(changed)}; choose another --out"
    )
  return run


def _optimise(
  learner: Learner, recipe: Recipe, tokens: np.ndarray, checkpoints: Path, save_every: int
) -> Progress:
  import orbax.checkpoint as ocp  # takes seconds, and only `fnx train` should pay for it

  options = ocp.CheckpointManagerOptions(
    max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
  )
  with ocp.CheckpointManager(checkpoints, options=options) as manager:
    step = manager.latest_step() or 0
    if step:
      logging.getLogger("fnx").warning("Resuming from step %d.", step)
      progress = manager.restore(step, args=ocp.args.StandardRestore(learner.shapes()))
    else:
      progress = learner.start()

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
          manager.save(step, args=ocp.args.StandardSave(progress))
  return progress


def _evaluate(
  learner: Learner, progress: Progress, recipe: Recipe, tokens: np.ndarray
) -> dict[str, float]:
  """Each loss term's mean over windows spread evenly through the held-out text."""
  windows = corpus.held_out_windows(tokens, recipe.window)
  windows = windows[:: -(-len(windows) // _EVALUATED_WINDOWS)]
  results = [
    learner.evaluate(progress, window[None])
    for window in tqdm(windows, "evaluating", unit="window", delay=2, leave=False)
  ]
  return {name: float(np.mean([result[name] for result in results])) for name in results[0]}
