"""Write float32 logits [T, V] for every position of a prompt."""

import os
import sys
from pathlib import Path

import numpy as np
from absl import flags
from tqdm import tqdm

import fnx
from fnx.cli import inputs
from fnx.errors import FnxError
from fnx.reference import ReferenceDecoder


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_flags(values)
  flags.DEFINE_string("out", None, "The .npy file to write.", values)
  flags.DEFINE_bool("reference", False, "Use the float64 reference decoder.", values)


def run(values: flags.FlagValues) -> None:
  if not values.out:
    raise FnxError("score needs --out=OUT.npy")
  out = Path(values.out).expanduser().resolve()
  if not out.parent.is_dir() or (out.exists() and not out.is_file()):
    raise FnxError(f"--out must name a file in a folder that exists, not {values.out}")
  if values.tokens and Path(values.tokens).resolve() == out:
    raise FnxError("--out would overwrite --tokens")
  engine, tokens = inputs.open_model_and_prompt(values)
  logits = (
    _reference(engine, tokens) if values.reference else engine.score(tokens, chunk=values.chunk)
  )

  partial = out.with_name(f".{out.name}.{os.getpid()}")
  try:
    with partial.open("wb") as file:
      np.save(file, logits)
    partial.replace(out)
  finally:
    partial.unlink(missing_ok=True)


def _reference(engine: fnx.Engine, tokens: np.ndarray) -> np.ndarray:
  decoder = ReferenceDecoder(engine.config, engine.weights.tensors())
  out = np.empty((len(tokens), engine.config.vocab_size), np.float32)
  for position, token in enumerate(tqdm(tokens, "scoring", unit="token", delay=5, leave=False)):
    with np.errstate(all="ignore"):  # reported below, in one line
      out[position] = decoder.step(token)
    if not np.isfinite(out[position]).all():
      raise FnxError(f"the logits at position {position} are not finite")
  if (tie := decoder.first_near_tie()) is not None:
    print(
      f"Routing or selection has a near-tie at position {tie} (margin {decoder.margins[tie]:.1e});"
      " from there on, float32 logits may part from these.",
      file=sys.stderr,
    )
  return out
