"""Compare B with A: whether any bit differs, the cost in quality, and the speed."""

import gc
import json
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

import fnx
from fnx.cli import corpora, decoding, ideas, inputs, outputs
from fnx.diagnostics import Report, baselines, compare, save_baseline
from fnx.diagnostics.comparing import CONTEXT, REPEATS
from fnx.diagnostics.speeds import REPLY_TOKENS
from fnx.errors import FnxError
from fnx.storage.paths import user_path
from fnx.text.tokenizer import Tokenizer
from fnx.weights import Checkpoint

_ONLY_OF_B = ("set", "idea", "idea_params")
_OF_A_REQUEST = ("depth", "max_tokens", "temperature", *decoding.OF_A_BATCH)
_NOT_OF_WEIGHTS = ("idea", "idea_params", "backend", "compile_cache", *_OF_A_REQUEST)
_OF_A_CORPUS = ("data", "tokens", "include", "exclude", "context", "limit", "save")
_SAMPLE = "def größe(x):\n\treturn x * 1024  # 大小"  # two tokenizers must agree on it


def define_flags(values: flags.FlagValues) -> None:
  _define_side_flags(values)
  values["set"].help = "KEY=VALUE to change in B's config; repeatable."
  values["idea"].help = "A Python file that sets B's `parts`."
  corpora.define_flags(values)
  flags.DEFINE_string("against", None, "B's checkpoint; else A's. Or an idea's .py file.", values)
  flags.DEFINE_string("against_flags", None, "Flags for B alone, as in '--depth=0'.", values)
  meaning = f"Tokens in a window of a document; else {CONTEXT} or the models' limit."
  flags.DEFINE_integer("context", None, meaning, 1, None, values)
  flags.DEFINE_integer("limit", None, "Compare only this many tokens.", 1, None, values)
  flags.DEFINE_integer("repeats", REPEATS, "Of A B B A; 0 times nothing.", 0, None, values)
  flags.DEFINE_string("save", None, "A folder for A's results. B is loaded after A.", values)
  flags.DEFINE_string("baseline", None, "Such a folder, in place of A and the corpus.", values)
  flags.DEFINE_bool("json", False, "Print one JSON object in place of the table.", values)
  flags.DEFINE_string("plot", None, "A .png or .pdf file to draw it in.", values)


def _define_side_flags(values: flags.FlagValues) -> None:
  inputs.define_engine_flags(values)
  inputs.define_chunk_flag(values)
  decoding.define_draft_flags(values)
  flags.DEFINE_integer("max_tokens", REPLY_TOKENS, "Of the timed replies.", 2, None, values)
  flags.DEFINE_float("temperature", None, "Of those; else the checkpoint's.", 0, None, values)


def run(values: flags.FlagValues) -> None:
  a, b = _sides(values)
  has_b = any(values[name].present for name in ("against", "against_flags", *_ONLY_OF_B))
  _check_flags(values, has_b)
  plot = outputs.plot(values)
  if values.baseline:
    report = _against_baseline(values, values.baseline, b, inputs.open_for_a_run(b))
  else:
    checkpoints = inputs.open_for_a_run(a), inputs.open_for_a_run(b)
    documents = _documents(values, *checkpoints)
    if not values.save:
      report = _side_by_side(values, (a, b), checkpoints, documents)
    else:
      ideas.given(b)  # a mistake in it should not wait for A's run
      _save(values, a, checkpoints[0], documents)
      if not has_b:
        return
      report = _against_baseline(values, values.save, b, checkpoints[1])
  print(json.dumps(report.as_json()) if values.json else report)
  if plot:
    report.plot(plot)


def _sides(values: flags.FlagValues) -> tuple[flags.FlagValues, flags.FlagValues]:
  a = flags.FlagValues()
  b = flags.FlagValues()
  for side in (a, b):
    _define_side_flags(side)
    side.mark_as_parsed()
    for name in side:
      if side is b or name not in _ONLY_OF_B:
        side[name].value = values[name].value
  if values.against is not None:
    is_idea = values.against.endswith(".py")
    if is_idea and values.idea:
      raise FnxError("--against names an idea, and so does --idea")
    b["idea" if is_idea else "model"].value = values.against
  try:
    b.set_gnu_getopt()
    if stray := b(["", *shlex.split(values.against_flags or "")])[1:]:
      raise ValueError(f"unexpected argument {stray[0]!r}")
  except (ValueError, flags.Error) as error:
    raise FnxError(f"in --against_flags: {error}") from error
  if b["set"].present:  # parsing has replaced the copy
    b["set"].value = [*(values.set or ()), *b.set]
  return a, b


