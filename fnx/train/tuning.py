"""A fine-tuning run in a folder: its text, resuming, the report and the tuned model."""

import functools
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
from fnx.train.teaching import TEACHING, teach
from fnx.train.tuner import Tuner
from fnx.validation.arguments import checked
from fnx.weights import Adapter, Checkpoint, sources
from fnx.weights.adapter import RANK
from fnx.weights.formats import tuned
from fnx.weights.tree import published_name

PARTS = ("mtp", "ple", "lora", "rows")
TUNING = Recipe(steps=300, learning_rate=1e-3)
_EVALUATED_WINDOWS = 64


@checked
def tune(
  model: str | os.PathLike[str] | None,
  only: str,
  data: str | os.PathLike[str] | np.ndarray | Sequence[Any],
  out: str | os.PathLike[str],
  recipe: Recipe = TUNING,
  *,
  save_every: int = 200,
  targets: Sequence[str] | None = None,
  rank: int | None = None,
  alpha: float | None = None,
  other_data: str | os.PathLike[str] | np.ndarray | None = None,
  kl: float | None = None,
  weights: str = "auto",
  **options: Any,
) -> dict[str, Any]:
  """Tunes the "mtp" head, the "ple" layers, a "lora" adapter or some "rows" of the table.

  `data` is a folder of text, or ids. `out`/model holds only what changed, and loads on top of
  `model`, which is never written to. An adapter goes to `out`/adapter. It starts from any `adapter`
  that is given, and else `Adapter.new` explains its `targets`, `rank` and `alpha`. Rows go to
  `out`/overlay.safetensors. Their `data` may list texts, and `kl` weighs their effect on
  `other_data`. The recipe's config is not used. `weights` and `options` are those of `fnx.load` and
  `Checkpoint`. A second call resumes.
  """
  check_choice("only", only, PARTS)
  check_integer("save_every", save_every, 1)
  lora = _only_for("lora", only, targets=targets, rank=rank, alpha=alpha)
  earlier = _only_for("lora", only, adapter=options.pop("adapter", None)).get("adapter")
  of_rows = _only_for("rows", only, other_data=other_data, kl=kl)
  _only_for("rows", only, overlay=options.get("overlay"))
  if options.get("overrides"):
    raise FnxError("tuning starts from a checkpoint as it is; write the changed one with `convert`")
  if earlier and lora:
    raise FnxError(f"the adapter to start from has its own {min(lora)}")
  checkpoint = Checkpoint(model, **options)
  folder = user_path(out).absolute()
  if only == "rows":
    recipe = TEACHING if recipe is TUNING else recipe
    return teach(checkpoint, data, folder, recipe, save_every, weights, **of_rows)
  config = checkpoint.config
  check_integer(
    "window", recipe.window, max(4, config.indexer_compress_ratio), config.context_limit
  )
  adapter = Adapter.load(earlier, config) if earlier else None
  if only == "lora" and not earlier:
    adapter = Adapter.new(config, seed=recipe.seed, **lora)
  training, held_out = _tokens(checkpoint, data, recipe, folder)
  corpus.check_enough(training, held_out, recipe, "the data")
  base, earlier_base = tuned.identities(checkpoint.found, checkpoint.dtype)
  settings = {name: value for name, value in vars(recipe).items() if name != "config"} | {
    "only": only,
    "model": base,
    "text": digests.of_parts([training.data, held_out.data]),
  }
  if earlier:
    settings["adapter"] = digests.of_parts(x.tobytes() for x in jax.tree.leaves(adapter))
  elif adapter:
    settings["targets"] = list(adapter.factors)
    settings["rank"] = rank or RANK
    settings["alpha"] = adapter.scales[0][1] * (rank or RANK)
  with run_folder.opened(folder, settings, model=earlier_base) as run:
    tuner = Tuner(checkpoint.load(weights=weights), adapter or only, recipe)
    if not run:
      before = _evaluate(tuner, recipe, held_out)
      run = run_folder.start(folder, run_folder.Run(settings=settings, before=before))
    batch_at = functools.partial(corpus.training_batch, training, recipe)
    loop.optimise(tuner, recipe.steps, batch_at, folder, save_every)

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


def _only_for(wanted: str, only: str, **keywords: Any) -> dict[str, Any]:
  """Those that are given."""
  given = {name: value for name, value in keywords.items() if value is not None}
  if given and only != wanted:
    merged = "; `convert` merges it into a checkpoint" * (min(given) in ("adapter", "overlay"))
    raise FnxError(f"{min(given)} is for --only={wanted}{merged}")
  return given


def _opened_with(checkpoint: Checkpoint, head: Any) -> dict[str, str]:
  options = dict(zip(("norms", "draft_norms"), checkpoint.norms, strict=True))
  if head:
    options["draft_head"] = str(head if sources.is_hub_id(head) else user_path(head).absolute())
  return options


def _tokens(checkpoint: Checkpoint, data: Any, recipe: Recipe, folder: Path) -> list[np.ndarray]:
  """Those to train on, and those to hold out."""
  config = checkpoint.config
  if not isinstance(data, str | os.PathLike):
    return corpus.hold_out_ids(data, config.vocab_size)
  if "tokenizer.json" not in checkpoint.files:
    raise FnxError("this checkpoint has no tokenizer.json, so the data must be --tokens")
  tokenizer = parse_tokenizer(checkpoint.files["tokenizer.json"])
  text = corpus.read_text(user_path(data), recipe, skip=folder)
  return [corpus.encode(tokenizer, part, config.eos_token_id) for part in corpus.hold_out(text)]


def _evaluate(tuner: Tuner, recipe: Recipe, tokens: np.ndarray) -> dict[str, float]:
  return corpus.mean_terms(tuner.evaluate, tokens, recipe.window, _EVALUATED_WINDOWS)
