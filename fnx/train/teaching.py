"""A run of `--only=rows` in a folder: the other text, resuming, the report and the overlay."""

import functools
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np

from fnx.errors import FnxError, check_integer, check_number
from fnx.ple.formats import overlays
from fnx.storage import digests
from fnx.storage.paths import read_tokens, user_path
from fnx.text.tokenizer import parse_tokenizer
from fnx.train import corpus, lessons, loop, run_folder
from fnx.train.recipe import Recipe, standard_library
from fnx.train.teacher import Teacher
from fnx.weights import Checkpoint
from fnx.weights.formats import tuned

TEACHING = Recipe(steps=300, batch=32, window=32, learning_rate=0.7)
KL = 30.0
_MOST_OTHER_BYTES = 2**22


def teach(
  checkpoint: Checkpoint,
  data: Any,
  folder: Path,
  recipe: Recipe,
  save_every: int,
  weights: str,
  other_data: Any = None,
  kl: float = KL,
) -> dict[str, Any]:
  check_number("kl", kl, 0)
  check_integer("window", recipe.window, 1, checkpoint.config.context_limit)
  if not checkpoint.config.ple_layer_ids:
    raise FnxError("this model has no n-gram table")
  texts = lessons.read(data, checkpoint.config, checkpoint.files, recipe, folder)
  other, held_out = other_tokens(checkpoint, other_data, recipe, folder)
  if len(held_out) <= (width := texts.width_for(recipe.window)):
    raise FnxError(
      f"other_data holds too little text: 3% of it are held out, which are {len(held_out)} tokens"
      f" and must fill a window of {width + 1}"
    )
  earlier = [x.overlay.values.data for x in checkpoint.found.rows if x.overlay]
  settings = {name: value for name, value in vars(recipe).items() if name != "config"} | {
    "only": "rows",
    "model": tuned.identities(checkpoint.found, checkpoint.dtype)[0],
    "overlay": digests.of_parts(earlier),
    "text": digests.of_parts(map(np.ndarray.tobytes, texts)),
    "other_data": digests.of_parts([other.data, held_out.data]),
    "kl": kl,
  }
  with run_folder.opened(folder, settings) as run:
    teacher = Teacher(checkpoint.load(weights=weights), texts, other, recipe, kl)
    if not run:
      run = run_folder.start(folder, run_folder.Run(settings=settings, before=teacher.marks()))
    loop.optimise(teacher, recipe.steps, teacher.other_batch, folder, save_every)
    teacher.finish().save_overlay(folder / overlays.FILE)
    report = {
      "steps": recipe.steps,
      "texts": len(texts.tokens),
      "tuned_rows": len(teacher.tuned),
      "overlay_bytes": (folder / overlays.FILE).stat().st_size,
      "texts_before": run.before,
      "texts_after": teacher.marks(),
      "held_out": {"kl": teacher.divergence(held_out)},
    }
    run_folder.write_report(folder, report)
  return report


def other_tokens(checkpoint: Checkpoint, data: Any, recipe: Recipe, skip: Path) -> list[np.ndarray]:
  """Those to train on, and those to hold out. By default they are of Python's standard library."""
  is_a_path = isinstance(data, str | os.PathLike)
  if is_a_path and user_path(data).suffix == ".npy":
    parts = corpus.hold_out_ids(read_tokens(data), checkpoint.config.vocab_size)
  elif data is not None and not is_a_path:
    parts = corpus.hold_out_ids(data, checkpoint.config.vocab_size)
  elif "tokenizer.json" not in checkpoint.files:
    raise FnxError("this checkpoint has no tokenizer.json, so other_data must be a .npy of ids")
  else:
    source, globs = standard_library() if data is None else (user_path(data), recipe)
    text = corpus.read_text(source, globs, skip)
    starts = itertools.accumulate((piece.nbytes for piece in text.pieces), initial=0)
    pieces = [x for x, at in zip(text.pieces, starts, strict=False) if at < _MOST_OTHER_BYTES]
    tokenizer = parse_tokenizer(checkpoint.files["tokenizer.json"])
    encode = functools.partial(corpus.encode, tokenizer, end=checkpoint.config.eos_token_id)
    parts = list(map(encode, corpus.hold_out(corpus.Text(text.spool, pieces))))
  return parts
