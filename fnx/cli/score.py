"""Write float32 logits [T, V] for every position of a prompt, or print their hash."""

import sys

import numpy as np
from absl import flags

import fnx
from fnx.cli import inputs, outputs
from fnx.diagnostics import bits
from fnx.diagnostics.references import reference_for
from fnx.errors import FnxError
from fnx.images.prompts import Encoded
from fnx.ops.arithmetic import describe, digest
from fnx.weights import Checkpoint

_REFERENCE_CHUNK = 1024  # each reads all the weights, and holds its logits in float64


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_flags(values)
  flags.DEFINE_string("out", None, "The .npy file to write.", values)
  flags.DEFINE_bool("reference", False, "Use the float64 reference decoder.", values)
  flags.DEFINE_bool(
    "digest", False, "Print a short hash of the logits; --out is then optional.", values
  )


def run(values: flags.FlagValues) -> None:
  out = outputs.file(values, "OUT.npy") if values.out or not values.digest else None
  if values.reference and values.digest:
    raise FnxError("the reference decoder's last bits vary between machines, so it has no --digest")
  if values.reference and values.idea:
    raise FnxError("the reference decoder computes the published model, so it takes no --idea")
  if values.reference and not values.dtype:
    values["dtype"].parse("float32")  # the default would round a GGUF's float32 norms and routers

  def check(opened: Checkpoint) -> None:
    if out:
      outputs.spare_the_model(out, opened.found, outputs.is_logits)

  engine, prompt = inputs.open_model_and_prompt(values, needs_head=False, score=True, check=check)
  logits = (
    _reference(engine, prompt) if values.reference else engine.score(prompt, chunk=values.chunk)
  )
  if out:
    outputs.write_npy(out, logits)
  if values.digest:
    print(digest(logits))
    how = f"{engine.weights.dtype.name}, on {engine.backend}, with {describe(engine.arithmetic)}"
    print(f"{len(logits):,} positions in {how}.", *bits.in_xla(engine), sep="\n", file=sys.stderr)


def _reference(engine: fnx.Engine, prompt: Encoded) -> np.ndarray:
  decoder = reference_for(engine.weights, prompt)
  tokens = prompt.tokens
  out = np.empty((len(tokens), engine.config.vocab_size), np.float32)
  for start in range(0, len(tokens), _REFERENCE_CHUNK):
    chunk = slice(start, start + _REFERENCE_CHUNK)
    with np.errstate(all="ignore"):  # reported below, in one line
      out[chunk] = decoder.score(tokens[chunk])
    if not (finite := np.isfinite(out[chunk]).all(1)).all():
      raise FnxError(f"the logits at position {start + np.argmin(finite)} are not finite")
  if (tie := decoder.first_near_tie()) is not None:
    print(
      f"Routing or selection has a near-tie at position {tie} (margin {decoder.margins[tie]:.1e});"
      " from there on, float32 logits may part from these.",
      file=sys.stderr,
    )
  return out