def _check_flags(values: flags.FlagValues, has_b: bool) -> None:
  if values.baseline:
    if given := [name for name in _OF_A_CORPUS if values[name].present]:
      raise FnxError(f"--baseline holds A's results and its corpus, so it takes no --{given[0]}")
    if values.model and values.against and not values.against.endswith(".py"):
      raise FnxError("--baseline stands for A, so give B as --model or --against, not both")
    return
  corpora.check_flags(values)
  if values.save:
    baselines.check_target(user_path(values.save))
  if not has_b and (not values.save or values.json or values.plot):
    raise FnxError("say what B is, with --against, --against_flags, --set or --idea")


def _documents(values: flags.FlagValues, a: Checkpoint, b: Checkpoint) -> Iterable[np.ndarray]:
  if values.tokens:
    return corpora.token_rows(values.tokens)
  if "tokenizer.json" not in a.files:
    raise FnxError("A has no tokenizer.json, so the corpus must be --tokens")
  encode = Tokenizer(a.files).encode_literal
  if "tokenizer.json" in b.files and Tokenizer(b.files).encode_literal(_SAMPLE) != encode(_SAMPLE):
    raise FnxError("A and B have different tokenizers, so their predictions cannot be compared")
  paths = corpora.text_files(values, skip=values.save and user_path(values.save))
  if plot := outputs.plot(values):
    outputs.spare_the_corpus(plot, paths, "--plot")
  return corpora.encoded(paths, encode)


def _side_by_side(
  values: flags.FlagValues,
  sides: tuple[flags.FlagValues, flags.FlagValues],
  checkpoints: tuple[Checkpoint, Checkpoint],
  documents: Iterable[np.ndarray],
) -> Report:
  a, b = sides
  context = _context(values, *checkpoints)
  if all(a[name].value == b[name].value for name in a if name not in _NOT_OF_WEIGHTS):
    parts = ideas.given(b)
    first = inputs.load_engine(a, checkpoints[0], context)
    second = fnx.Engine(first.weights, backend=b.backend, parts=parts)
  else:
    pairs = list(zip(sides, checkpoints, strict=True))
    if not all(inputs.planned(*pair, context, sharers=2).fits for pair in pairs):
      raise FnxError("A and B do not fit in half of the memory each; --save runs one at a time")
    first, second = (inputs.load_engine(*pair, context, sharers=2) for pair in pairs)
  return compare(
    first,
    second,
    documents,
    context=context,
    limit=values.limit,
    repeats=values.repeats,
    settings_a=_settings(a),
    settings_b=_settings(b),
  )


def _save(
  values: flags.FlagValues, a: flags.FlagValues, checkpoint: Checkpoint, documents: Any
) -> None:
  context = _context(values, checkpoint)
  save_baseline(
    values.save,
    inputs.load_engine(a, checkpoint, context),
    documents,
    context=context,
    limit=values.limit,
    repeats=values.repeats,
    settings=_settings(a),
  )
  gc.collect()  # A's weights must go before B's are loaded


def _against_baseline(
  values: flags.FlagValues, folder: str, b: flags.FlagValues, checkpoint: Checkpoint
) -> Report:
  context = baselines.read_index(user_path(folder)).context
  engine = inputs.load_engine(b, checkpoint, context)
  return compare(Path(folder), engine, repeats=values.repeats, settings_b=_settings(b))


def _context(values: flags.FlagValues, *checkpoints: Checkpoint) -> int:
  return values.context or min(CONTEXT, *(each.config.context_limit for each in checkpoints))


def _settings(side: flags.FlagValues) -> dict[str, Any]:
  return {name: side[name].value for name in _OF_A_REQUEST}
